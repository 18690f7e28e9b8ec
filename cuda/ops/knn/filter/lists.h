// The filter's final candidates, as rerank.h reads them.
#pragma once

#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

template <Platform kPlatform>
struct FilteredLists {
  Filter<kPlatform> filter;

  JAXOPS_HD int64_t count() const { return filter.queries.positions; }
  JAXOPS_HD int capacity() const { return filter.capacity; }
  JAXOPS_HD int32_t query(int64_t list) const { return filter.queries.row_indices[list]; }
  JAXOPS_HD int size(int64_t list) const { return filter.counts[list]; }
  JAXOPS_HD static int32_t Diagnostic(int candidates) { return candidates; }

  JAXOPS_HD bool is_active(int64_t list) const {
    return filter.queries.states[list].threshold > -kInfinity<float>;
  }

  JAXOPS_HD int32_t row(int64_t list, int slot) const {
    return filter.data.row_indices[filter.list(list)[slot].position];
  }
};

}  // namespace jaxops::knn
