// The gradient of euclidean or sqeuclidean distances with respect to one of the two sets of rows.
//
// For an *own* row x and the *other* rows y, it is the sum of weight * (x - y). A float64 GEMM
// computes that as (sum of weights) * x - weights @ y on centred rows. It leaves out the *close*
// pairs, for which the two parts would cancel, and their differences are added afterwards.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/distances/metric.h"

namespace jaxops::distances {

struct PairwiseBackward {
  Array x, y;                  // (n, dims), (m, dims): float32, as are the others
  Array distances, cotangent;  // (n, m)
  Metric metric;
  bool of_y;
  Array gradient;  // The shape of x, or of y.

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

// A pair at distance 0 is never close, since it adds nothing. NaN counts as close.
JAXOPS_HD inline bool IsClose(float distance, float limit) {
  return !(distance > limit) & (distance != 0);
}

// The weight of a pair in the GEMM. An own row's `limit` is the greatest distance that is close.
JAXOPS_HD inline double FarWeight(bool takes_root, float distance, float cotangent, float limit) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.f32 %0, %1;" : "=f"(inverse) : "f"(distance));
#else
  const float inverse = 1 / distance;
#endif
  const bool is_far = distance > limit;
  return double{is_far ? cotangent : 0} * double{is_far & takes_root ? inverse : 2};
}

// What the GEMM reports about an own row, for one split of the other rows.
struct WeightSummary {
  static constexpr int kBlockRows = 16;

  double total = 0;
  // The first and the last block of other rows that holds a close pair.
  int32_t first_close = kLargest<int32_t>, last_close = -1;
};

struct WeightedSums {
  bool takes_root;
  int64_t batch;
  Points<float> own, others;
  Batched<const float> distances, cotangent;
  int64_t own_stride, other_stride;  // In those two.
  // The other rows are split among tasks, so that few own rows still make enough of them.
  int64_t splits;
  double* centres;           // (batch, dims)
  float* limits;             // (batch, own.count)
  WeightSummary* summaries;  // (batch, splits, own.count)
  double* products;          // (batch, splits, own.count, dims)

  JAXOPS_HD int64_t first_other(int64_t split) const {
    const int64_t rows = RoundUp(CeilDiv(others.count, splits), WeightSummary::kBlockRows);
    return Min(split * rows, others.count);
  }
};

// One split's part of the GEMM, for at most kOwn own rows and kDims dimensions.
template <int kOwn, int kDims>
struct WeightedTask {
  int own_count, dim_count;
  int64_t begin, end;  // Of the other rows.
  // All of these start at the task's first own row and dimension.
  const float *others, *distances, *cotangent, *limits;
  const double* centre;
  double* products;
  WeightSummary* summaries;  // Null unless this task has the first dimensions.

  static int64_t PerSplit(int64_t batch, int64_t own, int64_t dims) {
    return batch * CeilDiv(own, kOwn) * CeilDiv(dims, kDims);
  }
  static int64_t Count(const WeightedSums& sums) {
    return sums.splits * PerSplit(sums.batch, sums.own.count, sums.own.dims);
  }

  JAXOPS_HD WeightedTask(const WeightedSums& sums, int64_t index) {
    const int64_t own = sums.own.count, dims = sums.own.dims;
    const int64_t across = CeilDiv(dims, kDims), down = CeilDiv(own, kOwn);
    const int64_t dim = index % across * kDims, row = index / across % down * kOwn;
    const int64_t part = index / across / down, element = part / sums.splits;
    own_count = Min<int64_t>(kOwn, own - row), dim_count = Min<int64_t>(kDims, dims - dim);
    begin = sums.first_other(part % sums.splits), end = sums.first_other(part % sums.splits + 1);
    others = sums.others.from(element).values + dim;
    distances = sums.distances[element] + row * sums.own_stride;
    cotangent = sums.cotangent[element] + row * sums.own_stride;
    limits = sums.limits + element * own + row;
    centre = sums.centres + element * dims + dim;
    products = sums.products + (part * own + row) * dims + dim;
    summaries = dim == 0 ? sums.summaries + part * own + row : nullptr;
  }
};

using CpuWeightedTask = WeightedTask<128, 384>;
using GpuWeightedTask = WeightedTask<64, 128>;

// Fills the summaries and the products.
void MultiplyWeights(const Cpu&, const WeightedSums& sums);
void MultiplyWeights(const Gpu&, const WeightedSums& sums);

}  // namespace jaxops::distances
