// The distance of one pair on the CPU. Call it inside WithSimd.
#pragma once

#include "ops/distances/metric.h"

namespace jaxops::distances {

// The rows are Points, or pointers to elements that need no scale. If there is a `next` row, it is
// prefetched meanwhile.
template <class T = float, class Query, class Row, class Term>
double SumTerms(Query q, Row x, int64_t dims, Term term, const T* next = nullptr) {
  // Separate sums let the compiler use vectors without reordering additions.
  constexpr int kSums = 16;
  double total = 0;
  int64_t j = 0;
  if (dims >= kSums) {
    double sums[kSums] = {};
    for (; j + kSums <= dims; j += kSums) {
      if (next) __builtin_prefetch(next + j);
#pragma omp simd
      for (int lane = 0; lane < kSums; ++lane) sums[lane] += term(q[j + lane], x[j + lane]);
    }
    for (double sum : sums) total += sum;
  }
  for (; j < dims; ++j) total += term(q[j], x[j]);
  return total;
}

template <class T>
T PairDistance(Metric metric, Point<T> q, Point<T> x, int64_t dims) {
  const double sum = WithTerm(metric, [&](auto term) { return SumTerms(q, x, dims, term); });
  return Finish(metric, sum, q.scale, x.scale);
}

}  // namespace jaxops::distances
