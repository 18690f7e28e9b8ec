// Selection of the nearest rows from a matrix of distances.
#pragma once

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

}  // namespace jaxops
