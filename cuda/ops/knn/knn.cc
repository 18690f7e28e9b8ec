#include "ops/knn/knn.h"

#include "common/driver.h"
#include "ops/knn/frame.h"
#include "ops/knn/rerank.h"
#include "ops/knn/scan.h"

namespace jaxops {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

struct Sizes {
  int64_t batch, queries, rows, dims, k;
};

Sizes SizesOf(const Knn& op) {
  const int64_t batch = op.distances.batch, queries = op.distances.dim(0), k = op.distances.dim(1);
  if (op.metric == Metric::kPrecomputed) return {batch, queries, op.data.dim(1), 0, k};
  // Batches of queries for the same rows are just more queries.
  const bool folds = op.queries.present && op.data.batch == 1 && op.where.batch == 1;
  return {folds ? 1 : batch, folds ? batch * queries : queries, op.data.dim(0), op.data.dim(1), k};
}

// What outlives the filter. The scan reuses all the scratch after it.
struct Lasting {
  double *data_scales, *query_scales;
  int32_t *given_up, *given_up_count;

  Lasting(Arena& scratch, const Knn& op, Sizes sizes) {
    const bool cosine = op.metric == Metric::kCosine, dot = op.metric == Metric::kDot;
    data_scales = TakeScales(scratch, op.data, cosine || (dot && !op.queries.present));
    query_scales = TakeScales(scratch, op.queries, cosine || dot);
    given_up = scratch.take<int32_t>(sizes.queries);
    given_up_count = scratch.take<int32_t>(1);
  }
};

struct FilterScratch {
  FrameScratch frame;
  Filter<kPlatform> filter;

  FilterScratch(Arena& scratch, const Knn& op, Sizes sizes, const Lasting& lasting) {
    using Rows = RoundedRows<kPlatform>;
    const bool symmetric = !op.queries.present && op.metric != Metric::kDot;
    frame = FrameScratch::Take(scratch, sizes.dims);
    filter.data = Rows::Take(scratch, sizes.rows, sizes.dims);
    filter.queries = symmetric ? filter.data : Rows::Take(scratch, sizes.queries, sizes.dims);
    filter.schedule = {static_cast<int>(filter.queries.positions / kTileRows),
                       static_cast<int>(filter.data.positions / kTileRows), symmetric};
    filter.k = Max<int64_t>(sizes.k - (op.self == Self::kFirst), 1);
    filter.capacity = FilterPolicy::Capacity(sizes.k);
    filter.skips_own_position = op.self != Self::kCompetes;
    filter.margins = scratch.take<float>(filter.queries.positions);
    filter.counts = scratch.take<int32_t>(filter.queries.positions);
    filter.lists = scratch.take<Candidate>(filter.queries.positions * filter.capacity);
    filter.given_up = lasting.given_up;
    filter.given_up_count = lasting.given_up_count;
  }
};

int64_t Allowance(const Knn& op, Sizes sizes) {
  const int64_t rows = sizes.rows + (op.queries.present ? sizes.queries : 0);
  const int64_t input_bytes = rows * sizes.dims * op.data.dtype.bytes;
  return ScratchAllowance(input_bytes, sizes.queries, sizes.k);
}

// The scratch up to the end of the filter's, or 0 if this search is better scanned.
int64_t FilterBytes(const Knn& op, Sizes sizes) {
  if (op.metric == Metric::kManhattan || sizes.dims == 0) return 0;
  if (!FilterPolicy::Pays(sizes.queries, sizes.rows, sizes.k)) return 0;
  // Padded to whole steps, the copy can outgrow rows of few dimensions.
  constexpr int64_t kAlwaysAllowed = 8 << 20;
  Arena counter;
  const Lasting lasting(counter, op, sizes);
  const int64_t start = counter.used();
  FilterScratch(counter, op, sizes, lasting);
  sizes.queries = RoundUp(sizes.queries, kTileRows);
  return counter.used() - start <= Max(Allowance(op, sizes), kAlwaysAllowed) ? counter.used() : 0;
}

// `unit_queries` are the queries with their inverse norms, which the filter needs under dot.
template <class T>
void FilterAndRerank(const Device& device, const Search<T>& search, Points<T> unit_queries,
                     FilterScratch scratch) {
  Filter<kPlatform>& filter = scratch.filter;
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
  if (!schedule.symmetric) round_rows(filter.queries, unit_queries, search.searching, kQueries);
  for (Round round = schedule.first(filter.capacity); round.begin < schedule.offsets();
       round = schedule.after(round)) {
    FilterRound(device, filter, round);
    Tighten(device, filter);
  }
  int32_t* const given_up_count = filter.given_up_count;
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { *given_up_count = 0; });
  Rerank(device, Reranking<T, kPlatform>{filter, search});
}

template <class T>
void RunSearch(const Device& device, const Knn& op, Arena scratch) {
  const Sizes sizes = SizesOf(op);
  const Mask where{op.where.batched<const uint8_t>()};
  const bool rows_search = !op.queries.present && sizes.queries == sizes.rows;
  Search<T> search{op.metric,
                   op.self,
                   sizes.batch,
                   sizes.k,
                   {nullptr, sizes.queries, 0, 0},
                   {nullptr, sizes.rows, 0, 0},
                   rows_search ? where : Mask{},
                   where,
                   0,
                   op.distances.as<T>(),
                   Indices(op.indices),
                   op.candidates.as<int32_t>()};
  const QueryRange all{0, sizes.queries};
  BeginScan(device, search);
  if (op.metric == Metric::kPrecomputed) {
    return Select(device, DistanceRows<T>{search, all, op.data.batched<const T>()}, scratch);
  }

  const int64_t filter_bytes = FilterBytes(op, sizes);
  const bool filters = filter_bytes > 0 && filter_bytes <= scratch.left();
  const Lasting lasting(scratch, op, sizes);
  search.data = ScaledPoints<T>(device, op.data, lasting.data_scales);
  search.queries =
      op.queries.present ? ScaledPoints<T>(device, op.queries, lasting.query_scales) : search.data;
  search.queries.count = sizes.queries;
  const Points<T> unit_queries = search.queries;
  if (op.metric == Metric::kDot) search.data.scales = search.queries.scales = nullptr;
  if (!filters) return Scan(device, search, all, scratch);

  Arena rest = scratch;
  const FilterScratch filter_scratch(rest, op, sizes, lasting);
  for (int64_t element = 0; element < sizes.batch; ++element) {
    const Search<T> one = search.slice(element, 1);
    FilterAndRerank(device, one, unit_queries.from(element), filter_scratch);
    Scan(device, one, {0, sizes.queries, lasting.given_up, lasting.given_up_count}, scratch);
  }
}

}  // namespace

int64_t Knn::ScratchBytes(const Device&) const {
  const Sizes sizes = SizesOf(*this);
  const int64_t queries = sizes.batch * sizes.queries, k = Min(sizes.k, sizes.rows);
  if (metric == Metric::kPrecomputed) {
    return SelectScratchBytes(kPlatform, {queries, sizes.rows, k}, data.dtype.bytes);
  }
  Arena counter;
  Lasting(counter, *this, sizes);
  const ScanPlan scan{kPlatform, sizes.rows, k, data.dtype.bytes};
  const int64_t filter_bytes = FilterBytes(*this, sizes);
  if (filter_bytes > 0) return Max(filter_bytes, counter.used() + scan.Bytes(1));
  const int64_t room = Min(sizes.batch * Allowance(*this, sizes), ScanPlan::kAmpleBytes);
  return counter.used() + scan.Bytes(scan.QueriesWithin(room - counter.used(), queries));
}

void Knn::Run(const Device& device, Arena scratch) const {
  WithReal(data.dtype, [&]<class T>(T) { RunSearch<T>(device, *this, scratch); });
}

}  // namespace jaxops
