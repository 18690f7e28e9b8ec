// The microkernel of the CPU's float32 GEMM: a few queries by two vectors of rows, in registers.
// Both operands are in panels, as Format lays them out. Call it inside WithSimd.
#pragma once

#include "common/cpu/vector.h"
#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

inline constexpr int kPanelRows = Format<Platform::kCpu>::kPanelRows;

template <int kBytes>
struct ProductBlock {
  static constexpr int kLanes = kBytes / sizeof(float);
  static constexpr int kQueries = kBytes == 64 ? 8 : 4;  // Half of the registers hold sums.
  static constexpr int kRows = 2 * kLanes, kPerPanel = kPanelRows / kQueries;
  using Vector = Simd<float, kBytes>;
  using Bits = Simd<int32_t, kBytes>;

  alignas(kBytes) float products[kQueries][kRows];

  // Sums the terms of `depth` dimensions, and adds the earlier sums if it `continues`. Differences
  // are subtracted, so that a larger sum always means a nearer row.
  template <TermKind kTerm = TermKind::kProduct>
  void Multiply(const float* queries, const float* rows, int64_t depth, bool continues = false) {
    Vector sums[kQueries][2];
#pragma GCC unroll 8
    for (int i = 0; i < kQueries; ++i) {
      sums[i][0] = continues ? reinterpret_cast<Vector*>(products[i])[0] : Vector{};
      sums[i][1] = continues ? reinterpret_cast<Vector*>(products[i])[1] : Vector{};
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < depth; ++j, queries += kPanelRows, rows += kPanelRows) {
      const Vector* x = reinterpret_cast<const Vector*>(rows);
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kQueries; ++i) {
        Vector& sum = sums[i / 2][i % 2];
        const Vector difference = queries[i / 2] - x[i % 2];
        if constexpr (kTerm == TermKind::kProduct) sum += queries[i / 2] * x[i % 2];
        if constexpr (kTerm == TermKind::kSquaredDifference) sum -= difference * difference;
        if constexpr (kTerm == TermKind::kAbsoluteDifference) {
          sum -= Vector(Bits(difference) & kLargest<int32_t>);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kQueries; ++i) {
      reinterpret_cast<Vector*>(products[i])[0] = sums[i][0];
      reinterpret_cast<Vector*>(products[i])[1] = sums[i][1];
    }
  }
};

// A whole panel of queries. Its blocks take turns with a slice of the dimensions, which stays in
// the L1 cache.
template <TermKind kTerm = TermKind::kProduct, class Block>
void MultiplyPanel(Block (&blocks)[Block::kPerPanel], const float* queries, const float* rows,
                   int64_t depth) {
  constexpr int64_t kSliceDims = 96;
  for (int64_t j = 0; j < depth; j += kSliceDims) {
    for (int b = 0; b < Block::kPerPanel; ++b) {
      blocks[b].template Multiply<kTerm>(queries + j * kPanelRows + b * Block::kQueries,
                                         rows + j * kPanelRows, Min(depth - j, kSliceDims), j > 0);
    }
  }
}

}  // namespace jaxops::knn
