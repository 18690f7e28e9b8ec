// Quantizes one group of elements with one thread group. NVRTC can compile this header.
#pragma once

#include "ops/transformer/quantizer.h"
#include "ops/transformer/row_chunks.cuh"

namespace jaxops::transformer {

// The elements must consist of aligned packs, or be ragged as row_chunks.cuh defines it.
template <class T>
struct QuantizedGroup {
  const T* x;
  uint8_t* values;
  float* scale;
  int64_t width;  // 0 for threads that have no group.
  int largest;

  template <int kSize, int kPacksPerThread, bool kRagged = false>
  __device__ void Run(ThreadGroup& threads) const {
    using Chunks = RowChunks<kSize, kPacksPerThread, kRagged>;
    Chunks chunks(x, width, threads);
    typename Chunks::template Registers<T> elements;
    const auto load = [&] { chunks.Load(elements, x); };
    uint32_t peak = 0;
    const auto include = [&]<int kCount>(int64_t, const Pack<T, kCount>& pack) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) peak = Max(peak, Quantizer::MagnitudeOf(pack[j]));
    };
    chunks.ForEachChunk(load, [&] { chunks.ForEachPack(include, elements); });
    const Quantizer quantizer(threads.Maximum(peak), largest);
    if (width && threads.rank() == 0) *scale = quantizer.scale();
    const auto store = [&](int64_t column, const auto& pack) {
      if (largest == kLargestFloat8) {
        Store<true>(quantizer, pack, values + column);
      } else {
        Store<false>(quantizer, pack, values + column);
      }
    };
    chunks.ForEachChunkInReverse(load, [&] { chunks.ForEachPack(store, elements); });
  }

 private:
  template <bool kIsFloat8, int kCount>
  __device__ static void Store(const Quantizer& quantizer, const Pack<T, kCount>& pack,
                               uint8_t* to) {
    if constexpr (kCount == 1) {
      *to = quantizer.Round<kIsFloat8>(pack[0]);
    } else {
      Pack<uint8_t, kCount> bytes;
#pragma unroll
      for (int j = 0; j < kCount; j += 4) {
        bytes.words.at[j / 4] =
            quantizer.Round<kIsFloat8>(pack[j], pack[j + 1], pack[j + 2], pack[j + 3]);
      }
      bytes.Store(to);
    }
  }
};

}  // namespace jaxops::transformer
