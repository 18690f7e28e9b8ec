#include "common/gpu/launch.cuh"
#include "ops/knn/label_sort.h"

namespace jaxops::knn {
namespace {

// Of the lanes that have the same label, the first counts for all.
__global__ void CountKernel(Condition condition, LabelSort sort) {
  if (!condition.holds()) return;
  for (int64_t i = GlobalThread() / kWarp; i < sort.batch * sort.chunks;
       i += GlobalThreads() / kWarp) {
    const LabelSort one = sort.of(i / sort.chunks);
    const int chunk = i % sort.chunks;
    const int64_t begin = one.first_item(chunk), end = one.first_item(chunk + 1);
    const auto label_of = [&](int64_t item) { return item < end ? one.labels[item] : -1; };
    int32_t next = label_of(begin + Lane());
    for (int64_t item = begin + Lane(); item - Lane() < end; item += kWarp) {
      const int32_t label = next;
      next = label_of(item + kWarp);
      const unsigned peers = __match_any_sync(kAllLanes, label);
      int32_t before = 0;
      if (label >= 0 && RankInBallot(peers) == 0)
        before = atomicAdd(&one.count(label, chunk), __popc(peers));
      before = __shfl_sync(kAllLanes, before, LowestBit(peers));
      if (label >= 0) one.ranks[item] = before + RankInBallot(peers);
    }
  }
}

// A warp replaces each value of a row by the sum of those before it. `totals` may be null.
__global__ void ScanKernel(Condition condition, int32_t* values, int64_t rows, int length,
                           int32_t* totals) {
  constexpr int kAtOnce = 8;  // Loads that overlap.
  if (!condition.holds()) return;
  for (int64_t i = GlobalThread() / kWarp; i < rows; i += GlobalThreads() / kWarp) {
    int32_t *row = values + i * length, total = 0;
    for (int first = Lane(); first - Lane() < length; first += kAtOnce * kWarp) {
      int32_t loaded[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j)
        loaded[j] = first + j * kWarp < length ? row[first + j * kWarp] : 0;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const int32_t through = WarpPrefixSum(loaded[j]);
        if (first + j * kWarp < length) row[first + j * kWarp] = total + through - loaded[j];
        total += __shfl_sync(kAllLanes, through, kWarp - 1);
      }
    }
    if (totals && Lane() == 0) totals[i] = total;
  }
}

}  // namespace

void SortByLabel(const Gpu& gpu, Condition condition, const LabelSort& sort) {
  const auto warps = [&](int64_t count) { return GridIf(condition, WarpGrid(count, 0)); };
  const int64_t groups = sort.batch * sort.groups;
  ForEachIf(gpu, condition, groups * sort.chunks,
            [counts = sort.counts] __device__(int64_t i) { counts[i] = 0; });
  Launch(gpu, warps(sort.batch * sort.chunks), CountKernel, condition, sort);
  Launch(gpu, warps(groups), ScanKernel, condition, sort.counts, groups, sort.chunks, sort.starts);
  Launch(gpu, warps(sort.batch), ScanKernel, condition, sort.starts, sort.batch, sort.groups,
         nullptr);
}

}  // namespace jaxops::knn
