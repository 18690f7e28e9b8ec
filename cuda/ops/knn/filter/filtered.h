// The search by filter and re-ranking.
#pragma once

#include "ops/knn/plan.h"

namespace jaxops::knn {

// The scratch of the search, or 0 if the scan is better or it does not fit in `free_bytes`.
int64_t FilteredBytes(const Cpu&, const SearchShape& shape, int64_t free_bytes);
int64_t FilteredBytes(const Gpu&, const SearchShape& shape, int64_t free_bytes);

// The scratch of a search with a condition.
int64_t ConditionalFilterBytes(const Cpu&, const SearchShape& shape);
int64_t ConditionalFilterBytes(const Gpu&, const SearchShape& shape);

template <class T>
struct FilteredSearch {
  SearchShape shape;
  Search<T> search;        // Of one element of the batch.
  Points<T> unit_queries;  // With their inverse norms, which the filter needs under dot.
  FallbackQueries fallback;
  float* pruned;  // Receives the fraction of the tile pairs pruned, if pruning was tried.
  // A search that may be idle has short lists and no groups, so that it reserves little scratch.
  Condition condition = {};
};

template <class T>
void FilterAndRerank(const Cpu&, const FilteredSearch<T>& job, Arena scratch);
template <class T>
void FilterAndRerank(const Gpu&, const FilteredSearch<T>& job, Arena scratch);

}  // namespace jaxops::knn
