// Prefix sums across the tiles of one launch: Merrill and Garland's decoupled look-back.
//
// A tile's own count is published as soon as it is known. Its block later adds up the counts of
// the tiles before it, until it meets one with a running total, and publishes a running total too.
#pragma once

#include "common/atomics.h"
#include "common/launch.cuh"

namespace jaxops {

// A number and its meaning share one word, so no fence is needed. Zero means "not yet".
inline constexpr int64_t kOwnCount = 1ll << 61, kRunningTotal = 1ll << 62;

__device__ inline void PublishCount(int64_t* state, int count) {
  AtomicStore(*state, kOwnCount + count);
}

// Returns the sum of the counts of the `predecessors` tiles whose states stand before `state`.
// One whole warp calls it.
__device__ inline int64_t LookBack(int64_t* state, unsigned predecessors, int count) {
  // A hundred tiles can finish in the time of one load, and the running totals lag that far behind.
  constexpr int kWindows = 4;
  const auto load = [&](unsigned back) {
    return back <= predecessors ? AtomicLoad(*(state - back)) : kRunningTotal;
  };
  int64_t sum = 0;
  for (unsigned back = Lane() + 1, totals = 0; totals == 0; back += kWindows * kWarp) {
    int64_t seen[kWindows];
#pragma unroll
    for (int i = 0; i < kWindows; ++i) seen[i] = load(back + i * kWarp);
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      if (totals != 0) break;
      while (__any_sync(kAllLanes, seen[i] == 0)) seen[i] = load(back + i * kWarp);
      totals = __ballot_sync(kAllLanes, seen[i] >= kRunningTotal);
      if (RankInBallot(totals) == 0) sum += seen[i] & (kOwnCount - 1);
    }
  }
  sum = GroupSum(sum, kWarp);
  if (Lane() == 0) AtomicStore(*state, kRunningTotal + sum + count);
  return sum;
}

}  // namespace jaxops
