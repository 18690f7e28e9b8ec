// The whole matrix of distances between the rows of two arrays.
#pragma once

#include "ops/distances/distances.h"

namespace jaxops {

struct PairwiseDistances {
  Array x, y;  // (n, dims), (m, dims)
  Metric metric;
  Array distances;  // (n, m)

  int64_t ScratchBytes(const auto&) const {
    Arena counter;
    for (const Array* array : {&x, &y}) TakeScales(counter, *array, metric == Metric::kCosine);
    return counter.used();
  }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops
