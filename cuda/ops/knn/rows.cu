// The filter's steps that go row by row, on the GPU.
//
// RoundKernel: four lanes own a row, so a warp writes one 8 x 8 matrix of the copy at each step.
// TightenKernel and RerankKernel: a warp owns a query, and keeps its list in shared memory.
#include <cuda_fp16.h>

#include "ops/distances/pair.cuh"
#include "ops/knn/bounds.h"
#include "ops/knn/rerank.h"
#include "ops/top_k/order.h"

namespace jaxops {
namespace {

constexpr int kLanesPerRow = 4;

template <class T>
__global__ void RoundKernel(const __grid_constant__ Rounding<T, Platform::kGpu> rounding) {
  if (rounding.is_idle()) return;
  const int64_t position = GlobalThread() / kLanesPerRow;
  const auto source = rounding.source(position);
  const auto round = [](double x) { return __half2float(__float2half(static_cast<float>(x))); };
  RowSums sums;
#pragma unroll 4
  for (int64_t j = Lane() % kLanesPerRow * 2; j < rounding.out.depth; j += kLanesPerRow * 2) {
    const float even = rounding.Element(source, j, sums, round);
    const float odd = rounding.Element(source, j + 1, sums, round);
    *reinterpret_cast<__half2*>(rounding.out.at(position, j)) = __floats2half2_rn(even, odd);
  }
  sums = {GroupSum(sums.rounded, kLanesPerRow), GroupSum(sums.residual, kLanesPerRow),
          GroupSum(sums.clipped, kLanesPerRow), GroupSum(sums.offset, kLanesPerRow)};
  if (Lane() % kLanesPerRow == 0) rounding.Finish(position, source, sums);
}

// The k-th smallest of a warp's values, by bisecting between their keys.
__device__ float KthSmallest(const uint32_t* keys, int count, int k, uint32_t low, uint32_t high) {
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    uint32_t within = 0, below = 0, above = kLargest<uint32_t>;
    for (int i = Lane(); i < count; i += kWarp) {
      const uint32_t key = keys[i];
      key <= middle ? (++within, below = Max(below, key)) : above = Min(above, key);
    }
    within = __reduce_add_sync(kAllLanes, within);
    if (within >= k) high = __reduce_max_sync(kAllLanes, below);
    if (within <= k) low = within == k ? high : __reduce_min_sync(kAllLanes, above);
  }
  constexpr uint32_t kSign = 1u << 31;
  return BitCast<float>(low >= kSign ? low - kSign : (kSign - low) | kSign);
}

__global__ void TightenKernel(const __grid_constant__ GpuFilter filter) {
  uint32_t* keys = WarpShared<uint32_t>(filter.capacity);
  for (int64_t query = GlobalThread() / kWarp; query < filter.queries.positions;
       query += GlobalThreads() / kWarp) {
    const int count = filter.counts[query];
    __syncwarp();
    if (count > filter.capacity && Lane() == 0) filter.GiveUp(query);
    if (count > filter.capacity || count < filter.k) continue;
    Candidate* list = filter.list(query);
    uint32_t low = kLargest<uint32_t>, high = 0;
    for (int i = Lane(); i < count; i += kWarp) {
      const uint32_t key = keys[i] = RealKey(filter.High(list[i]));
      low = Min(low, key), high = Max(high, key);
    }
    const float threshold = filter.Threshold(
        query, KthSmallest(keys, count, filter.k, __reduce_min_sync(kAllLanes, low),
                           __reduce_max_sync(kAllLanes, high)));
    int kept = 0;
    for (int first = 0; first < count; first += kWarp) {
      const Candidate candidate = list[Min(first + Lane(), count - 1)];
      const bool stays = first + Lane() < count && candidate.low <= threshold;
      const unsigned ballot = __ballot_sync(kAllLanes, stays);
      __syncwarp();
      if (stays) list[kept + RankInBallot(ballot)] = candidate;
      kept += __popc(ballot);
    }
    if (Lane() == 0) filter.counts[query] = kept, filter.queries.gates[query].threshold = threshold;
  }
}

template <class T>
struct Measured {
  T distance;
  int32_t row;
};

template <class T>
__global__ void RerankKernel(const __grid_constant__ Reranking<T, Platform::kGpu> reranking) {
  const GpuFilter& filter = reranking.filter;
  const Search<T>& search = reranking.search;
  Measured<T>* measured = WarpShared<Measured<T>>(filter.capacity + 1);
  const int lanes = LanesPerPair(search.data.dims);
  for (int64_t position = GlobalThread() / kWarp; position < filter.queries.positions;
       position += GlobalThreads() / kWarp) {
    const int32_t query = filter.queries.origins[position];
    if (query < 0) continue;
    bool sound = filter.counts[position] <= filter.capacity;
    const int count = sound ? reranking.count(position) : 0;
    __syncwarp();
    for (int i = Lane(); i < count; i += kWarp) measured[i].row = reranking.row(position, i);
    __syncwarp();
    for (int first = 0; first < count; first += kWarp / lanes) {
      const int i = first + Lane() / lanes;
      const Point<T> x = search.data[measured[Min(i, count - 1)].row];
      const T distance =
          PairDistance(search.metric, search.queries[query], x, search.data.dims, lanes);
      sound &= !reranking.voids_bounds(distance);
      if (i < count && Lane() % lanes == 0) measured[i].distance = distance;
    }
    __syncwarp();
    if (!__all_sync(kAllLanes, sound)) {
      if (Lane() == 0) reranking.LeaveToScan(query);
      continue;
    }
    // Lists are little longer than k, so counting those ahead of each costs less than measuring.
    const bool self_first = count > 0 && reranking.comes_first(query, measured[count - 1].row);
    const int others = count - self_first;
    for (int i = Lane(); i < count; i += kWarp) {
      const Measured<T> mine = measured[i];
      int place = i < others && self_first;
      for (int j = 0; i < others && j < others; ++j) {
        const Measured<T> other = measured[j];
        place += other.distance < mine.distance ||
                 (other.distance == mine.distance && other.row < mine.row);
      }
      if (place < search.k) search.write(query, place, mine.distance, mine.row);
    }
    for (int place = count + Lane(); place < search.k; place += kWarp)
      search.write_empty(query, place);
    if (Lane() == 0) reranking.Record(query, count);
  }
}

}  // namespace

template <class T>
void RoundRows(const Gpu& gpu, const Rounding<T, Platform::kGpu>& rounding) {
  constexpr int kThreads = 128;
  static_assert(kTileRows * kLanesPerRow % kThreads == 0);
  Launch(gpu, {rounding.out.positions * kLanesPerRow / kThreads, kThreads}, RoundKernel<T>,
         rounding);
}

void Tighten(const Gpu& gpu, const GpuFilter& filter) {
  Launch(gpu, WarpGrid(filter.queries.positions, filter.capacity * sizeof(uint32_t)), TightenKernel,
         filter);
}

template <class T>
void Rerank(const Gpu& gpu, const Reranking<T, Platform::kGpu>& reranking) {
  const GpuFilter& filter = reranking.filter;
  Launch(gpu, WarpGrid(filter.queries.positions, (filter.capacity + 1) * sizeof(Measured<T>)),
         RerankKernel<T>, reranking);
}

template void RoundRows(const Gpu&, const Rounding<float, Platform::kGpu>&);
template void RoundRows(const Gpu&, const Rounding<double, Platform::kGpu>&);
template void Rerank(const Gpu&, const Reranking<float, Platform::kGpu>&);
template void Rerank(const Gpu&, const Reranking<double, Platform::kGpu>&);

}  // namespace jaxops
