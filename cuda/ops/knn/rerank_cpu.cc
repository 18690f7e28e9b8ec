// Re-ranking on the CPU.
#include <algorithm>
#include <tuple>
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/pair_cpu.h"
#include "ops/knn/approximate/lists.h"
#include "ops/knn/filter/lists.h"
#include "ops/knn/rerank.h"

namespace jaxops::knn {

template <class T, class Lists>
void Rerank(const Cpu& cpu, const Reranking<T, Lists>& reranking) {
  if (!reranking.condition.holds()) return;
  const Lists& lists = reranking.lists;
  const Search<T>& search = reranking.search;
  ParallelFor(cpu, lists.count(), 32, [&](int64_t begin, int64_t end) {
    std::vector<std::tuple<bool, T, int32_t>> ranked;
    for (int64_t list = begin; list < end; ++list) {
      const int32_t query = lists.query(list);
      if (query < 0) continue;
      const int size = lists.size(list);
      bool is_valid = size <= lists.capacity();
      const int count = is_valid ? reranking.count(list, size) : 0;
      ranked.resize(count);
      WithSimd([&](auto) {
        for (int i = 0; is_valid && i < count; ++i) {
          const int32_t row = reranking.row(list, size, i);
          const T distance = distances::PairDistance(search.metric, search.queries[query],
                                                     search.data[row], search.data.dims);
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
