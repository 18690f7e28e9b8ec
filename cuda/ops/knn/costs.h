// The cost model for choosing a method. Times are in nanoseconds, fitted to normally distributed
// data on Hopper and on one core of an AMD EPYC.
#pragma once

#include "ops/knn/plan.h"
#include "ops/knn/scan/fused_scan_plan.h"
#include "ops/knn/scan/prefilter.h"

namespace jaxops::knn {

// Of one multiply-add of a GEMM.
constexpr double ProductTime(Platform platform) {
  return platform == Platform::kGpu ? 4.5e-6 : 0.022;
}

inline double FilterGemmTime(Platform platform, const SearchShape& shape) {
  const double pairs = 1.0 * shape.queries * shape.rows / (shape.is_self_search ? 2 : 1);
  return shape.batch * pairs * shape.dims * ProductTime(platform);
}

// This leaves out the GEMM, which dominates only where the tree and the scan are far behind anyway.
inline double FilterTime(Platform platform, const SearchShape& shape) {
  const double pairs = 1.0 * shape.queries * shape.rows / (shape.is_self_search ? 2 : 1);
  const double kept = 1.0 * shape.queries * (shape.k + 15);
  if (!TraitsOf(shape.metric).filter) {
    const double padded = pairs * RoundUp(shape.queries, 128) / Max<int64_t>(shape.queries, 1);
    return shape.batch *
           (platform == Platform::kCpu
                ? 250 * kept + padded * (1.4 + 0.045 * shape.dims)
                : 200e3 + 1e3 * shape.dims + 0.8 * kept + padded * (6e-4 + 8e-5 * shape.dims));
  }
  if (platform == Platform::kCpu) {
    // The rounded copy, and one tile of queries.
    return shape.batch * (shape.rows * (100 + 16.0 * shape.dims) + 250 * kept + 0.6 * pairs);
  }
  const double pair = shape.is_self_search ? 3.2e-4 : 2.2e-4;
  const double rounding = shape.rows * Max(0.3, 4e-3 * shape.dims);
  return shape.batch * (180e3 + rounding + 0.8 * kept + pair * pairs);
}

inline double FewRowsTime(Platform platform, const SearchShape& shape) {
  const bool is_nearest = shape.k == 1 && shape.self != Self::kLeftOut;
  const double dims = shape.dims, rows = RoundUp(shape.rows, 128);
  const double queries = shape.batch * shape.queries, ranked = is_nearest ? 1 : 1.2 * shape.k + 8;
  if (platform == Platform::kCpu) {
    const double padded = shape.batch * RoundUp(shape.queries, 32);
    return (shape.batch * rows + padded) * (60 + 1.5 * dims) +
           queries * ranked * (70 + 0.25 * dims) +
           padded * rows * (0.4 + dims * ProductTime(platform));
  }
  // A block works through all rows for a tile of queries, so fewer tiles take no less time.
  constexpr double kQueriesAtOnce = 128 * 180;
  const double padded = Max<double>(shape.batch * RoundUp(shape.queries, 128), kQueriesAtOnce);
  const double pair = (is_nearest ? 1 : 2) * (3e-4 + dims * ProductTime(platform));
  return 55e3 + (shape.batch * rows + padded) * 1.6e-3 * dims + padded * rows * pair +
         queries * ((is_nearest ? 0.2 : 0.8) + ranked * (0.05 + 1e-3 * dims)) + 100 * shape.batch;
}

inline double ScanTime(Platform platform, const SearchShape& shape) {
  const double queries = shape.batch * shape.queries, pairs = queries * shape.rows;
  const double kept = queries * Min(shape.k, shape.rows);
  if (platform == Platform::kCpu) {
    if (!PrefilterIsFaster(shape)) return 80 * kept + pairs * (3 + 0.115 * shape.dims);
    return kept * (120 + 0.3 * shape.dims) + pairs * (2 + 0.055 * shape.dims);
  }
  if (shape.rows <= 1024) {  // Short rows are the cheapest to select from.
    return 30e3 + (shape.k == 1 ? 0.1 : 0.5) * queries + 0.02 * kept +
           pairs * (4.5e-3 + 1e-4 * shape.dims);
  }
  if (!TraitsOf(shape.metric).fused_scan ||
      !FusedScanPlan::IsFaster(shape.batch, shape.queries, shape.rows, shape.dims, shape.k)) {
    return 30e3 + 1.7 * queries + 0.07 * kept + pairs * (9e-3 + 1.5e-4 * shape.dims);
  }
  // The fused scan splits the rows of a few queries among many lists, each of which must fill.
  const double filling = Min(queries, 400.0) * 20 * (shape.k + 15);
  return 90e3 + filling + 4 * kept + pairs * (1.5e-3 + 4.5e-5 * shape.dims);
}

}  // namespace jaxops::knn
