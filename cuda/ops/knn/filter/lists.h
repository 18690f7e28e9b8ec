// The filter's final candidates, as rerank.h reads them.
#pragma once

#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

template <Platform kPlatform>
struct FilteredLists {
  Filter<kPlatform> filter;

  JAXOPS_HD int64_t count() const { return filter.end() - filter.begin(); }
  JAXOPS_HD int capacity() const { return filter.capacity; }
  JAXOPS_HD int32_t query(int64_t list) const {
    return size(list) == filter.kAnswered ? -1 : filter.queries.row_indices[filter.begin() + list];
  }
  JAXOPS_HD int size(int64_t list) const { return filter.counts[filter.begin() + list]; }
  JAXOPS_HD static int32_t Diagnostic(int candidates) { return candidates; }

  JAXOPS_HD bool is_active(int64_t list) const {
    return filter.queries.states[filter.begin() + list].threshold > -kInfinity<float>;
  }

  JAXOPS_HD int32_t row(int64_t list, int slot) const {
    return filter.data.row_indices[filter.list(filter.begin() + list)[slot].position];
  }
};

}  // namespace jaxops::knn
