// A block multiplies the transposed other rows by the weights, so the GEMM's rows are dimensions
// and its columns are own rows. The weights exist only in shared memory.
#include "ops/distances/products/backward.h"
#include "ops/distances/products/gemm.cuh"

namespace jaxops::distances {
namespace {

static_assert(kIsSame<GpuWeightedTask, WeightedTask<kGemmColumns, kGemmRows>>);
static_assert(kGemmRows == kGemmThreads && kGemmDepth == WeightSummary::kBlockRows);

// A thread weighs this many own rows against one other row of each step.
constexpr int kWeights = kGemmColumns / kApart;

// A step reads 64 bytes of a row of the matrix, and DRAM is faster with longer bursts.
struct LoadAhead {
  __device__ float operator()(const float* from) const {
    float value;
    asm volatile("ld.global.nc.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(from));
    return value;
  }
};

__global__ void __launch_bounds__(kGemmThreads, 2) MultiplyWeightsKernel(WeightedSums sums) {
  __shared__ DepthMajor<kGemmRows> others;
  __shared__ DepthMinor<kGemmColumns> weights;
  __shared__ int32_t first_close[kGemmColumns], last_close[kGemmColumns];
  const GpuWeightedTask task(sums, blockIdx.x);
  const int thread = threadIdx.x;
  const int64_t dims = sums.own.dims;
  if (thread < kGemmColumns) {
    first_close[thread] = WeightSummary{}.first_close;
    last_close[thread] = WeightSummary{}.last_close;
  }
  __syncthreads();

  // Neighbouring threads read neighbouring pairs, whichever way the matrix lies.
  const bool is_transposed = sums.other_stride != 1;
  const int k = is_transposed ? thread / kApart : thread % kGemmDepth;
  const int first_own = is_transposed ? thread % kApart : thread / kGemmDepth;
  const double centre = thread < task.dim_count ? task.centre[thread] : 0;
  float values[kGemmDepth], distances[kWeights], cotangent[kWeights], limits[kWeights];
  LoadStrided<kWeights>(limits, task.limits + first_own, kApart,
                        CountApart(first_own, task.own_count));
  double totals[kWeights] = {};
  // Beyond the matrix, the distance is 0 and so is the weight.
  const auto load = [&](int64_t first) {
    const int depth = Min<int64_t>(kGemmDepth, task.end - first);
    const int pairs = k < depth ? CountApart(first_own, task.own_count) : 0;
    const int64_t start = first_own * sums.own_stride + (first + k) * sums.other_stride;
    const int64_t stride = kApart * sums.own_stride;
    LoadStrided<kWeights>(distances, task.distances + start, stride, pairs, LoadAhead{});
    LoadStrided<kWeights>(cotangent, task.cotangent + start, stride, pairs, LoadAhead{});
    LoadStrided<kGemmDepth>(values, task.others + first * dims + thread, dims,
                            thread < task.dim_count ? depth : 0);
  };
  const auto store = [&](int64_t first) {
    uint32_t close = 0;
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const double weight = FarWeight(sums.takes_root, distances[i], cotangent[i], limits[i]);
      weights(first_own + i * kApart, k) = weight;
      totals[i] += weight;
      close |= IsClose(distances[i], limits[i]) << i;
    }
    for (; close; close &= close - 1) {
      const int own = first_own + LowestBit(close) * kApart, block = first / kGemmDepth;
      atomicMin(first_close + own, block), atomicMax(last_close + own, block);
    }
    if (thread >= RoundUp(task.dim_count, kWarp)) return;  // Accumulate skips these rows.
#pragma unroll
    for (int i = 0; i < kGemmDepth; ++i) others(thread, i) = values[i] - centre;
  };
  GemmSums products;
  ForEachStep(task.begin, task.end, load, store,
              [&] { products.Accumulate(others, weights, task.dim_count); });

#pragma unroll
  for (int c = 0; c < GemmSums::kSide; ++c) {
    if (GemmSums::Column(c) >= task.own_count) break;
    double* out = task.products + GemmSums::Column(c) * dims;
#pragma unroll
    for (int r = 0; r < GemmSums::kSide; ++r) {
      if (GemmSums::Row(r) < task.dim_count) out[GemmSums::Row(r)] = products.at[r][c];
    }
  }
  if (!task.summaries) return;
#pragma unroll
  for (int i = 0; i < kWeights; ++i) weights(first_own + i * kApart, k) = totals[i];
  __syncthreads();
  if (thread >= task.own_count) return;
  double total = 0;
  for (int i = 0; i < kGemmDepth; ++i) total += weights(thread, i);
  task.summaries[thread] = {total, first_close[thread], last_close[thread]};
}

}  // namespace

void MultiplyWeights(const Gpu& gpu, const WeightedSums& sums) {
  Launch(gpu, {GpuWeightedTask::Count(sums), kGemmThreads}, MultiplyWeightsKernel, sums);
}

}  // namespace jaxops::distances
