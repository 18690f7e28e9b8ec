// The whole matrix of distances between the rows of two arrays.
#pragma once

#include "ops/distances/distances.h"

namespace jaxops::distances {

struct PairwiseDistances {
  Array x, y;  // (n, dims), (m, dims)
  Metric metric;
  Array distances;  // (n, m): in the inputs' dtype, or float32 for float64 inputs

  // Float64 distances for a float32 result go through scratch, this many rows of x at a time.
  int64_t RowsToRound() const {
    constexpr int64_t kMaxElements = 1 << 24;
    if (distances.dtype.bytes == x.dtype.bytes) return 0;
    return Clamp<int64_t>(kMaxElements / (distances.batch * y.dim(0)), 1, x.dim(0));
  }

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::distances
