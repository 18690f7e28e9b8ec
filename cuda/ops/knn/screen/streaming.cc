// Lays out the scratch of the streaming screen, and runs its steps for each pass.
#include "ops/knn/screen/streaming.h"

#include "common/atomics.h"
#include "common/slicer.h"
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
      const float high = key == kLargest<Key> ? kInfinity<float>
                                              : pass.bounds.High(elements[group], pass.norms[group],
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
  constexpr int64_t kWarpsWanted = 8192, kMinSpan = 128;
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
          scratch.take<float>(plan.groups),
          scratch.take<uint32_t>(queries),
          spans,
          scratch.take<int32_t>(queries),
          scratch.take<uint64_t>(queries * spans * shape.k)};
}

}  // namespace

int64_t StreamingBytes(const Device&, const SearchShape& shape) {
  Arena counter;
  const StreamingPlan plan = Take(counter, shape, ScreenedSearch::ForCounting()).plan;
  return counter.used() +
         top_k::SelectScratchBytes(kPlatform, {plan.queries, plan.groups, shape.k}, sizeof(float));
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
    RankGroups(device, pass);
  }
}

}  // namespace jaxops::knn
