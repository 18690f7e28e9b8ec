// Estimates for choosing a method. Times are in nanoseconds, fitted to normal data on Hopper and on
// one core of an AMD EPYC.
#pragma once

#include "ops/knn/plan.h"

namespace jaxops {

// For rows of few dimensions, whose products are not what takes the time.
inline double FilterTime(Platform platform, const SearchShape& shape) {
  const double pairs = 1.0 * shape.queries * shape.rows / (shape.rows_search ? 2 : 1);
  const double kept = 1.0 * shape.queries * (shape.k + 15);
  if (platform == Platform::kCpu)
    return shape.batch * (100 * shape.rows + 250 * kept + 0.6 * pairs);
  const double pair = shape.rows_search ? 3.2e-4 : 2.2e-4;
  return shape.batch * (180e3 + 0.3 * shape.rows + 0.8 * kept + pair * pairs);
}

inline double ScanTime(Platform platform, const SearchShape& shape) {
  const double queries = shape.batch * shape.queries, pairs = queries * shape.rows;
  const double kept = queries * Min(shape.k, shape.rows);
  if (platform == Platform::kCpu) return 80 * kept + pairs * (3 + 0.15 * shape.dims);
  if (shape.rows <= 1024) {  // Short rows are the cheapest to select from.
    return 30e3 + 0.5 * queries + 0.02 * kept + pairs * (4.5e-3 + 1e-4 * shape.dims);
  }
  if (shape.metric == Metric::kManhattan || shape.rows < 256 * Max<int64_t>(shape.k, 12)) {
    return 30e3 + 1.7 * queries + 0.07 * kept + pairs * (9e-3 + 1.5e-4 * shape.dims);
  }
  // A sweep splits the rows of a few queries among many lists, each of which must fill.
  const double filling = Min(queries, 400.0) * 20 * (shape.k + 15);
  return 90e3 + filling + 4 * kept + pairs * (1.5e-3 + 4.5e-5 * shape.dims);
}

}  // namespace jaxops
