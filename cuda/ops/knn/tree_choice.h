// When a tree is the fastest method. Times are in nanoseconds, fitted to normal data on an H200 and
// on one core of an AMD EPYC. Rows that span fewer dimensions than they have only favour the tree.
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
  const double launches = 38e3 + 22e3 * Max(cuts - 5, 0.0);
  const double build = shape.batch * RoundUp(shape.rows, kFanOut) * 0.035 * (dims + cuts);
  const bool wide = shape.real_bytes == 8 || shape.metric == Metric::kCosine;
  const double opening = leaves * (dims <= 8 ? 0.18 : 0.29) * (wide ? 1.9 : 1);
  const double keeping = k * (0.025 + 7e-5 * k) + Min(leaves, k) * 0.016 * dims;
  constexpr double kQueriesAtOnce = 4000;  // Fewer take no less time.
  return launches + build + Max(queries, kQueriesAtOnce) * (0.4 + opening + keeping);
}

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

// `filtered` says which of the others would run instead.
inline bool TreePays(Platform platform, const SearchShape& shape, bool filtered) {
  // On a point cloud the others can gain only microseconds, and can lose much to hard data.
  if (shape.dims <= 4 && shape.queries >= Max<int64_t>(shape.rows / 64, 200)) return true;
  return TreeTime(platform, shape) < (filtered ? FilterTime : ScanTime)(platform, shape);
}

}  // namespace jaxops
