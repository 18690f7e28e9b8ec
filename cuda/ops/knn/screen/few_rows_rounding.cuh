// Rounds a tile of rows or queries for the screen for few rows. A quad takes the rows whose
// products it will hold, so their bounds stay in its registers.
#pragma once

#include <cuda_fp16.h>

#include "common/gpu/mma.cuh"
#include "ops/distances/stored_rows.cuh"
#include "ops/knn/screen/few_rows.h"

namespace jaxops::knn::few_rows {

using Screen = FewRows<Platform::kGpu>;
using Element = Screen::F::Element;

// A quad has kOwned rows of a tile. Each of its lanes looks after one of them.
template <int kOwned>
struct QuadRows {
  static constexpr int kThreads = kTileRows / kOwned * kQuad;

  __device__ static int Row(int r) { return threadIdx.x / kWarp * 8 * kOwned + FragmentRow(r); }
  __device__ static int own() { return Lane() % kOwned; }
};

__device__ inline uint32_t RoundAndClip(float first, float second) {
  const __half2 limit = __float2half2_rn(Screen::F::kLimit);
  return BitCast<uint32_t>(
      __hmax2(__hmin2(__floats2half2_rn(first, second), limit), __hneg2(limit)));
}

// The block rounds a tile, whose i-th row is row_at(i). Returns the bounds of the lane's own row.
template <int kOwned, bool kPlain, class RowAt>
__device__ RowBounds RoundTile(const Screen& screen, int64_t element, Role role, Element* tile,
                               RowAt row_at) {
  using Quad = QuadRows<kOwned>;
  constexpr int kGroupDims = Screen::F::kGroupDims, kStride = kQuad * kGroupDims;
  constexpr int kAtOnce = 4 / kOwned;
  const QuickRounding<Platform::kGpu> rounding(screen, element, role);
  const distances::QuartetReader<kPlain> reader(rounding.rows());
  const auto source = rounding.source(row_at(Quad::Row(Quad::own())));
  const char* rows[kOwned];
  float factors[kOwned];
#pragma unroll
  for (int r = 0; r < kOwned; ++r) {
    rows[r] = rounding.rows().bytes +
              __shfl_sync(kAllLanes, source.bytes - rounding.rows().bytes, r, kQuad);
    factors[r] = __shfl_sync(kAllLanes, source.factor, r, kQuad);
  }
  QuickSums sums[kOwned];
  float offset = 0;
#pragma unroll 1
  for (int first = Lane() % kQuad * kGroupDims; first < screen.depth; first += kAtOnce * kStride) {
    distances::Quartet raw[2 * kAtOnce][kOwned];
    reader.Read(rows, [&](int i) { return first + i / 2 * kStride + i % 2 * 4; }, raw);
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      const int j = first + step * kStride;
      if (j >= screen.depth) break;
      const auto centre = LoadAligned<Vector<float, kGroupDims>>(rounding.centre() + j);
#pragma unroll
      for (const float value : centre.at) offset += rounding.Offset(value);
#pragma unroll
      for (int r = 0; r < kOwned; ++r) {
        const auto raw_at = [&](int i) { return raw[2 * step + i / 4][r].at[i % 4]; };
        const auto value = [&](int i) {
          return rounding.Value(factors[r], raw_at(i), centre.at[i]);
        };
        Vector<uint32_t, kGroupDims / 2> pairs;
#pragma unroll
        for (int i = 0; i < kGroupDims; ++i) {
          if (i % 2 == 0) pairs.at[i / 2] = RoundAndClip(value(i), value(i + 1));
          sums[r].Add(raw_at(i), value(i), WidenFromPair<Fp16>(pairs.at[i / 2], i % 2));
        }
        *reinterpret_cast<decltype(pairs)*>(tile + j * kTileRows + Quad::Row(r) * kGroupDims) =
            pairs;
      }
    }
  }
  QuickSums total;
#pragma unroll
  for (int r = 0; r < kOwned; ++r) {
    const QuickSums row{GroupSum(sums[r].rounded, kQuad), GroupSum(sums[r].residual, kQuad)};
    if (r == Quad::own()) total = row;
  }
  return rounding.Finish(source, total, GroupSum(offset, kQuad));
}

}  // namespace jaxops::knn::few_rows
