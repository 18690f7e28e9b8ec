// The cost model that decides when a tree is the fastest method. Times are as in costs.h. Data of a
// lower intrinsic dimension only favours the tree.
#pragma once

#include "ops/knn/costs.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::knn {

// Whether a tree can run this search at all.
inline bool TreeSupports(const SearchShape& shape) {
  constexpr int64_t kListBytes = 80 << 10;  // A list must fit shared memory.
  return TraitsOf(shape.metric).tree && shape.dims > 0 && shape.dims <= kMaxTreeDims &&
         shape.rows > 0 && shape.k <= kListBytes / (2 * shape.real_bytes) &&
         Max(shape.batch * RoundUp(shape.rows, kFanOut), shape.queries) <= kMaxTreePositions;
}

// A ball of k rows touches about (1 + its width / a leaf's)^dims leaves, softly capped at all.
inline double ExpectedLeaves(Metric metric, int64_t rows, int64_t columns, double k) {
  const double dims = Max<int64_t>(columns - NormalizesRows(metric), 1);
  const double shape_factor = SumsAbsoluteDifferences(metric) ? 1.2 + 0.07 * dims : 1.15;
  const double unbounded = std::pow(1 + shape_factor * std::pow(k / kFanOut, 1 / dims), dims);
  constexpr double kSoftness = -0.6;
  const double all = CeilDiv(rows, kFanOut);
  return std::pow(std::pow(unbounded, kSoftness) + std::pow(all, kSoftness), 1 / kSoftness);
}

inline double TreeBuildTime(Platform platform, int64_t batch, int64_t rows, int64_t dims) {
  const double splits = std::log2(CeilDiv(rows, kFanOut));
  if (platform == Platform::kCpu) return batch * rows * (10 + 8 * splits);
  const double launches = 38e3 + 22e3 * Max(splits - 5, 0.0);
  return launches + batch * RoundUp(rows, kFanOut) * 0.035 * (dims + splits);
}

inline double TreeTime(Platform platform, const SearchShape& shape) {
  const double queries = shape.batch * shape.queries, dims = shape.dims,
               k = Min(shape.k, shape.rows);
  const double leaves = ExpectedLeaves(shape.metric, shape.rows, shape.dims, shape.k);
  const double build = TreeBuildTime(platform, shape.batch, shape.rows, shape.dims);
  if (platform == Platform::kCpu) {
    return build + queries * (200 + 45 * k + leaves * (30 + 11 * dims));
  }
  const bool uses_float64 = shape.real_bytes == 8 || NormalizesRows(shape.metric);
  const double opening = leaves * (dims <= 8 ? 0.18 : 0.29) * (uses_float64 ? 1.9 : 1);
  const double keeping = k * (0.025 + 7e-5 * k) + Min(leaves, k) * 0.016 * dims;
  constexpr double kQueriesAtOnce = 4000;  // Fewer take no less time.
  return build + Max(queries, kQueriesAtOnce) * (0.4 + opening + keeping);
}

// On a point cloud the other methods gain microseconds at best, and can lose much on hard data.
inline bool IsPointCloud(const SearchShape& shape) {
  return shape.dims <= 4 && shape.k <= 1024 && shape.queries >= Max<int64_t>(shape.rows / 64, 200);
}

// `filtered` says whether the alternative is the filter or the scan.
inline bool TreeIsFaster(Platform platform, const SearchShape& shape, bool filtered) {
  return IsPointCloud(shape) ||
         TreeTime(platform, shape) < (filtered ? FilterTime : ScanTime)(platform, shape);
}

}  // namespace jaxops::knn
