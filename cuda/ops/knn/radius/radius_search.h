// The rows within a radius of each query, or its nearest rows, in a space that may be periodic. See
// docs/internals/radius-search.md.
#pragma once

#include "ops/distances/any_metric.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

inline constexpr int kMaxBoxDims = 1 << 20;  // Offsets within a node must fit int32.

struct RadiusSearch {
  Array data;     // (rows, dims)
  Array queries;  // (queries, dims), or absent if each row of the data is a query
  Array where;    // (rows), or absent
  Array radii;    // () or (queries). If absent, it finds the nearest rows and counts nothing.
  Array box;      // (dims) side lengths, (dims, dims) rows that span a cell, or absent
  distances::AnyMetric metric;  // Euclidean or its square; without a cell, Manhattan or Chebyshev
  Self self;
  Array distances, indices;  // (queries, size)
  Array counts;              // (queries)
  // (3, dims, dims) for a cell, and otherwise empty: a Lattice's basis, dual and coefficients.
  Array lattice;

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::knn
