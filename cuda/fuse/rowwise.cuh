// The megakernel's row-wise ops: RMSNorm with an optional residual add, SwiGLU, RoPE and
// quantization. They call the device functions of the standalone kernels. Each row is contiguous,
// and the axes that index the rows may have any strides.
#pragma once

#include "fuse/tile.cuh"
#include "ops/transformer/norm.cuh"
#include "ops/transformer/quantize.cuh"
#include "ops/transformer/rope.cuh"
#include "ops/transformer/swiglu.cuh"

namespace jaxops::fuse {

// A group of Spec::kGroupSize threads, either all workers or one warp, normalizes each row.
template <class Spec>
struct Norm {
  using T = typename Spec::T;
  using Sum = typename Spec::Sum;
  using Weight = typename Spec::Weight;

  const T* x;
  const Sum* residual;
  const Weight* weight;
  T* normed;
  Sum* sum;

  __device__ void PrefetchInputs() const { PrefetchRange(weight, Spec::kWidth * sizeof(Weight)); }

  __device__ void Run(const Tile& tile) const {
    using transformer::ThreadGroup;
    static_assert(sizeof(ThreadGroup::Memory) <= kNormSharedBytes);
    ThreadGroup group(Spec::kGroupSize, *reinterpret_cast<ThreadGroup::Memory*>(tile.shared));
    tile.ForEachItem<Spec::kGroupSize>(Spec::kRows, [&](int i) {
      const transformer::NormRow<T, Sum, Spec::kAdds> row{
          x + Spec::X::Offset(i),
          residual + Spec::Residual::Offset(i),
          {weight + Spec::Weights::Offset(i), !kIsHalf<Weight>},
          normed + i * Spec::kWidth,
          sum ? sum + i * Spec::kWidth : nullptr,
          Spec::kWidth,
          Spec::kEps};
      constexpr int kPacks = CeilDiv(Spec::kWidth, Spec::kGroupSize * Spec::kPack);
      if constexpr (kPacks == 1) {
        row.template RunInOneStep<Spec::kPack>(group);
      } else {
        row.template Run<Spec::kPack, Min(kPacks, 8)>(group);
      }
    });
  }
};

template <class Spec>
struct Swiglu {
  using T = typename Spec::T;

  const T *gate, *up;
  T* out;

  __device__ void Run(const Tile& tile) const {
    // The output may alias an operand, so the compiler cannot move loads above a store. A thread
    // therefore loads several packs before it stores any.
    constexpr int kPacks = Spec::kSize / Spec::kPack, kUnroll = Spec::kUnroll;
    using Values = Pack<T, Spec::kPack>;
    tile.ForEachItem<kWorkers>(CeilDiv(kPacks, kUnroll * kWorkers), [&](int batch) {
      const auto at = [&](int i) {
        return ((batch * kUnroll + i) * kWorkers + threadIdx.x) * Spec::kPack;
      };
      Values gates[kUnroll], ups[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        gates[i] = Values::LoadOrZeros(gate + Spec::Gates::Offset(at(i)), at(i) < Spec::kSize);
        ups[i] = Values::LoadOrZeros(up + Spec::Ups::Offset(at(i)), at(i) < Spec::kSize);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (at(i) < Spec::kSize) transformer::Gated(gates[i], ups[i]).Store(out + at(i));
      }
    });
  }
};

// A thread rotates one pair of dimensions in every kGroups-th head of a token.
template <class Spec>
struct Rope {
  using T = typename Spec::T;

  const T* x;
  const typename Spec::Position* positions;
  const float *frequencies, *residues;
  T* rotated;

  using Token = transformer::RopeToken<T, 1, CeilDiv(Spec::kHeads, Spec::kGroups)>;
  // The angles of a thread's first item, which do not depend on x.
  using Prepared = typename Token::Angles;

  __device__ Prepared Prepare(const Tile& tile) const {
    const unsigned item = tile.index * kWorkers + threadIdx.x;
    return kIsSinglePass && item < kItems ? AnglesOf(item) : Prepared{};
  }

  __device__ void Run(const Tile& tile, const Prepared& prepared) const {
    tile.ForEachItem(kItems, [&](unsigned item) {
      TokenOf(item).RunWithAngles(item % kTasks, item / kTasks % Spec::kGroups, Spec::kGroups,
                                  [&] { return kIsSinglePass ? prepared : AnglesOf(item); });
    });
  }

 private:
  static constexpr int kTasks = Spec::kDims - Spec::kPairs,
                       kItems = Spec::kTokens * Spec::kGroups * kTasks;
  static constexpr bool kIsSinglePass = kItems <= kWorkers;

  __device__ Token TokenOf(unsigned item) const {
    const auto bytes = [](const float* from) { return reinterpret_cast<const char*>(from); };
    const unsigned i = item / kTasks / Spec::kGroups;
    return {x + Spec::X::Offset(i),
            rotated + i * Spec::kHeads * Spec::kDims,
            {bytes(frequencies + Spec::Frequencies::Offset(i)),
             bytes(residues + Spec::Residues::Offset(i)), false},
            Spec::kHeads,
            Spec::kDims,
            Spec::kPairs,
            Spec::kInterleaved};
  }

  __device__ Prepared AnglesOf(unsigned item) const {
    const auto position = positions[Spec::Positions::Offset(item / kTasks / Spec::kGroups)];
    return TokenOf(item).AnglesOf(item % kTasks,
                                  [&] { return (Spec::kInverse ? -1.0 : 1.0) * position; });
  }
};

// Spec::kThreads threads, either all workers or one warp, quantize each group of elements.
template <class Spec>
struct Quantize {
  const typename Spec::T* x;
  uint8_t* values;
  float* scales;

  __device__ void Run(const Tile& tile) const {
    using transformer::ThreadGroup;
    ThreadGroup threads(Spec::kThreads, *reinterpret_cast<ThreadGroup::Memory*>(tile.shared));
    tile.ForEachItem<Spec::kThreads>(Spec::kGroups, [&](int i) {
      const transformer::QuantizedGroup<typename Spec::T> group{
          x + Spec::X::Offset(i), values + i * Spec::kWidth, scales + i, Spec::kWidth,
          Spec::kLargest};
      constexpr int kPacks = CeilDiv(Spec::kWidth, Spec::kThreads * Spec::kPack);
      group.template Run<Spec::kPack, Min(kPacks, 8)>(threads);
    });
  }
};

}  // namespace jaxops::fuse
