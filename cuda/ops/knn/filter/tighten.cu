// Tightening on the GPU: finds the k-th smallest upper bound in each query's list by bisection, and
// compacts the list. A group of lanes takes a query, and keeps its keys in shared memory. Short
// lists are bound by latency, so a warp then holds several groups, which run in lockstep.
#include "common/gpu/launch.cuh"
#include "ops/knn/filter/filter.h"
#include "ops/top_k/order.h"

namespace jaxops::knn {
namespace {

template <int kLanes>
struct LaneGroup {
  // Between the keys of two groups of lanes, which then start in different banks.
  JAXOPS_HD static int Stride(int capacity) { return RoundUp(capacity, kWarp) + kLanes % kWarp; }

  __device__ static int rank() { return Lane() % kLanes; }

  __device__ static unsigned Ballot(bool vote) {
    return __ballot_sync(kAllLanes, vote) >> (Lane() - rank()) & LowBits(kLanes);
  }

  __device__ static uint32_t GroupMin(uint32_t x) { return GroupReduce(x, kLanes, Min<uint32_t>); }
  __device__ static uint32_t GroupMax(uint32_t x) { return GroupReduce(x, kLanes, Max<uint32_t>); }

  // Bisects between the keys. Each lane reads only those that it wrote.
  __device__ static float KthSmallest(const uint32_t* keys, int count, int k, uint32_t low,
                                      uint32_t high) {
    while (__any_sync(kAllLanes, low < high)) {
      const uint32_t middle = low + (high - low) / 2;
      uint32_t within = 0, below = 0, above = kLargest<uint32_t>;
      for (int i = rank(); i < count; i += kLanes) {
        const uint32_t key = keys[i];
        key <= middle ? (++within, below = Max(below, key)) : above = Min(above, key);
      }
      within = GroupSum(within, kLanes);
      const uint32_t bound = GroupMin(within >= k ? ~below : above);
      if (low >= high) continue;
      if (within >= k) high = ~bound;
      if (within <= k) low = within == k ? high : bound;
    }
    return top_k::RealOfKey<float>(low);
  }
};

template <int kLanes>
__global__ void TightenKernel(const __grid_constant__ GpuFilter filter) {
  using T = LaneGroup<kLanes>;
  constexpr int kGroups = kWarp / kLanes;
  if (!filter.condition.holds()) return;
  const int stride = T::Stride(filter.capacity);
  uint32_t* keys = WarpShared<uint32_t>(kGroups * stride) + Lane() / kLanes * stride;
  for (int64_t query = filter.begin() + GlobalThread() / kLanes; query < filter.end();
       query += GlobalThreads() / kLanes) {
    int listed = filter.counts[query];
    if (__any_sync(kAllLanes, listed > filter.capacity)) {
      __syncwarp();
      if (listed > filter.capacity && T::rank() == 0) filter.HandleOverflow(query);
      __syncwarp();
      listed = filter.counts[query];
    }
    const int count = filter.CanTighten(query, listed) ? listed : 0;
    const bool is_tied = filter.IsTied(query);
    __syncwarp();
    if (!__any_sync(kAllLanes, count > 0)) continue;
    Candidate* list = filter.list(query);
    uint32_t low = kLargest<uint32_t>, high = 0;
#pragma unroll 4
    for (int i = T::rank(); i < count; i += kLanes) {
      const uint32_t key = keys[i] = top_k::RealKey(filter.High(list[i]));
      low = Min(low, key), high = Max(high, key);
    }
    const float kth_high =
        T::KthSmallest(keys, count, filter.k, T::GroupMin(low), T::GroupMax(high));
    const float threshold = filter.Threshold(query, kth_high);
    float lowest_dropped = kInfinity<float>;
    int kept = 0;
    for (int i = T::rank(); __any_sync(kAllLanes, i < count); i += kLanes) {
      const Candidate candidate = i < count ? list[i] : Candidate{};
      const bool stays = i < count && filter.Stays(candidate, is_tied, kth_high, threshold);
      if (i < count && !stays) lowest_dropped = fminf(lowest_dropped, candidate.low);
      const unsigned ballot = T::Ballot(stays);
      __syncwarp();
      if (stays) list[kept + __popc(ballot & LowBits(T::rank()))] = candidate;
      kept += __popc(ballot);
    }
    if (__any_sync(kAllLanes, is_tied)) lowest_dropped = -GroupMax(-lowest_dropped, kLanes);
    if (count == 0 || T::rank() > 0) continue;
    is_tied ? filter.UpdateTied(query, kept, kth_high, threshold, lowest_dropped)
            : filter.Update(query, kept, threshold);
  }
}

template <int kLanes>
void LaunchTighten(const Gpu& gpu, const GpuFilter& filter) {
  constexpr int kGroups = kWarp / kLanes;
  const int64_t group_bytes = LaneGroup<kLanes>::Stride(filter.capacity) * sizeof(uint32_t);
  Launch(gpu,
         GridIf(filter.condition,
                WarpGrid((filter.end() - filter.begin()) / kGroups, kGroups * group_bytes)),
         TightenKernel<kLanes>, filter);
}

}  // namespace

void Tighten(const Gpu& gpu, const GpuFilter& filter) {
  constexpr int kMaxShortList = 512;
  (filter.capacity <= kMaxShortList ? LaunchTighten<8> : LaunchTighten<kWarp>)(gpu, filter);
}

}  // namespace jaxops::knn
