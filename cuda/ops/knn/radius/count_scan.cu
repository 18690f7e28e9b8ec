// Counts on the GPU. A block compares a tile of 64 listed queries with one of 64 rows, staged in
// shared memory as float64. A warp takes 8 of the queries, and each lane 2 of the rows. Only the
// device knows how many queries are listed, so a fixed grid strides over the tiles.
#include "common/gpu/launch.cuh"
#include "ops/knn/radius/count_scan.h"

namespace jaxops::knn {
namespace {

constexpr int kTile = 64, kTileDims = 16, kThreads = 256;
constexpr int kWarpQueries = kTile / (kThreads / kWarp), kLaneRows = kTile / kWarp;

using Staged = double[kTile][kTileDims + 1];  // The odd width avoids bank conflicts.
using Folds = double[kWarpQueries][kLaneRows];

// Stages the dimensions from `first` of point(0) to point(count - 1), and pads them with zeros.
template <class PointAt>
__device__ void Stage(Staged& staged, int count, int64_t first, int64_t dims, PointAt point) {
  const int j = threadIdx.x % kTileDims;
#pragma unroll
  for (int step = 0; step < kTile; step += kThreads / kTileDims) {
    const int i = step + threadIdx.x / kTileDims;
    staged[i][j] = i < count && first + j < dims ? point(i)[first + j] : 0;
  }
}

template <class Term, class Combine>
__device__ void FoldTile(const Staged& queries, const Staged& rows, int first_query, int dims,
                         Term term, Combine combine, Folds& folds) {
#pragma unroll 2
  for (int j = 0; j < dims; ++j) {
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        folds[q][r] =
            combine(folds[q][r], term(queries[first_query + q][j], rows[r * kWarp + Lane()][j]));
      }
    }
  }
}

// Not inlined, since the epilogues of all metrics would be repeated for each pair of a lane.
template <class T>
__device__ __noinline__ bool IsWithin(const CountScan<T>& scan, ListedQuery asking, int64_t row,
                                      double fold) {
  return row < scan.data.count && scan.IsWithin(asking, row, fold);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) CountKernel(CountScan<T> whole, int splits) {
  __shared__ Staged queries, rows;
  __shared__ alignas(CountScan<T>) char element[sizeof(CountScan<T>)];
  if (threadIdx.x == 0) *reinterpret_cast<CountScan<T>*>(element) = whole.of(blockIdx.x / splits);
  __syncthreads();
  const CountScan<T>& scan = *reinterpret_cast<const CountScan<T>*>(element);

  const int64_t dims = whole.data.dims, query_tiles = CeilDiv(*scan.lengths, kTile);
  const int64_t tiles = query_tiles * CeilDiv(whole.data.count, kTile);
  const int first_query = threadIdx.x / kWarp * kWarpQueries;
  for (int64_t tile = blockIdx.x % splits; tile < tiles; tile += splits) {
    const int64_t first_listed = tile % query_tiles * kTile, first_row = tile / query_tiles * kTile;
    const ListedQuery* listed = scan.listed + first_listed;
    const int query_count = Min<int64_t>(*scan.lengths - first_listed, kTile);
    const int row_count = Min<int64_t>(whole.data.count - first_row, kTile);
    Folds folds = {};
    for (int64_t first = 0; first < dims; first += kTileDims) {
      __syncthreads();
      Stage(queries, query_count, first, dims,
            [&](int i) { return scan.queries[listed[i].query]; });
      Stage(rows, row_count, first, dims, [&](int i) { return scan.data[first_row + i]; });
      __syncthreads();
      if (first_query >= query_count) continue;
      whole.metric.WithFold([&](auto term, auto combine) {
        FoldTile(queries, rows, first_query, Min<int64_t>(dims - first, kTileDims), term, combine,
                 folds);
      });
    }
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      if (first_query + q >= query_count) continue;
      const ListedQuery asking = listed[first_query + q];
      int count = 0;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        count += IsWithin(scan, asking, first_row + r * kWarp + Lane(), folds[q][r]);
      }
      count = __reduce_add_sync(kAllLanes, count);
      if (count > 0 && Lane() == 0) atomicAdd(scan.counts + asking.query, count);
    }
  }
}

}  // namespace

template <class T>
void CountByScan(const Gpu& gpu, const CountScan<T>& scan) {
  const int64_t tiles = CeilDiv(scan.queries.count, kTile) * CeilDiv(scan.data.count, kTile);
  // The full lists may all be in one element of the batch.
  const int splits = Min(tiles, Max<int64_t>(8 * Multiprocessors() / scan.batch, 16));
  Launch(gpu, {scan.batch * splits, kThreads}, CountKernel<T>, scan, splits);
}

template void CountByScan(const Gpu&, const CountScan<float>&);
template void CountByScan(const Gpu&, const CountScan<double>&);

}  // namespace jaxops::knn
