// Lays out the scratch of the streaming screen, and runs its steps for each pass.
#include "ops/knn/screen/streaming.h"

#include "common/atomics.h"
#include "common/slicer.h"
#include "ops/knn/filter/filtered.h"
#include "ops/top_k/select.h"
#include "ops/top_k/select_plan.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

// The groups' lowest bounds, as an input to top_k::Select. The best k set the query's upper bound.
struct GroupRows {
  using Element = float;
  using Key = uint32_t;

  struct Row {
    const Streaming& pass;
    const float* elements;
    int64_t query;

    JAXOPS_HD static Key key(float low) {
      return StreamingBounds::IsBounded(low) ? top_k::RealKey(low) : kLargest<Key>;
    }

    JAXOPS_HD void emit(int64_t, Key key, int64_t group) const {
      const float high =
          key == kLargest<Key>
              ? kInfinity<float>
              : pass.bounds.High(elements[group],
                                 pass.norms[group * pass.plan.group_rows +
                                            StreamingBounds::Member(elements[group])],
                                 pass.query_terms[query]);
      AtomicMax(pass.high_keys[query], top_k::RealKey(high));
    }
  };

  Streaming pass;
  top_k::SelectShape shape{pass.job.queries.count, pass.plan.groups, pass.job.search.k};

  const float* elements() const { return pass.lowest; }
  bool mostly_idle() const { return false; }
  JAXOPS_HD int64_t live() const { return shape.rows; }
  JAXOPS_HD Row row(int64_t query) const {
    return {pass, pass.lowest + query * shape.length, query};
  }
};

Streaming Take(Arena& scratch, const SearchShape& shape, const ScreenedSearch& job) {
  constexpr bool kIsGpu = kPlatform == Platform::kGpu;
  constexpr int64_t kWarpsWanted = 12288, kMinSpan = 128;
  const StreamingPlan plan = StreamingPlan::Of(shape);
  const int64_t queries = plan.queries, padded = RoundUp(queries, StreamingPlan::kMaxWidth);
  const int64_t most_spans = Max<int64_t>(plan.groups / Max(kMinSpan, shape.k), 1);
  const int spans = kIsGpu ? Clamp<int64_t>(kWarpsWanted / queries, 1, most_spans) : 0;
  return {job,
          plan,
          {shape.metric, shape.dims},
          scratch.take<char>(padded * plan.depth * (kIsGpu ? 2 : 4)),
          scratch.take<StreamingBounds::QueryTerms>(padded),
          scratch.take<double>(queries),
          scratch.take<float>(queries * plan.groups),
          scratch.take<float>(queries * plan.groups),
          scratch.take<float>(plan.groups * plan.group_rows),
          scratch.take<uint32_t>(queries),
          spans,
          scratch.take<int32_t>(queries),
          scratch.take<uint64_t>(queries * spans * shape.k)};
}

// Products of rows that are not centred cannot resolve distances that are small beside the norms.
// With a few queries, ranking all rows is no slower than the alternative.
bool MayNeedDifferences(const SearchShape& shape) {
  return TraitsOf(shape.metric).prefilter && shape.queries >= 16;
}

SearchShape ShapeOfPass(SearchShape shape, int64_t queries) {
  shape.batch = 1, shape.queries = queries;
  return shape;
}

// Hands the pass to the filter of differences, if so many rows pass that ranking them takes longer.
void TryDifferences(const Device& device, const SearchShape& shape, const Streaming pass,
                    Arena scratch) {
  constexpr int kSamples = 64;
  constexpr double kRelativeTime = 1 / 12.;  // Of a pair, compared with ranking it.
  const int64_t queries = pass.job.queries.count;
  int32_t* const state = scratch.take<int32_t>(2);
  int32_t *const passing = state, *const wanted = state + 1;
  Clear(device, passing, sizeof *passing);
  ForEach(device, queries * kSamples, [=] JAXOPS_HD(int64_t i) {
    const int64_t query = i / kSamples, group = Scramble(i) % pass.plan.groups;
    const auto [begin, end] = pass.Passing(
        query, group, pass.lowest[query * pass.plan.groups + group], pass.Threshold(query));
    // A zero query ties with all rows, but is not compared with them.
    if (end > begin && pass.query_squares[query] > 0) AtomicAdd(*passing, end - begin);
  });
  const double limit = kRelativeTime * RoundUp(queries, 128) * kSamples * pass.plan.group_rows;
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { *wanted = *passing > limit; });
  FilterByDifferences(device, shape, pass.job.search, pass.job.queries, pass.job.data, wanted,
                      scratch);
  ForEach(device, queries, [=] JAXOPS_HD(int64_t query) {
    int32_t& candidates = pass.job.search.candidates[pass.job.search.first_output + query];
    if (*wanted)
      candidates == kScanned ? candidates = 0 : pass.counts[query] = Streaming::kAnswered;
  });
}

}  // namespace

int64_t StreamingBytes(const Device& device, const SearchShape& shape) {
  Arena counter;
  const StreamingPlan plan = Take(counter, shape, ScreenedSearch::ForCounting()).plan;
  const int64_t selecting =
      top_k::SelectScratchBytes(kPlatform, {plan.queries, plan.groups, shape.k}, sizeof(float));
  if (!MayNeedDifferences(shape)) return counter.used() + selecting;
  return counter.used() +
         Max(selecting,
             Arena::kAlignment + DifferencesBytes(device, ShapeOfPass(shape, plan.queries)));
}

void SearchStreaming(const Device& device, const SearchShape& shape, ScreenedSearch job,
                     Arena scratch) {
  Streaming pass = Take(scratch, shape, job);
  for (int64_t first = 0; first < shape.queries; first += pass.plan.queries) {
    if (first > 0) Checkpoint(device, static_cast<double>(first) / shape.queries);
    const int64_t count = Min(pass.plan.queries, shape.queries - first);
    pass.job.queries.bytes = job.queries[first].bytes, pass.job.queries.count = count;
    pass.job.search.first_output = job.search.first_output + first;
    BoundGroups(device, pass);
    top_k::Select(device, GroupRows{pass}, scratch);
    if (MayNeedDifferences(shape))
      TryDifferences(device, ShapeOfPass(shape, pass.plan.queries), pass, scratch);
    RankGroups(device, pass);
  }
}

}  // namespace jaxops::knn
