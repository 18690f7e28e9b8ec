// Distances on the GPU: (queries, dims) and (rows, dims) to (queries, rows), in float64.
//
// Many queries: a block owns a 64 x 64 tile and a thread 4 x 4 of it. Sixteen dimensions at a time
// are widened into shared memory. A few queries: a group of lanes owns a data row, read once.
#include "ops/distances/distances.h"
#include "ops/distances/pair.cuh"

namespace jaxops {
namespace {

constexpr int kThreads = 256, kSide = 16, kPerThread = 4, kTile = kSide * kPerThread, kStep = 16;
// Blocks stride over the work, so that a launch that finds its list empty is over at once.
constexpr int64_t kMostBlocks = 2048;

// The odd stride spreads the transposing stores over the banks.
using Slab = double[kStep][kTile + 1];

template <class T>
__device__ void PairByPair(const DistanceBlock<T>& block, int64_t live) {
  const int lanes = LanesPerPair(block.data.dims), per_warp = kWarp / lanes;
  const int64_t rows = block.data.count, groups = CeilDiv(rows, per_warp);
  for (int64_t item = GlobalThread() / kWarp; item < block.batch * groups;
       item += GlobalThreads() / kWarp) {
    const int64_t element = block.batch == 1 ? 0 : item / groups;
    const int64_t row = (item - element * groups) * per_warp + Lane() / lanes;
    const Point<T> x = block.data.from(element)[Min(row, rows - 1)];
    for (int64_t i = 0; i < live; ++i) {
      const Point<T> q = block.queries.from(element)[block.range[i]];
      const T distance = PairDistance(block.metric, q, x, block.data.dims, lanes);
      if (row < rows && Lane() % lanes == 0) block.at(element, i, row) = distance;
    }
  }
}

template <class T, class Term>
__device__ void SumTile(const Point<T>* queries, const Point<T>* data, int64_t dims, Slab* slabs,
                        Term term, double (&sums)[kPerThread][kPerThread]) {
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  for (int64_t first = 0; first < dims; first += kStep) {
    const bool inside = first + x < dims;
#pragma unroll
    for (int i = y; i < kTile; i += kSide) {
      slabs[0][x][i] = inside ? queries[i][first + x] : 0.0;
      slabs[1][x][i] = inside ? data[i][first + x] : 0.0;
    }
    __syncthreads();
    const int steps = Min<int64_t>(kStep, dims - first);
#pragma unroll 4
    for (int j = 0; j < steps; ++j) {
#pragma unroll
      for (int a = 0; a < kPerThread; ++a) {
#pragma unroll
        for (int b = 0; b < kPerThread; ++b) {
          sums[a][b] += term(slabs[0][j][y + a * kSide], slabs[1][j][x + b * kSide]);
        }
      }
    }
    __syncthreads();
  }
}

template <class T>
__device__ void ByTiles(const DistanceBlock<T>& block, int64_t live) {
  __shared__ Slab slabs[2];
  __shared__ Point<T> queries[kTile], data[kTile];
  const int64_t rows = block.data.count, down = CeilDiv(live, kTile), across = CeilDiv(rows, kTile);
  for (int64_t tile = blockIdx.x; tile < block.batch * across * down; tile += gridDim.x) {
    const int64_t element = tile / down / across;
    const int64_t first_query = tile % down * kTile, first_row = tile / down % across * kTile;
    if (const int i = threadIdx.x; i < kTile) {
      queries[i] = block.queries.from(element)[block.range[Min(first_query + i, live - 1)]];
      data[i] = block.data.from(element)[Min(first_row + i, rows - 1)];
    }
    __syncthreads();
    double sums[kPerThread][kPerThread] = {};
    WithTerm(block.metric,
             [&](auto term) { SumTile(queries, data, block.data.dims, slabs, term, sums); });
#pragma unroll
    for (int a = 0; a < kPerThread; ++a) {
#pragma unroll
      for (int b = 0; b < kPerThread; ++b) {
        const int i = threadIdx.x / kSide + a * kSide, r = threadIdx.x % kSide + b * kSide;
        if (first_query + i >= live || first_row + r >= rows) continue;
        block.at(element, first_query + i, first_row + r) =
            Finish(block.metric, sums[a][b], queries[i].scale, data[r].scale);
      }
    }
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) DistancesKernel(DistanceBlock<T> block) {
  const int64_t live = block.range.live();
  if (live == 0) return;
  if (block.few_queries()) {
    PairByPair(block, live);
  } else {
    ByTiles(block, live);
  }
}

template <class T>
__global__ void InverseNormsKernel(const T* values, int64_t rows, int64_t dims, double* out) {
  const int lanes = LanesPerPair(dims);
  for (int64_t i = GlobalThread(); i < RoundUp(rows * lanes, kWarp); i += GlobalThreads()) {
    const int64_t row = i / lanes;
    Point<T> x{values + Min(row, rows - 1) * dims, 1.0};
    double squares = SumTerms(x, x, dims, lanes, Product{});
    x.scale = RangeFactor(squares);
    if (__any_sync(kAllLanes, x.scale != 1)) squares = SumTerms(x, x, dims, lanes, Product{});
    if (row < rows && i % lanes == 0) out[row] = InverseNorm(squares, x.scale);
  }
}

}  // namespace

template <class T>
void ComputeDistances(const Gpu& gpu, const DistanceBlock<T>& block) {
  const int64_t work =
      block.batch * block.range.count * CeilDiv(block.data.count, kThreads / kWarp);
  Launch(gpu, {Min(work, kMostBlocks), kThreads}, DistancesKernel<T>, block);
}

template <class T>
void ComputeInverseNorms(const Gpu& gpu, const T* values, int64_t rows, int64_t dims, double* out) {
  Launch(gpu, {StridingBlocks(rows * LanesPerPair(dims), kThreads), kThreads},
         InverseNormsKernel<T>, values, rows, dims, out);
}

template void ComputeDistances(const Gpu&, const DistanceBlock<float>&);
template void ComputeDistances(const Gpu&, const DistanceBlock<double>&);
template void ComputeInverseNorms(const Gpu&, const float*, int64_t, int64_t, double*);
template void ComputeInverseNorms(const Gpu&, const double*, int64_t, int64_t, double*);

}  // namespace jaxops
