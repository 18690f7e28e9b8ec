// The first phase of split-KV decoding on Hopper, for many half-precision queries on one wide KV
// head, as in multi-head latent attention. Only wgmma is fast enough to keep up with the memory
// there.
//
// A block has 64 queries. Both of its warpgroups compute their scores, and each takes half of the
// values. Shared memory holds a single step, so the first warpgroup loads the next keys while the
// values are in use, and the second loads the next values while the keys are.
#include "common/gpu/dispatch.cuh"
#include "ops/attention/decode/decode.h"
#include "ops/attention/decode/split_task.cuh"
#include "ops/attention/hopper_gather.cuh"

namespace jaxops::attention {
namespace {

constexpr int kStep = 64, kSliceDims = kMaxHopperValueDims / 2;

struct Memory {
  Panels<kWarpgroupRows, kMaxGpuHeadDims> queries;
  Panels<kStep, kMaxGpuHeadDims> keys;
  Panels<kStep, kMaxHopperValueDims> values;
};

template <class T>
class WideSplit : SplitTask {
 public:
  __device__ explicit WideSplit(const Decoding& job)
      : SplitTask(job, blockIdx.x, kWarpgroupWarps, threadIdx.x / kWarp % kWarpgroupWarps),
        loads_values_(Uniform(threadIdx.x >= kWarpgroupThreads)) {}

  __device__ void Run() {
    if (!Uniform(Locate(query_tile_ / kWarpgroupWarps * kWarpgroupWarps))) return;
    Memory& memory = *AlignedShared<Memory>();
    const RowCoords coords = Coords();
    const int begin = Uniform(keys_.begin), end = Uniform(keys_.end),
              first_dim = loads_values_ * kSliceDims;
    if (!loads_values_) FetchQueries();
    Fetch(HeadOfLane(begin));
    OnlineSoftmax<T> softmax;
    Fragment<kSliceDims> sums = {};
    AwaitTile(false), __syncthreads();
    for (int origin = begin; origin < end; origin += kStep) {
      const bool continues = origin + kStep < end;
      Fragment<kStep> scores;
      StartMatmul<T>(scores, memory.queries, 0, memory.keys);
      const StoredHead next = HeadOfLane(origin + kStep);
      AwaitMatmuls<0>(scores);
      // The keys are free, and the values are there.
      AwaitTile(true), __syncthreads();
      if (continues && !loads_values_) Fetch(next);
      ApplyScoreModAndMask<T>(scores, coords, origin);
      softmax.Update(scores, job_.scoring.softmax_scale_log2);
      softmax.Rescale(sums);
      StartAccumulating(sums, PinRounded<T>(scores), memory.values, first_dim);
      AwaitMatmuls<0>(sums);
      if (!continues) break;
      // The values are refilled before the wait for the keys, so that the memory never idles.
      __syncthreads();
      if (loads_values_) Fetch(next);
      AwaitTile(false), __syncthreads();
    }
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      StoreSums(sums, thread_row,
                StoreStats(softmax.stats(thread_row), coords, thread_row, !loads_values_),
                first_dim);
    }
  }

 private:
  using KeyGather = TileGather<kStep, kMaxGpuHeadDims>;

  __device__ void FetchQueries() const {
    const Heads& query = problem_.query;
    const int i = Lane() % kFragmentRows, token = Token(i);
    const int64_t slot = token < band_.outer_end ? problem_.TokenSlot(query, row_, token) : -1;
    KeyGather(StoredHead::At({&query, slot}, Head(i)), query.dims)
        .StartCopy(AlignedShared<Memory>()->queries);
  }

  // This lane's key or value of a step.
  __device__ StoredHead HeadOfLane(int origin) const {
    return HeadAt(loads_values_, origin + KeyGather::row());
  }

  __device__ void Fetch(StoredHead head) const {
    Memory& memory = *AlignedShared<Memory>();
    if (loads_values_) {
      TileGather<kStep, kMaxHopperValueDims>(head, problem_.value.dims).StartCopy(memory.values);
    } else {
      KeyGather(head, problem_.key.dims).StartCopy(memory.keys);
    }
  }

  // The warpgroup that loads the values, or the keys, waits for them.
  __device__ void AwaitTile(bool of_values) const {
    if (loads_values_ == of_values) AwaitCopies<0>(), FenceProxyAsync();
  }

  const bool loads_values_;
};

template <class T>
__global__ __launch_bounds__(2 * kWarpgroupThreads,
                             1) void HopperWideSplitKernel(const __grid_constant__ Decoding job) {
  ReleaseNextKernel();
  WideSplit<T>(job).Run();
}

}  // namespace

void HopperWideSplits(const Gpu& gpu, Decoding job) {
  job.tile_groups = CeilDiv(job.tile_groups, kWarpgroupWarps);
  WithHalf(job.problem.query.type, [&]<class T>(T) {
    Launch(gpu, {job.split_tasks(), 2 * kWarpgroupThreads, sizeof(Memory)},
           HopperWideSplitKernel<T>, job);
  });
}

}  // namespace jaxops::attention
