#include "ops/knn/filtered.h"

#include "common/driver.h"
#include "ops/knn/frame.h"
#include "ops/knn/rerank.h"

namespace jaxops {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

bool Pays(const SearchShape& shape) {
  constexpr int64_t kMostNeighbors = 1024;  // A list must fit shared memory.
  constexpr int64_t kFewestQueries = 5;     // Fewer are scanned before the copy is made.
  return shape.metric != Metric::kManhattan && shape.dims > 0 && shape.k <= kMostNeighbors &&
         shape.queries >= kFewestQueries && shape.rows >= 4 * ListCapacity(shape.k) &&
         Max(shape.queries, shape.rows) <= 1 << 30;
}

struct FilterScratch {
  FrameScratch frame;
  Filter<kPlatform> filter;

  FilterScratch(Arena& scratch, const SearchShape& shape) {
    using Rows = RoundedRows<kPlatform>;
    const bool symmetric = shape.rows_search && shape.metric != Metric::kDot;
    frame = FrameScratch::Take(scratch, shape.dims);
    filter.data = Rows::Take(scratch, shape.rows, shape.dims);
    filter.queries = symmetric ? filter.data : Rows::Take(scratch, shape.queries, shape.dims);
    filter.schedule = {static_cast<int>(filter.queries.positions / kTileRows),
                       static_cast<int>(filter.data.positions / kTileRows), symmetric};
    filter.k = Max<int64_t>(shape.k - (shape.self == Self::kFirst), 1);
    filter.capacity = ListCapacity(shape.k);
    filter.skips_own_position = shape.self != Self::kCompetes;
    filter.margins = scratch.take<float>(filter.queries.positions);
    filter.counts = scratch.take<int32_t>(filter.queries.positions);
    filter.lists = scratch.take<Candidate>(filter.queries.positions * filter.capacity);
  }
};

}  // namespace

int64_t FilteredBytes(const Device&, const SearchShape& shape) {
  if (!Pays(shape)) return 0;
  // Padded to whole steps, the copy can outgrow rows of few dimensions.
  constexpr int64_t kAlwaysAllowed = 8 << 20;
  Arena counter;
  FilterScratch(counter, shape);
  SearchShape padded = shape;
  padded.queries = RoundUp(shape.queries, kTileRows);
  return counter.used() <= Max(padded.Allowance(), kAlwaysAllowed) ? counter.used() : 0;
}

template <class T>
void FilterAndRerank(const Device& device, const FilteredSearch<T>& job, Arena arena) {
  const Search<T>& search = job.search;
  FilterScratch scratch(arena, job.shape);
  Filter<kPlatform>& filter = scratch.filter;
  filter.given_up = job.leftovers.queries;
  filter.given_up_count = job.leftovers.count;
  const auto model = ErrorModel::Of<T, kPlatform>(search.metric, search.data.dims);
  filter.stretch = model.stretch(search.metric);
  const Frame frame = ChooseFrame(device, search.data, search.searchable, scratch.frame);
  const auto round_rows = [&](RoundedRows<kPlatform> out, Points<T> points, Mask mask,
                              unsigned roles) {
    RoundRows(device, Rounding<T, kPlatform>{filter, out, points, mask, Shuffle(out.positions),
                                             frame, model, search.metric, roles});
  };
  const Schedule schedule = filter.schedule;
  round_rows(filter.data, search.data, search.searchable,
             kData | (schedule.symmetric ? kQueries : 0u));
  if (!schedule.symmetric) round_rows(filter.queries, job.unit_queries, search.searching, kQueries);
  for (Round round = schedule.first(filter.capacity); round.begin < schedule.offsets();
       round = schedule.after(round)) {
    FilterRound(device, filter, round);
    Tighten(device, filter);
  }
  Clear(device, job.leftovers.count, sizeof(int32_t));
  Rerank(device, Reranking<T, kPlatform>{filter, search});
}

template void FilterAndRerank(const Device&, const FilteredSearch<float>&, Arena);
template void FilterAndRerank(const Device&, const FilteredSearch<double>&, Arena);

}  // namespace jaxops
