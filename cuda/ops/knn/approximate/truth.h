// The exact neighbours of a sample of the queries, against which the search measures its recall.
#pragma once

#include "common/driver.h"
#include "ops/knn/approximate/controller.h"
#include "ops/knn/approximate/lists.h"
#include "ops/knn/approximate/partition.h"
#include "ops/knn/filter/filtered.h"
#include "ops/knn/knn.h"
#include "ops/knn/rerank.h"

namespace jaxops::knn::approximate {

struct Truth {
  int samples;
  int32_t* queries;    // -1 in a slot that has no query, or whose query is not measured.
  int32_t* neighbors;  // (samples, others), with -1 for none.
  int32_t* counts;     // Of the true neighbours within the horizon, apart from the query itself.
  double* radii;       // The distance of the last.

  static Truth Take(Arena& scratch, int samples, int others) {
    return {samples, scratch.take<int32_t>(samples), scratch.take<int32_t>(samples * others),
            scratch.take<int32_t>(samples), scratch.take<double>(samples)};
  }
};

// The exact search of the sampled queries, with its other arrays in `scratch`.
inline Knn SampleSearch(Arena& scratch, const SearchShape& shape, const Plan& plan,
                        const void* data, const void* mask) {
  const DType real{Kind::kFloat, shape.real_bytes}, integer{Kind::kSigned, 4};
  const int64_t k = plan.others + (shape.self != Self::kCompetes);
  const auto take = [&](DType dtype, std::vector<int64_t> sizes) {
    Array array{nullptr, dtype, 1, sizes, true};
    array.data = scratch.take<char>(array.bytes());
    return array;
  };
  return {.data = {const_cast<void*>(data), real, 1, {shape.rows, shape.dims}, true},
          .queries = take(real, {plan.samples, shape.dims}),
          .where = {const_cast<void*>(mask), {}, 1, {shape.rows}, mask != nullptr},
          .horizons = {},
          .metric = shape.metric,
          .self = Self::kCompetes,
          .prefers_filter = true,
          .request = {},
          .resolves_ties = false,  // It predicts the work of the lean filter, which does not.
          .distances = take(real, {plan.samples, k}),
          .indices = take(integer, {plan.samples, k}),
          .candidates = take(integer, {plan.samples}),
          .pruned = take({Kind::kFloat, 4}, {})};
}

inline int64_t TruthBytes(const Device& device, const SearchShape& shape, const Plan& plan) {
  Arena counter;
  const Knn exact = SampleSearch(counter, shape, plan, nullptr, nullptr);
  return counter.used() + exact.ScratchBytes(device);
}

template <class T>
void FindTruth(const Device& device, Truth truth, const SearchShape& shape, const Plan& plan,
               const Search<T>& search, const T* horizons, SampleCounts* counts, Arena scratch) {
  const Knn exact =
      SampleSearch(scratch, shape, plan, search.data.values, search.data_mask.bytes.data);
  SampleRows(device, search.queries, search.query_mask, Purpose::kMeasuring, truth.samples,
             truth.queries);
  T* const gathered = exact.queries.as<T>();
  const Points<T> queries = search.queries;
  ForEach(device, truth.samples * queries.dims, [=] JAXOPS_HD(int64_t i) {
    const int32_t query = truth.queries[i / queries.dims];
    gathered[i] = query < 0 ? kNaN<T> : queries[query].values[i % queries.dims];
  });
  exact.Run(device, scratch);
  const T* distances = exact.distances.as<T>();
  const int32_t* indices = exact.indices.as<int32_t>();
  const int32_t* candidates = exact.candidates.as<int32_t>();
  SearchShape sampled = shape;
  sampled.batch = 1, sampled.queries = truth.samples,
  sampled.is_self_search = sampled.considers_scan = false;
  const bool filters = FilteredBytes(device, sampled, scratch.left()) > 0;
  const int roomy = LeanFilterSizes(device, shape).capacity * 3 / 5;
  const int k = exact.indices.dim(1), others = plan.others;
  ForEach(device, truth.samples, [=] JAXOPS_HD(int64_t sample) {
    const int32_t query = truth.queries[sample];
    int count = 0, wanted = 0;
    int32_t* neighbors = truth.neighbors + sample * others;
    truth.radii[sample] = 0;
    for (int64_t at = sample * k; at < (sample + 1) * k && count < others && indices[at] >= 0;
         ++at) {
      if (k > others && indices[at] == query) continue;
      ++count;
      if (horizons && distances[at] >= horizons[query]) continue;
      neighbors[wanted++] = indices[at];
      truth.radii[sample] = distances[at];
    }
    for (int i = wanted; i < others; ++i) neighbors[i] = -1;
    truth.counts[sample] = wanted;
    if (count == 0) {
      truth.queries[sample] = -1;
      return;
    }
    AtomicAdd(counts->all, 1);
    if (count < others) AtomicAdd(counts->too_few, 1);
    if (filters && candidates[sample] == kScanned) AtomicAdd(counts->scanned, 1);
    if (candidates[sample] > roomy) AtomicAdd(counts->tied, 1);
  });
}

// Writes the answers of the sampled queries, and adds up how many true neighbours they miss.
template <class T>
void Measure(const Device& device, Condition condition, Truth truth, Lists lists, int others,
             const Search<T>& search, Tally* tally) {
  Rerank(device, Reranking<T, ChosenLists>{
                     {lists, truth.samples, truth.queries, others, false}, search, {}, condition});
  ForEachIf(device, condition, truth.samples, [=] JAXOPS_HD(int64_t sample) {
    const int32_t query = truth.queries[sample];
    if (query < 0) return;
    // The two searches may sum a float64 distance in different orders.
    const double radius = truth.radii[sample] + std::abs(truth.radii[sample]) * 0x1p-44;
    const T* distances = search.distances + (search.first_output + query + 1) * search.k - others;
    int64_t misses = 0;
    for (int i = 0; i < truth.counts[sample]; ++i) misses += !(distances[i] <= radius);
    if (misses > 0)
      AtomicAdd(tally->misses, misses), AtomicAdd(tally->squared_misses, misses * misses);
    if (lists[query][others - 1].row < 0) AtomicAdd(tally->short_lists, 1);
  });
}

}  // namespace jaxops::knn::approximate
