// Brute force: fill scratch with the distances of as many queries as fit, select, and repeat.
#pragma once

#include "common/driver.h"
#include "ops/knn/scan_plan.h"
#include "ops/knn/search.h"
#include "ops/top_k/order.h"
#include "ops/top_k/select.h"

namespace jaxops {

// Rows of a distance matrix, as Select sees them.
template <class T>
struct DistanceRows {
  using Key = KeyFor<T>;

  struct Row {
    Search<T> search;
    const T* distances;
    int64_t query, self;
    bool searching;

    JAXOPS_HD Key key(int64_t column) const {
      const T distance = distances[column];
      const bool found = searching & search.searchable[column] & (distance < kInfinity<T>);
      const Key own = search.self == Self::kFirst ? 0 : kLargest<Key>;
      return !found ? kLargest<Key> : column == self ? own : RealKey(distance);
    }

    JAXOPS_HD void emit(int64_t place, int64_t column) const {
      search.write(query, place, key(column) == kLargest<Key> ? kNaN<T> : distances[column],
                   column);
    }
  };

  Search<T> search;
  QueryRange range;
  Batched<const T> matrix;
  SelectShape shape{search.batch * range.count, search.data.count,
                    Min(search.k, search.data.count)};

  // A list comes with a batch of one, so the live rows are the first ones.
  JAXOPS_HD int64_t live() const { return search.batch * range.live(); }

  JAXOPS_HD Row row(int64_t r) const {
    const int64_t element = r / range.count, i = r % range.count, query = range[i];
    const Search<T> one = search.slice(element, 1);
    return {one, matrix[element] + i * shape.length, query,
            search.self == Self::kCompetes ? -1 : query, one.searching[query]};
  }
};

// Marks every query as scanned, and empties the places that the data has too few rows to fill.
template <class T>
void BeginScan(const Device& device, const Search<T>& search) {
  ForEach(device, search.batch * search.queries.count, [=] JAXOPS_HD(int64_t query) {
    search.candidates[query] = kScanned;
    for (int64_t place = search.data.count; place < search.k; ++place) {
      search.write_empty(query, place);
    }
  });
}

// Answers the queries of `all`, in each element of the batch.
template <class T>
void Scan(const Device& device, const Search<T>& search, QueryRange all, Arena scratch) {
  const int64_t rows = search.data.count;
  if (rows == 0) return;
  const ScanPlan plan{Device::kPlatform, rows, Min(search.k, rows), sizeof(T)};
  const int64_t fitting = plan.QueriesWithin(scratch.left(), search.batch * all.count);
  const int64_t queries = Min(fitting, all.count), elements = fitting / queries;
  T* matrix = scratch.take<T>(elements * queries * rows);
  for (int64_t element = 0; element < search.batch; element += elements) {
    const Search<T> part = search.slice(element, Min(elements, search.batch - element));
    for (QueryRange range = all; range.first < all.count; range.first += queries) {
      range.count = Min(queries, all.count - range.first);
      ComputeDistances(device, DistanceBlock<T>{part.metric, part.queries, part.data, part.batch,
                                                range, matrix});
      Select(device, DistanceRows<T>{part, range, {matrix, range.count * rows}}, scratch);
    }
  }
}

}  // namespace jaxops
