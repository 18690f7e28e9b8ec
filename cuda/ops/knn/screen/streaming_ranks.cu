// The streaming screen's exact steps on the GPU.
//
// SpansKernel: a warp ranks the rows that pass in one span of a query's groups.
// MergeKernel: a warp merges what the spans of a query have left.
#include "ops/knn/screen/ranking.cuh"
#include "ops/knn/screen/streaming.h"

namespace jaxops::knn {
namespace {

template <int kLanesPerRow>
__global__ void __launch_bounds__(128, 4) SpansKernel(const __grid_constant__ Streaming pass) {
  using Ranking = WarpRanking<distances::RowLanes<false, kLanesPerRow>>;
  ReleaseNextKernel(), AwaitPreviousKernel();
  const int64_t query = GlobalThread() / kWarp / pass.spans,
                span = GlobalThread() / kWarp % pass.spans;
  if (query >= pass.job.queries.count || __ldcg(pass.counts + query) == Streaming::kAnswered)
    return;
  const double squares = pass.query_squares[query];
  const float limit = pass.Threshold(query);
  const float* lowest = pass.lowest + query * pass.plan.groups;
  const int end = pass.plan.groups * (span + 1) / pass.spans;
  // A lane looks at 32 of its groups at a time, and keeps a bit for each that passes.
  constexpr int kWindow = 32 * kWarp;
  int window = pass.plan.groups * span / pass.spans + Lane() - kWindow, group = 0;
  uint32_t passing = 0;
  Streaming::Members members{0, 0};
  float floor = 0;
  Ranking ranking(pass.job, query);
  ranking.AddAll([&] {
    while (members.begin == members.end) {
      while (passing == 0) {
        if (window + kWindow >= end) return Ranking::kDone;
        window += kWindow;
        float lows[32];
#pragma unroll
        for (int i = 0; i < 32; ++i) lows[i] = __ldcg(lowest + Min(window + i * kWarp, end - 1));
#pragma unroll
        for (int i = 0; i < 32; ++i) passing |= uint32_t{lows[i] <= limit} << i;
        passing &= LowBits(CeilDiv(end - window, kWarp));
      }
      group = window + LowestBit(passing) * kWarp, passing &= passing - 1;
      members = pass.Passing(query, group, lowest[group], limit);
      floor = pass.bounds.Floor(squares, lowest[group]);
    }
    const int32_t row = pass.row(group, members.begin++);
    if (RankedEntry::Of(floor, row) < ranking.best().threshold)
      return pass.is_active(row) ? row : -1;
    members.begin = members.end;
    return -1;
  });
  WarpTopK<uint64_t>& best = ranking.best();
  if (best.count > best.k) best.Finish();
  __syncwarp();
  const int count = Min(best.count, best.k);
  int first = 0;
  if (Lane() == 0 && ranking.ranked() > 0) {
    first = atomicAdd(pass.counts + query, count);
    atomicAdd(pass.job.search.candidates + pass.job.search.first_output + query, ranking.ranked());
  }
  uint64_t* entries = pass.entries + query * pass.spans * best.k + Uniform(first);
  for (int i = Lane(); i < count; i += kWarp) entries[i] = best.entries[i];
}

__global__ void MergeKernel(const __grid_constant__ Streaming pass) {
  AwaitPreviousKernel();
  const int64_t query = GlobalThread() / kWarp;
  if (query >= pass.job.queries.count || pass.counts[query] == Streaming::kAnswered) return;
  WarpTopK<uint64_t> best = RankingMemory::TopK(pass.job.search.k);
  const uint64_t* entries = pass.entries + query * pass.spans * best.k;
  const int count = pass.counts[query];
  for (int first = 0; first < count; first += kWarp) {
    best.Offer(first + Lane() < count ? entries[first + Lane()] : RankedEntry::kNone);
  }
  WriteBest(pass.job, query, best);
}

}  // namespace

void RankGroups(const Gpu& gpu, const Streaming& pass) {
  const int64_t queries = pass.job.queries.count, k = pass.job.search.k;
  const int64_t warp_bytes = RankingMemory::Bytes(k);
  const auto grid = [&](int64_t warps) {
    Grid grid = WarpGrid(warps, warp_bytes);
    grid.starts_early = true;
    return grid;
  };
  // A span has few rows to rank, so the whole warp shares a long one.
  Launch(gpu, grid(queries * pass.spans),
         pass.job.data.dims >= 256 ? SpansKernel<kWarp> : SpansKernel<8>, pass);
  Launch(gpu, grid(queries), MergeKernel, pass);
}

}  // namespace jaxops::knn
