// The search by filter and re-ranking.
#pragma once

#include "ops/knn/plan.h"

namespace jaxops {

// The scratch of the search, or 0 if it is better scanned.
int64_t FilteredBytes(const Cpu&, const SearchShape& shape);
int64_t FilteredBytes(const Gpu&, const SearchShape& shape);

template <class T>
struct FilteredSearch {
  SearchShape shape;
  Search<T> search;        // Of one element of the batch.
  Points<T> unit_queries;  // With their inverse norms, which the filter needs under dot.
  Leftovers leftovers;
};

template <class T>
void FilterAndRerank(const Cpu&, const FilteredSearch<T>& job, Arena scratch);
template <class T>
void FilterAndRerank(const Gpu&, const FilteredSearch<T>& job, Arena scratch);

}  // namespace jaxops
