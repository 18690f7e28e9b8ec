// The cost model that chooses among the methods. Times are as in costs.h.
#pragma once

#include "ops/knn/farthest/sampling.h"
#include "ops/knn/tree/choice.h"

namespace jaxops::knn {

struct SamplingShape {
  int64_t batch, rows, dims, steps;

  bool tree_supports() const {
    return dims > 0 && dims <= kNarrowDims && rows > 0 &&
           batch * RoundUp(rows, kFanOut) <= kMaxTreePositions;
  }

  // The leaves that one problem opens in all. Sample t is the nearest for about rows / t rows.
  double opened_leaves() const {
    double leaves = 0;
    for (int64_t t = 1; t <= steps; t *= 2) {
      leaves +=
          Min(t, steps + 1 - t) * ExpectedLeaves(Metric::kEuclidean, rows, dims, 1.0 * rows / t);
    }
    return leaves;
  }

  // The kernels for narrow rows take about twice as long unless the rows are a point cloud.
  double width() const { return dims <= kPointCloudDims ? 1 : 2; }

  double tree_time(Platform platform) const {
    const double build = TreeBuildTime(platform, batch, rows, dims);
    if (platform == Platform::kCpu) return build + batch * opened_leaves() * 60 * width();
    constexpr double kMultiprocessors = 132;
    return build + steps * 1500.0 * Max(batch / (8 * kMultiprocessors), 1.0) +
           opened_leaves() * 20 * width() * Max(batch / kMultiprocessors, 1.0);
  }

  double scan_time(Platform platform) const {
    if (platform == Platform::kCpu) return 0.55 * steps * batch * rows * dims;
    return steps * (3500 + batch * rows * (dims + 2) * 2e-3);
  }

  // A step has a latency, unless there are enough rows to keep the GPU busy.
  double resident_time() const { return steps * Max(900.0, batch * rows * 1.3e-3 * width()); }
};

}  // namespace jaxops::knn
