#include "ops/knn/filter/passes.h"

#include "common/slicer.h"
#include "ops/knn/filter/groups.h"
#include "ops/knn/filter/lists.h"
#include "ops/knn/rerank.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

// A pass for some of the queries, which has idle tiles from the start.
template <class T>
void RunLaterPass(const Device& device, FilteredSearch<T> job, const Filter<kPlatform>& filter,
                  const std::function<void()>& before_far_rounds) {
  if (filter.pruning.groups > 0) UpdateQueryBounds(device, filter);
  RunRounds(device, filter, filter.capacity, before_far_rounds);
  job.pruned = nullptr;
  Finish(device, job, filter);
}

}  // namespace

void RunRounds(const Device& device, const Filter<kPlatform>& filter, int first_rows,
               const std::function<void()>& before_far_rounds) {
  const Schedule& schedule = filter.schedule;
  // Tensor cores do some twenty operations in the time of an ordinary one.
  constexpr double kTileOperations =
      kTileRows * kTileRows / (kPlatform == Platform::kGpu ? 20. : 1.);
  constexpr int kMinOffsets = 8;  // With fewer, each query tile would be read too often.
  Slicer slicer(kTileOperations * schedule.query_tiles * filter.equivalent_depth(), kMinOffsets);
  const double offsets = schedule.near + schedule.offsets();
  for (Round round = schedule.first(first_rows); round.begin < schedule.offsets();
       round = schedule.after(round)) {
    if (round.far) UpdateQueryBounds(device, filter);
    if (round.far && round.begin == 0 && before_far_rounds) before_far_rounds();
    const int before = round.far ? schedule.near : 0;
    const Device part =
        PartOf(device, (before + round.begin) / offsets, (before + round.end) / offsets);
    slicer.Run(part, round.end - round.begin, [&](int first, int count) {
      FilterRound(device, filter, {round.begin + first, round.begin + first + count, round.far});
    });
    Tighten(device, filter);
  }
}

template <class T>
void Finish(const Device& device, const FilteredSearch<T>& job, const Filter<kPlatform>& filter) {
  const Pruning pruning = filter.pruning;
  int32_t* const fallback_count = job.fallback.count;
  float* const pruned = job.pruned;
  const bool is_first_part = filter.begin() == 0;
  ForEachIf(device, filter.condition, 1, [=] JAXOPS_HD(int64_t) {
    if (is_first_part) *fallback_count = 0;
    if (pruned && pruning.grouping) *pruned = pruning.PrunedFraction();
  });
  Reranking<T, FilteredLists<kPlatform>> reranking{
      {filter}, job.search, job.fallback, filter.condition};
  if constexpr (sizeof(T) == sizeof(float)) {
    reranking.stored_queries = job.queries, reranking.stored_data = job.data;
  }
  Rerank(device, reranking);
}

void MarkTiedForScan(const Device& device, const Filter<kPlatform> filter) {
  ForEach(device, filter.queries.positions, [=] JAXOPS_HD(int64_t query) {
    if (filter.IsTied(query)) filter.MarkForScan(query);
  });
}

template <class T>
void RetryTiedQueries(const Device& device, const FilteredSearch<T>& job, SecondPass* state,
                      Filter<kPlatform>& filter) {
  const Filter<kPlatform> first = filter;
  bool* const runs = &state->runs;
  const int32_t* const failed = job.fallback.count;
  const int32_t* const candidates = job.search.candidates + job.search.first_output;
  const double min_failed = job.shape.queries / (kPlatform == Platform::kGpu ? 32. : 5.);
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { *runs = *failed > min_failed; });
  ForEachIf(device, {runs}, first.queries.positions, [=] JAXOPS_HD(int64_t query) {
    if (first.IsTied(query)) return first.Update(query, 0, first.tied_thresholds[query]);
    // Re-ranking too can send a query to the scan.
    const int32_t row = first.queries.row_indices[query];
    if (row >= 0 && candidates[row] == kScanned) return first.MarkForScan(query);
    first.Update(query, first.kAnswered, -kInfinity<float>);
  });
  filter.tied_thresholds = nullptr, filter.condition = {runs};
  RunLaterPass(device, job, filter, {});
}

void RunSecondPass(const Device& device, const FilteredSearch<float>& job,
                   const DifferencesJob& differences, SecondPass* state,
                   Filter<kPlatform>& filter) {
  const double with_fast_scan = kPlatform == Platform::kGpu ? 1.4 : 0.8;
  const SecondPassPolicy policy{state, job.fallback.count,
                                job.shape.considers_scan ? with_fast_scan : 1 / 16.,
                                job.shape.queries, job.shape.rows};
  BeginSecondPass(device, differences, policy, filter);
  RunLaterPass(device, job, filter, [&] { ReviewSecondPass(device, policy, filter); });
}

template void Finish(const Device&, const FilteredSearch<float>&, const DeviceFilter&);
template void RetryTiedQueries(const Device&, const FilteredSearch<float>&, SecondPass*,
                               DeviceFilter&);
template void Finish(const Device&, const FilteredSearch<double>&, const DeviceFilter&);
template void RetryTiedQueries(const Device&, const FilteredSearch<double>&, SecondPass*,
                               DeviceFilter&);

}  // namespace jaxops::knn
