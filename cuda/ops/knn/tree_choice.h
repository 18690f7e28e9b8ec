// When a tree is the fastest method. Times are in nanoseconds, fitted to normal data on an H100 and
// on one core of an AMD EPYC. Rows that lie in fewer dimensions than they have only favour the
// tree.
#pragma once

#include "ops/knn/plan.h"
#include "ops/knn/tree.h"

namespace jaxops {

// What a tree can do at all.
inline bool TreeServes(const SearchShape& shape) {
  constexpr int64_t kMostNeighbors = 1024;  // A list must fit shared memory.
  return shape.metric != Metric::kDot && shape.metric != Metric::kPrecomputed && shape.dims > 0 &&
         shape.dims <= kMostTreeDims && shape.rows > 0 && shape.k <= kMostNeighbors &&
         Max(shape.batch * RoundUp(shape.rows, kFanOut), shape.queries) <= 1 << 30;
}

// A ball of k rows meets about (1 + its width / a leaf's)^dims leaves, until the rows run out.
inline double ExpectedLeaves(const SearchShape& shape) {
  const double dims = Max<int64_t>(shape.dims - (shape.metric == Metric::kCosine), 1);
  const double shape_factor = shape.metric == Metric::kManhattan ? 1.2 + 0.07 * dims : 1.15;
  const double unbounded =
      std::pow(1 + shape_factor * std::pow(1.0 * shape.k / kFanOut, 1 / dims), dims);
  constexpr double kSoftness = -0.6;
  const double all = CeilDiv(shape.rows, kFanOut);
  return std::pow(std::pow(unbounded, kSoftness) + std::pow(all, kSoftness), 1 / kSoftness);
}

inline double TreeTime(Platform platform, const SearchShape& shape) {
  const double rows = shape.batch * shape.rows, queries = shape.batch * shape.queries;
  const double leaves = ExpectedLeaves(shape), dims = shape.dims, k = Min(shape.k, shape.rows);
  const double cuts = std::log2(CeilDiv(shape.rows, kFanOut));
  if (platform == Platform::kCpu) {
    return rows * (10 + 8 * cuts) + queries * (200 + 45 * k + leaves * (30 + 11 * dims));
  }
  const double launches = 30e3 + 22e3 * Max(cuts - 5, 0.0);
  const double width = shape.real_bytes == 8 || shape.metric == Metric::kCosine ? 1.5 : 1;
  constexpr double kQueriesAtOnce = 2000;  // Fewer take no less time.
  return launches + 0.035 * rows * cuts +
         Max(queries, kQueriesAtOnce) * (0.4 + 0.04 * k + leaves * width * (0.04 + 0.02 * dims));
}

inline double FilterTime(Platform platform, const SearchShape& shape) {
  const double pairs = 1.0 * shape.queries * shape.rows / (shape.rows_search ? 2 : 1);
  const double kept = 1.0 * shape.queries * (shape.k + 15);
  return shape.batch * (platform == Platform::kCpu
                            ? 100 * shape.rows + 250 * kept + 1.6 * pairs
                            : 180e3 + 0.3 * shape.rows + 0.6 * kept + 2.2e-4 * pairs);
}

inline double ScanTime(Platform platform, const SearchShape& shape) {
  const double queries = shape.batch * shape.queries, pairs = queries * shape.rows;
  const double kept = queries * Min(shape.k, shape.rows);
  return platform == Platform::kCpu ? 80 * kept + pairs * (3 + 0.2 * shape.dims)
                                    : 30e3 + 0.2 * kept + pairs * (9e-3 + 1.5e-4 * shape.dims);
}

// `filtered` says which of the others would run instead.
inline bool TreePays(Platform platform, const SearchShape& shape, bool filtered) {
  // Near ties go to the tree, whose estimate is that of its worst data and not of its best.
  return TreeTime(platform, shape) < 1.2 * (filtered ? FilterTime : ScanTime)(platform, shape);
}

}  // namespace jaxops
