// The search by filter and re-ranking.
#pragma once

#include "common/condition.h"
#include "ops/distances/stored_rows.h"
#include "ops/knn/plan.h"

namespace jaxops::knn {

// The scratch of the search, or 0 if the scan is better or it does not fit in `free_bytes`.
int64_t FilteredBytes(const Cpu&, const SearchShape& shape, int64_t free_bytes);
int64_t FilteredBytes(const Gpu&, const SearchShape& shape, int64_t free_bytes);

template <class T>
struct FilteredSearch {
  SearchShape shape;
  Search<T> search;        // Of one element of the batch.
  Points<T> unit_queries;  // With their inverse norms, which the filter needs under dot.
  // What the exact search reads instead of those Points. The queries are the unit ones.
  distances::RowsFor<T> queries, data;
  FallbackQueries fallback;
  float* pruned;  // Receives the fraction of the tile pairs pruned, if pruning was tried.
};

template <class T>
void FilterAndRerank(const Cpu&, const FilteredSearch<T>& job, Arena scratch);
template <class T>
void FilterAndRerank(const Gpu&, const FilteredSearch<T>& job, Arena scratch);

// The filter of differences alone, which makes no copy of the rows, for up to shape.queries
// separate queries. It runs unless `*wanted` is 0. The queries that it leaves get kScanned as their
// candidates.
int64_t DifferencesBytes(const Cpu&, const SearchShape& shape);
int64_t DifferencesBytes(const Gpu&, const SearchShape& shape);
void FilterByDifferences(const Cpu&, const SearchShape& shape, Search<float> search,
                         distances::StoredRows queries, distances::StoredRows data,
                         const int32_t* wanted, Arena scratch);
void FilterByDifferences(const Gpu&, const SearchShape& shape, Search<float> search,
                         distances::StoredRows queries, distances::StoredRows data,
                         const int32_t* wanted, Arena scratch);

// The lean filter reserves little scratch, and runs only if a flag on the device says so. It has
// two forms. One has short lists. The other is for data with many near ties: it has lists of the
// usual length for a part of the queries at a time, and so cannot use a product for both of its
// rows.
struct LeanConditions {
  Condition either, short_lists, in_parts;
};

struct LeanSizes {
  int groups, capacity;  // With short lists.
  int64_t bytes;
};

LeanSizes LeanFilterSizes(const Cpu&, const SearchShape& shape);
LeanSizes LeanFilterSizes(const Gpu&, const SearchShape& shape);

template <class T>
void RunLeanFilter(const Cpu&, const FilteredSearch<T>& job, LeanConditions, Arena scratch);
template <class T>
void RunLeanFilter(const Gpu&, const FilteredSearch<T>& job, LeanConditions, Arena scratch);

}  // namespace jaxops::knn
