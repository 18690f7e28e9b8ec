// Re-ranking on the GPU. A warp takes a query, and keeps its list in shared memory. If the queries
// are too few to fill the GPU, a whole block computes the distances of one query.
#include "common/gpu/launch.cuh"
#include "ops/distances/pair.cuh"
#include "ops/distances/stored_rows.cuh"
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

// The threads of a query compute the distances of its rows. Returns whether this one's are valid.
template <int kThreads, bool kStored, class T, class Lists>
__device__ bool ComputeDistances(const Reranking<T, Lists>& reranking, int32_t query,
                                 RankedRow<T>* ranked, int count) {
  using StoredLanes = distances::RowLanes<false>;
  constexpr int kRows = kStored ? 4 : 1;
  const Search<T>& search = reranking.search;
  const int lanes = kStored ? StoredLanes::kLanes : distances::LanesPerPair(search.data.dims);
  const int first_lane = threadIdx.x % kThreads - Lane(), rank = Lane() % lanes;
  bool is_valid = true;
  for (int first = first_lane / lanes * kRows; first < count; first += kThreads / lanes * kRows) {
    const int i = first + Lane() / lanes * kRows;
    int32_t rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = ranked[Min(i + r, count - 1)].row;
    T distance;
    if constexpr (kStored) {
      distance = StoredLanes::Distance(search.metric, reranking.stored_queries, query,
                                       reranking.stored_data, rows);
    } else {
      distance = distances::PairDistance(search.metric, search.queries[query], search.data[rows[0]],
                                         search.data.dims, lanes);
    }
    is_valid &= !reranking.breaks_bounds(distance);
    if (rank < kRows && i + rank < count) ranked[i + rank].distance = distance;
  }
  return is_valid;
}

template <class T, class Lists, int kWarps, bool kStored>
__global__ void __launch_bounds__(kWarpsPerQuery* kWarp)
    RerankKernel(const __grid_constant__ Reranking<T, Lists> reranking) {
  if (!reranking.condition.holds()) return;
  const Lists& lists = reranking.lists;
  const Search<T>& search = reranking.search;
  constexpr int kQueryThreads = kWarps * kWarp;
  RankedRow<T>* ranked = WarpShared<RankedRow<T>>(kWarps == 1 ? lists.capacity() + 1 : 0);
  const int rank = threadIdx.x % kQueryThreads;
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
    is_valid &= ComputeDistances<kQueryThreads, kStored>(reranking, query, ranked, count);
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

template <bool kStored, class T, class Lists>
void LaunchRerank(const Gpu& gpu, const Reranking<T, Lists>& reranking) {
  constexpr int kFewQueries = 1024;
  const int64_t queries = reranking.lists.count();
  const int64_t bytes = (reranking.lists.capacity() + 1) * sizeof(RankedRow<T>);
  if (queries > kFewQueries) {
    return Launch(gpu, GridIf(reranking.condition, WarpGrid(queries, bytes)),
                  RerankKernel<T, Lists, 1, kStored>, reranking);
  }
  Launch(gpu, {queries, kWarpsPerQuery * kWarp, bytes},
         RerankKernel<T, Lists, kWarpsPerQuery, kStored>, reranking);
}

}  // namespace

template <class T, class Lists>
void Rerank(const Gpu& gpu, const Reranking<T, Lists>& reranking) {
  if constexpr (kIsSame<Reranking<T, Lists>, Reranking<float, FilteredLists<Platform::kGpu>>>) {
    if (reranking.reads_stored()) return LaunchRerank<true>(gpu, reranking);
  }
  LaunchRerank<false>(gpu, reranking);
}

template void Rerank(const Gpu&, const Reranking<float, FilteredLists<Platform::kGpu>>&);
template void Rerank(const Gpu&, const Reranking<double, FilteredLists<Platform::kGpu>>&);
template void Rerank(const Gpu&, const Reranking<float, approximate::ChosenLists>&);
template void Rerank(const Gpu&, const Reranking<double, approximate::ChosenLists>&);

}  // namespace jaxops::knn
