// The distance of one pair, summed by a group of neighbouring lanes. The whole warp must call it.
#pragma once

#include "common/launch.cuh"
#include "ops/distances/metric.h"

namespace jaxops {

// Enough lanes to read whole sectors, and few enough that the shuffles cost less than the terms.
JAXOPS_HD inline int LanesPerPair(int64_t dims) {
  return dims >= 512 ? 32 : dims >= 32 ? 8 : dims >= 8 ? 4 : 1;
}

template <class T, class Term>
__device__ double SumTerms(Point<T> q, Point<T> x, int64_t dims, int lanes, Term term) {
  double sum = 0;
#pragma unroll 8
  for (int64_t j = Lane() & (lanes - 1); j < dims; j += lanes) sum += term(q[j], x[j]);
  return GroupSum(sum, lanes);
}

template <class T>
__device__ T PairDistance(Metric metric, Point<T> q, Point<T> x, int64_t dims, int lanes) {
  const double sum = WithTerm(metric, [&](auto term) { return SumTerms(q, x, dims, lanes, term); });
  return Finish(metric, sum, q.scale, x.scale);
}

}  // namespace jaxops
