// Re-ranking on the GPU. A warp takes a query, and keeps its list in shared memory. If the queries
// are too few to fill the GPU, a whole block computes the distances of one query.
#include "common/gpu/launch.cuh"
#include "ops/distances/pair.cuh"
#include "ops/knn/approximate/lists.h"
#include "ops/knn/filter/lists.h"
#include "ops/knn/rerank.h"
#include "ops/knn/warp_top_k.cuh"

namespace jaxops::knn {
namespace {

constexpr int kWarpsPerQuery = 16;

template <class T>
struct alignas(2 * sizeof(T)) RankedRow {
  T distance;
  int32_t row;

  __device__ bool operator<(RankedRow other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

template <class T, class Lists, int kWarps>
__global__ void __launch_bounds__(kWarpsPerQuery* kWarp)
    RerankKernel(const __grid_constant__ Reranking<T, Lists> reranking) {
  if (!reranking.condition.holds()) return;
  const Lists& lists = reranking.lists;
  const Search<T>& search = reranking.search;
  constexpr int kQueryThreads = kWarps * kWarp;
  RankedRow<T>* ranked = WarpShared<RankedRow<T>>(kWarps == 1 ? lists.capacity() + 1 : 0);
  const int lanes = distances::LanesPerPair(search.data.dims), rank = threadIdx.x % kQueryThreads;
  const auto all_agree = [](bool vote) -> bool {
    return kWarps == 1 ? (__syncwarp(), __all_sync(kAllLanes, vote)) : __syncthreads_and(vote);
  };
  const auto sync = [] { kWarps == 1 ? __syncwarp() : __syncthreads(); };
  for (int64_t list = GlobalThread() / kQueryThreads; list < lists.count();
       list += GlobalThreads() / kQueryThreads) {
    const int32_t query = lists.query(list);
    if (query < 0) continue;
    const int size = lists.size(list);
    bool is_valid = size <= lists.capacity();
    const int count = is_valid ? reranking.count(list, size) : 0;
    sync();
    for (int i = rank; i < count; i += kQueryThreads) ranked[i].row = reranking.row(list, size, i);
    sync();
    for (int first = (rank - Lane()) / lanes; first < count; first += kQueryThreads / lanes) {
      const int i = first + Lane() / lanes;
      const Point<T> x = search.data[ranked[Min(i, count - 1)].row];
      const T distance =
          distances::PairDistance(search.metric, search.queries[query], x, search.data.dims, lanes);
      is_valid &= !reranking.breaks_bounds(distance);
      if (i < count && Lane() % lanes == 0) ranked[i].distance = distance;
    }
    if (!all_agree(is_valid)) {
      if (rank == 0) reranking.AppendToFallback(query);
      continue;
    }
    if (rank >= kWarp) continue;
    const bool self_first = count > 0 && reranking.comes_first(query, ranked[count - 1].row);
    const int others = count - self_first;
    // For a short list, ranking by counting costs less than a sort.
    const bool sorts = others > 2 * kWarp;
    if (sorts) WarpSort(ranked, others);
    for (int i = Lane(); i < count; i += kWarp) {
      const RankedRow<T> entry = ranked[i];
      int slot = i < others ? self_first + (sorts ? i : 0) : 0;
      for (int j = 0; !sorts && i < others && j < others; ++j) slot += ranked[j] < entry;
      if (slot < search.k) search.write(query, slot, entry.distance, entry.row);
    }
    for (int slot = count + Lane(); slot < search.k; slot += kWarp) search.write_empty(query, slot);
    if (Lane() == 0) reranking.Record(query, count);
  }
}

}  // namespace

template <class T, class Lists>
void Rerank(const Gpu& gpu, const Reranking<T, Lists>& reranking) {
  constexpr int kFewQueries = 1024;
  const int64_t queries = reranking.lists.count();
  const int64_t bytes = (reranking.lists.capacity() + 1) * sizeof(RankedRow<T>);
  if (queries > kFewQueries) {
    return Launch(gpu, GridIf(reranking.condition, WarpGrid(queries, bytes)),
                  RerankKernel<T, Lists, 1>, reranking);
  }
  Launch(gpu, {queries, kWarpsPerQuery * kWarp, bytes}, RerankKernel<T, Lists, kWarpsPerQuery>,
         reranking);
}

template void Rerank(const Gpu&, const Reranking<float, FilteredLists<Platform::kGpu>>&);
template void Rerank(const Gpu&, const Reranking<double, FilteredLists<Platform::kGpu>>&);
template void Rerank(const Gpu&, const Reranking<float, approximate::ChosenLists>&);
template void Rerank(const Gpu&, const Reranking<double, approximate::ChosenLists>&);

}  // namespace jaxops::knn
