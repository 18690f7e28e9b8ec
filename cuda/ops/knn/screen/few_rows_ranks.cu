// The exact step of the screen for few rows on the GPU. A warp, or at k = 1 a lane, ranks the
// marked rows of a query.
#include "common/divider.h"
#include "common/gpu/mma.cuh"
#include "ops/knn/screen/few_rows.h"
#include "ops/knn/screen/ranking.cuh"

namespace jaxops::knn {
namespace {

using Screen = FewRows<Platform::kGpu>;

template <bool kPlain>
__global__ void __launch_bounds__(128, kPlain ? 5 : 4)
    RankKernel(const __grid_constant__ Screen screen, Divider per_element) {
  using Ranking = WarpRanking<distances::RowLanes<kPlain>>;
  const int words = screen.plan.positions() / 32;
  const int64_t queries = screen.job.search.batch * screen.job.queries.count;
  for (int64_t item = GlobalThread() / kWarp; item < queries; item += GlobalThreads() / kWarp) {
    const auto [element, query] = per_element.Divide(item);
    const ScreenedSearch job = screen.job.from(element);
    const uint32_t* passing = screen.passing + item * words;
    const int32_t* rows = screen.row_indices + screen.first_position(element);
    Ranking ranking(job, query);
    int word = Lane() - kWarp;
    uint32_t bits = 0;
    ranking.AddAll([&] {
      while (bits == 0 && word + kWarp < words) bits = passing[word += kWarp];
      if (bits == 0) return Ranking::kDone;
      const int bit = LowestBit(bits);
      bits &= bits - 1;
      return rows[word * 32 + bit];
    });
    WriteBest(job, query, ranking.best());
    if (Lane() == 0) job.search.candidates[item] = ranking.ranked();
  }
}

// The lanes walk through the bits of their own queries, and take turns to have a distance computed
// by the warp's groups. It also writes the slot in which a query comes first.
template <bool kPlain>
__global__ void __launch_bounds__(128, 6)
    NearestKernel(const __grid_constant__ Screen screen, Divider per_element) {
  using Lanes = distances::RowLanes<kPlain>;
  constexpr int kGroups = kWarp / Lanes::kLanes;
  const ScreenedSearch& job = screen.job;
  const int64_t queries = job.search.batch * job.queries.count;
  const int64_t item = Min(GlobalThread(), queries - 1);
  const bool is_real = GlobalThread() < queries;
  const auto [element, query] = per_element.Divide(item);
  const uint32_t* passing = screen.passing + item * screen.plan.data_tiles * kQuad;
  const int32_t* rows = screen.row_indices + screen.first_position(element);
  const int end = is_real && !job.fixed_slots() ? screen.plan.data_tiles * kQuad : 0;
  int word = (end > 0 ? screen.first_tiles[item] * kQuad : 0) - 1, ranked = 0;
  uint32_t bits = 0;
  const auto next_row = [&] {
    while (bits == 0 && word + 1 < end) bits = passing[++word];
    const int32_t row = bits == 0 ? -1 : rows[word * 32 + LowestBit(bits)];
    bits &= bits - 1;
    return row;
  };
  const bool takes_self =
      is_real && job.fixed_slots() && job.search.query_mask.from(element)[query];
  uint64_t best = RankedEntry::kNone;
  for (int32_t row = takes_self ? query : next_row(); __any_sync(kAllLanes, row >= 0);
       row = next_row()) {
    const unsigned pending = __ballot_sync(kAllLanes, row >= 0);
    const int turn = RankInBallot(pending), count = __popc(pending);
    for (int first = 0; first < count; first += kGroups) {
      const int wanted = Min(first + Lane() / Lanes::kLanes, count - 1);
      const int served = pending == kAllLanes ? wanted : __fns(pending, 0, wanted + 1);
      const int64_t query_row =
          __shfl_sync(kAllLanes, element * job.queries.batch_stride + query, served);
      const int64_t data_row[] = {
          __shfl_sync(kAllLanes, element * job.data.batch_stride + row, served)};
      const float distance = __shfl_sync(
          kAllLanes, Lanes::Distance(job.search.metric, job.queries, query_row, job.data, data_row),
          turn % kGroups * Lanes::kLanes);
      if (row >= 0 && turn / kGroups == first / kGroups)
        best = Min(best, RankedEntry::Of(distance, row));
    }
    ranked += row >= 0;
  }
  if (!is_real) return;
  job.write(item, 0, best);
  job.search.candidates[item] = ranked;
}

}  // namespace

void RankMarkedRows(const Gpu& gpu, const Screen& screen) {
  const FewRowsPlan plan = screen.plan;
  const int64_t queries = screen.job.search.batch * screen.job.queries.count;
  const bool is_plain = IsPlain(screen.job);
  const Divider per_element(screen.job.queries.count);
  if (plan.k == 1 || screen.job.fixed_slots()) {
    Launch(gpu, {CeilDiv(queries, 128), 128}, is_plain ? NearestKernel<true> : NearestKernel<false>,
           screen, per_element);
  }
  if (plan.k == 1) return;
  Launch(gpu, WarpGrid(queries, RankingMemory::Bytes(screen.job.ranked_slots())),
         is_plain ? RankKernel<true> : RankKernel<false>, screen, per_element);
}

}  // namespace jaxops::knn
