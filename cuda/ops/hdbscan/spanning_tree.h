// The minimum spanning tree of mutual reachability. See docs/internals/hdbscan.md.
//
// The op reads the number of components after each round, so no CUDA graph can record it.
#pragma once

#include "ops/distances/distances.h"

namespace jaxops::hdbscan {

struct SpanningTree {
  Array data;    // (capacity, dims), or (capacity, capacity) if precomputed
  int64_t rows;  // The rest is padding, as in knn::Knn.
  distances::Metric metric;
  int64_t min_samples;
  double alpha;
  Array cores;  // (capacity): inf for padding, and for a row that is not finite
  // The edges in order. Those that the rows lack have an infinite weight and the ends -1.
  Array weights, ends;  // (capacity), (capacity, 2)

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::hdbscan
