// The last step of the filter and of the approximate search: order each query's candidates by their
// exact distances.
#pragma once

#include "common/atomics.h"
#include "common/device.h"
#include "ops/distances/stored_rows.h"
#include "ops/knn/plan.h"

namespace jaxops::knn {

// `Lists` has count() lists of at most capacity() rows. List i belongs to query(i), or to none if
// that is negative. It has size(i) rows, which row(i, slot) gives. A size above the capacity sends
// the query to the scan. is_active(i) is false for a query that must get no neighbours.
template <class T, class Lists>
struct Reranking {
  Lists lists;
  Search<T> search;
  FallbackQueries fallback;  // Null if no list is too long, and every answer is to be written.
  Condition condition;
  // If either has fewer than 32 bits, these are read instead of the search's Points.
  distances::StoredRows stored_queries = {}, stored_data = {};

  JAXOPS_HD bool reads_stored() const {
    return BytesOf(stored_queries.storage) < 4 || BytesOf(stored_data.storage) < 4;
  }

  // The rows to re-rank are the list, and then the query itself if it comes first.
  JAXOPS_HD int count(int64_t list, int size) const {
    return size + (search.self == Self::kFirst && lists.is_active(list));
  }

  JAXOPS_HD int32_t row(int64_t list, int size, int slot) const {
    return slot < size ? lists.row(list, slot) : lists.query(list);
  }

  // Dot products that overflow all tie, or are NaN, which the filter's bounds do not allow for.
  JAXOPS_HD bool breaks_bounds(T distance) const {
    return fallback.count && SumsProducts(search.metric) && !IsFinite(distance);
  }

  JAXOPS_HD bool comes_first(int32_t query, int32_t row) const {
    return search.self == Self::kFirst && row == query;
  }

  JAXOPS_HD void AppendToFallback(int32_t query) const {
    fallback.queries[AtomicAdd(*fallback.count, 1)] = query;
    search.candidates[search.first_output + query] = kScanned;
  }

  JAXOPS_HD void Record(int32_t query, int candidates) const {
    search.candidates[search.first_output + query] = Lists::Diagnostic(candidates);
  }
};

// Writes the answer of each query, or appends the query to `fallback`.
template <class T, class Lists>
void Rerank(const Cpu&, const Reranking<T, Lists>& reranking);
template <class T, class Lists>
void Rerank(const Gpu&, const Reranking<T, Lists>& reranking);

}  // namespace jaxops::knn
