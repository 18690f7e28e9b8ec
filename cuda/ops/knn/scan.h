// Brute force: fill scratch with the distances of as many queries as fit, select, and repeat.
#pragma once

#include "common/driver.h"
#include "ops/knn/distance_rows.h"
#include "ops/knn/scan_plan.h"
#include "ops/knn/search.h"
#include "ops/top_k/select.h"

namespace jaxops {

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
