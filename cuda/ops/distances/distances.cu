// Distances on the GPU: (queries, dims) and (rows, dims) to (queries, rows), in float64.
//
// A block owns a 64 x 64 tile and a thread 4 x 4 of it. Sixteen dimensions at a time are widened
// into shared memory. few_queries.cu serves the queries that would leave a tile mostly empty.
#include "ops/distances/distances.h"
#include "ops/distances/norms.cuh"

namespace jaxops {
namespace {

constexpr int kThreads = 256, kSide = 16, kPerThread = 4, kTile = kSide * kPerThread, kStep = 16;

// The odd stride spreads the transposing stores over the banks.
using Slab = double[kStep][kTile + 1];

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
__device__ void AddScales(Point<T>* data, int64_t dims) {
  const int lanes = LanesPerRow<T>(dims);
  for (int i = threadIdx.x; i < kTile * lanes; i += kThreads) {
    const double scale = UnitScale(data[i / lanes].values, dims);
    if (i % lanes == 0) data[i / lanes].scale = scale;
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) TilesKernel(DistanceBlock<T> block) {
  const int64_t live = block.range.live();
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
    if (LacksScales(block.metric, block.data)) AddScales(data, block.data.dims);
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
__global__ void InverseNormsKernel(const T* values, int64_t rows, int64_t dims, double* out) {
  const int lanes = LanesPerRow<T>(dims);
  for (int64_t i = GlobalThread(); i < RoundUp(rows * lanes, kWarp); i += GlobalThreads()) {
    const int64_t row = i / lanes;
    const double scale = UnitScale(values + Min(row, rows - 1) * dims, dims);
    if (row < rows && i % lanes == 0) out[row] = scale;
  }
}

}  // namespace

template <class T>
void ComputeDistances(const Gpu& gpu, const DistanceBlock<T>& block) {
  if (block.queries.count <= kTile / 2) return ComputeFewDistances(gpu, block);
  const int64_t tiles =
      block.batch * CeilDiv(block.range.count, kTile) * CeilDiv(block.data.count, kTile);
  Launch(gpu, {StridingBlocks(tiles, 1), kThreads}, TilesKernel<T>, block);
}

template <class T>
void ComputeInverseNorms(const Gpu& gpu, const T* values, int64_t rows, int64_t dims, double* out) {
  Launch(gpu, {StridingBlocks(rows * LanesPerRow<T>(dims), kThreads), kThreads},
         InverseNormsKernel<T>, values, rows, dims, out);
}

template void ComputeDistances(const Gpu&, const DistanceBlock<float>&);
template void ComputeDistances(const Gpu&, const DistanceBlock<double>&);
template void ComputeInverseNorms(const Gpu&, const float*, int64_t, int64_t, double*);
template void ComputeInverseNorms(const Gpu&, const double*, int64_t, int64_t, double*);

}  // namespace jaxops
