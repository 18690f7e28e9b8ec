// The screen on the GPU: (queries, depth) x (rows, depth)^T in float16, to (queries, parts) bounds.
//
// A block multiplies 128 queries by one part of the data. A thread keeps the bounds of four queries
// in registers, and the four threads that share a query merge theirs at the end.
#include "ops/hdbscan/screen.h"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::hdbscan {
namespace {

using GpuScreen = Screen<Platform::kGpu>;
using Gemm = knn::TileGemm<knn::RowsAre::kQueries>;
using Products = Gemm::Products;
using knn::kTileRows;

constexpr int kOwned = 2 * Products::kFragments;

// The position in the tile of one of this thread's queries.
__device__ int OwnedQuery(int i) { return Products::first_row(i / 2) + FragmentRow(i % 2); }

__global__ void __launch_bounds__(Gemm::kThreads, 2) ScreenKernel(GpuScreen screen) {
  // Blocks that run together read the same part, which then stays in the cache.
  const int query_tiles = gridDim.x / GpuScreen::kParts, part = blockIdx.x / query_tiles;
  const int first_query = blockIdx.x % query_tiles * kTileRows, first_tile = screen.FirstTile(part);
  const auto query = [&](int i) { return screen.queries[Min(first_query + i, screen.count - 1)]; };

  // Flat, since nvcc 13.0 runs the member initializers for only part of an array of arrays.
  ScreenRow queries[kOwned];
  LowestBounds lowest[kOwned];
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    queries[i] = screen.rows[query(OwnedQuery(i))];
  }
  Gemm::Run(
      AlignedShared(), screen.at(query(threadIdx.x), 0),
      [&](int t) { return screen.at((first_tile + t) * kTileRows + threadIdx.x, 0); },
      screen.FirstTile(part + 1) - first_tile, screen.depth,
      [&](int t, Products& products) {
        const int32_t first = (first_tile + t) * kTileRows + FirstFragmentColumn();
        const int4* rows = reinterpret_cast<const int4*>(screen.rows + first);
#pragma unroll
        for (int c = 0; c < Products::kColumns / 4; ++c) {
          const int column = c / 2 * 8 + c % 2;
          const auto row = BitCast<ScreenRow>(__ldg(rows + column));
#pragma unroll
          for (int i = 0; i < kOwned; ++i) {
            const ScreenRow& own = queries[i];
            const float product = products.fragments[i / 2].at[c / 2 * 4 + i % 2 * 2 + c % 2];
            const float core = own.component == row.component ? kInfinity<float> : row.core;
            lowest[i].Add(fmaxf(core, own.bias + row.bias - product), first + column);
          }
        }
      });

#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    LowestBounds& own = lowest[i];
    for (int step = 1; step < 4; step *= 2) {
      const auto other = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, step); };
      own.Merge({other(own.first), other(own.second), other(own.row)});
    }
    const int64_t item = first_query + OwnedQuery(i);
    if (Lane() % 4 == 0 && item < screen.count)
      screen.bounds[item * GpuScreen::kParts + part] = own;
  }
}

}  // namespace

void RunScreen(const Gpu& gpu, const GpuScreen& screen) {
  const int64_t blocks = CeilDiv(screen.count, kTileRows) * GpuScreen::kParts;
  Launch(gpu, {blocks, Gemm::kThreads, Gemm::kSharedBytes}, ScreenKernel, screen);
}

}  // namespace jaxops::hdbscan
