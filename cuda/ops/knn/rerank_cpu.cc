// Re-ranking on the CPU.
#include <algorithm>
#include <tuple>
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/distances/pair_cpu.h"
#include "ops/distances/stored_rows_cpu.h"
#include "ops/knn/approximate/lists.h"
#include "ops/knn/filter/lists.h"
#include "ops/knn/rerank.h"

namespace jaxops::knn {
namespace {

// A row of either side. One that is stored in fewer bits is widened into `buffer`.
template <class T>
Point<T> PointOf(const Points<T>& points, const distances::StoredRows* stored, int64_t row,
                 float* buffer) {
  if constexpr (sizeof(T) == sizeof(float)) {
    const double scale = points.scales ? points.scales[row] : 1;
    if (stored) return {distances::AsFloats((*stored)[row], stored->dims, buffer), scale};
  }
  return points[row];
}

// The same bits as PairDistance, from a query whose elements have been scaled once for all rows.
template <class T>
T DistanceTo(const Search<T>& search, const double* query, double query_scale, Point<T> point,
             const T* next) {
  const auto sum_with = [&](auto elements) {
    return distances::WithTerm(search.metric, [&](auto term) {
      return distances::SumTerms(query, elements, search.data.dims, term, next);
    });
  };
  const double sum = point.scale == 1 ? sum_with(point.values) : sum_with(point);
  return distances::Finish(search.metric, sum, query_scale, point.scale);
}

}  // namespace

template <class T, class Lists>
void Rerank(const Cpu& cpu, const Reranking<T, Lists>& reranking) {
  if (!reranking.condition.holds()) return;
  const Lists& lists = reranking.lists;
  const Search<T>& search = reranking.search;
  const bool reads_stored = reranking.reads_stored();
  const distances::StoredRows* queries = reads_stored ? &reranking.stored_queries : nullptr;
  const distances::StoredRows* data = reads_stored ? &reranking.stored_data : nullptr;
  const auto start_of = [&](int32_t row) -> const void* {
    if (data) return (*data)[row].bytes;
    return search.data[row].values;
  };
  ParallelFor(cpu, lists.count(), 32, [&](int64_t begin, int64_t end) {
    std::vector<std::tuple<bool, T, int32_t>> ranked;
    LineVector<double> scaled(search.data.dims);
    LineVector<float> buffer(reads_stored ? search.data.dims : 0);
    for (int64_t list = begin; list < end; ++list) {
      const int32_t query = lists.query(list);
      if (query < 0) continue;
      const int size = lists.size(list);
      bool is_valid = size <= lists.capacity();
      const int count = is_valid ? reranking.count(list, size) : 0;
      ranked.resize(count);
      const auto row_at = [&](int i) { return reranking.row(list, size, Min(i, count - 1)); };
      for (int i = 0; i < count; ++i) __builtin_prefetch(start_of(row_at(i)));
      WithSimd([&](auto) {
        const Point<T> point = PointOf(search.queries, queries, query, buffer.data());
        for (int64_t j = 0; j < search.data.dims; ++j) scaled[j] = point[j];
        for (int i = 0; is_valid && i < count; ++i) {
          const int32_t row = row_at(i);
          const T distance = DistanceTo(search, scaled.data(), point.scale,
                                        PointOf(search.data, data, row, buffer.data()),
                                        data ? nullptr : search.data[row_at(i + 1)].values);
          is_valid = !reranking.breaks_bounds(distance);
          ranked[i] = {!reranking.comes_first(query, row), distance, row};
        }
      });
      if (!is_valid) {
        reranking.AppendToFallback(query);
        continue;
      }
      std::sort(ranked.begin(), ranked.end());
      ranked.resize(search.k, {true, kInfinity<T>, -1});
      for (int64_t slot = 0; slot < search.k; ++slot) {
        search.write(query, slot, std::get<T>(ranked[slot]), std::get<int32_t>(ranked[slot]));
      }
      reranking.Record(query, count);
    }
  });
}

template void Rerank(const Cpu&, const Reranking<float, FilteredLists<Platform::kCpu>>&);
template void Rerank(const Cpu&, const Reranking<double, FilteredLists<Platform::kCpu>>&);
template void Rerank(const Cpu&, const Reranking<float, approximate::ChosenLists>&);
template void Rerank(const Cpu&, const Reranking<double, approximate::ChosenLists>&);

}  // namespace jaxops::knn
