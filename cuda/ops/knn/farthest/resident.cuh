// One kernel runs all the steps. A thread screens its rows in float32, and computes in float64 only
// those whose score may fall. The warps then exchange their best rows, which is the one
// synchronization of a step.
//
// An `Exchange` is constructed by all threads of a problem, and has:
//
//   element(), rank()   the problem, and this block's number in it
//   Best(step, own)     the best of each warp's `own`
//   Finish()            called before the threads exit
#pragma once

#include "common/gpu/launch.cuh"
#include "ops/knn/farthest/resident.h"

namespace jaxops::knn {

inline constexpr int kResidentWarps = ResidentLayout::kMaxThreads / kWarp;

inline Grid ResidentGrid(const Sampling<float>& sampling) {
  const ResidentLayout layout(sampling.data.count);
  return {
      .blocks = sampling.batch * layout.blocks,
      .threads = static_cast<int>(layout.threads),
      .shared_bytes = layout.threads * layout.kThreadRows * int64_t{sizeof(double) + sizeof(float)},
      .cluster = layout.blocks > 1 ? static_cast<int>(layout.blocks) : 0};
}

// A thread's rows. Their scores are in shared memory, followed by the screen's limits. The
// dimensions are padded to kDims with zeros, which change no sum.
template <int kDims>
class ResidentRows {
 public:
  __device__ ResidentRows(const Sampling<float>& sampling, int rank)
      : values_(sampling.data.values),
        dims_(sampling.data.dims),
        slot_(threadIdx.x / kWarp * kWarp * kRows + Lane()),
        first_row_(rank * kRows * blockDim.x + slot_) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int32_t own = Min<int32_t>(row(i), sampling.data.count - 1);
      Load(own, rows_[i]);
      bool is_usable = own == row(i) && sampling.mask[own];
#pragma unroll
      for (const float value : rows_[i]) is_usable &= IsFinite(value);
      score(i) = sampling.InitialScore(own, is_usable);
      limit(i) = ScreenLimit(score(i), kDims);
    }
  }

  // Returns whether the score of row `watched` may have fallen.
  __device__ bool Lower(int32_t sample, int32_t watched) {
    float point[kDims];
    Load(sample, point);
    uint32_t near = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kDims; ++j) sum = AddFloat32Square(sum, rows_[i][j] - point[j]);
      if (sum <= limit(i)) near |= 1 << i;
    }
    bool may_have_fallen = false;
    for (; near; near &= near - 1) {
      LowerOne(LowestBit(near), sample, point);
      may_have_fallen |= row(LowestBit(near)) == watched;
    }
    return may_have_fallen;
  }

  // A tournament, whose comparisons overlap. The rows ascend, so the earlier one wins a tie.
  template <int kFirst = 0, int kCount = ResidentLayout::kThreadRows>
  __device__ Scored Best() const {
    if constexpr (kCount == 1) {
      return {score(kFirst), row(kFirst)};
    } else {
      const Scored early = Best<kFirst, kCount / 2>(),
                   late = Best<kFirst + kCount / 2, kCount / 2>();
      return late.score > early.score ? late : early;
    }
  }

 private:
  static constexpr int kRows = ResidentLayout::kThreadRows;

  __device__ int32_t row(int i) const { return first_row_ + i * kWarp; }
  __device__ double& score(int i) const { return DynamicShared<double>()[slot_ + i * kWarp]; }
  __device__ float& limit(int i) const {
    return DynamicShared<float>()[2 * kRows * blockDim.x + slot_ + i * kWarp];
  }

  __device__ void Load(int32_t row, float (&to)[kDims]) const {
    const float* from = values_ + row * dims_;
#pragma unroll
    for (int j = 0; j < kDims; ++j) to[j] = j < dims_ ? __ldg(from + j) : 0;
  }

  // The lanes of a warp lower different rows at once, so each selects its row from the registers.
  __device__ void LowerOne(int index, int32_t sample, const float (&point)[kDims]) {
    float own[kDims] = {};
#pragma unroll
    for (int i = 0; i < kRows * kDims; ++i)
      own[i % kDims] = i / kDims == index ? rows_[i / kDims][i % kDims] : own[i % kDims];
    const double sum = SumOfSquares<1>(own, point, kDims);
    const double lowered = score(index) = Lowered(score(index), sum, row(index) == sample);
    limit(index) = ScreenLimit(lowered, kDims);
  }

  const float* const values_;
  const int dims_, slot_;
  const int32_t first_row_;
  float rows_[kRows][kDims];
};

// Two blocks of a point cloud fit a multiprocessor, so that clusters need not wait for whole ones.
template <int kDims, class Exchange>
__global__ void __launch_bounds__(ResidentLayout::kMaxThreads, kDims <= kPointCloudDims ? 2 : 1)
    ResidentKernel(Sampling<float> batch) {
  __shared__ typename Exchange::Shared shared;
  Exchange exchange(shared);
  const Sampling<float> sampling = batch.from(exchange.element());
  ResidentRows<kDims> rows(sampling, exchange.rank());
  Scored best = WarpBest(rows.Best());
  for (int32_t step = 0, steps = sampling.steps(); step < steps; ++step) {
    const int32_t sample = exchange.Best(step, best).row_if_available();
    if (sample < 0) break;
    if (threadIdx.x == 0 && exchange.rank() == 0) sampling.indices[step] = sample;
    // Scores only fall, so a warp's best row stays the best until its own does.
    if (Uniform(rows.Lower(sample, best.row))) best = WarpBest(rows.Best());
  }
  exchange.Finish();
}

template <class Exchange>
void LaunchResident(const Gpu& gpu, const Sampling<float>& sampling) {
  Launch(gpu, ResidentGrid(sampling),
         sampling.data.dims <= kPointCloudDims ? ResidentKernel<kPointCloudDims, Exchange>
                                               : ResidentKernel<kNarrowDims, Exchange>,
         sampling);
}

}  // namespace jaxops::knn
