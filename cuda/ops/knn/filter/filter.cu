// The filter on any GPU: a float16 GEMM of (queries, depth) and (rows, depth), whose epilogue tests
// the dot products in registers and never stores them. tile_list.cuh assigns tiles to blocks,
// tile_gemm.cuh multiplies them, and candidate_queue.cuh is the epilogue.
#include "common/gpu/architecture.cuh"
#include "ops/knn/filter/candidate_queue.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::knn {
namespace {

using Gemm = TileGemm<RowsAre::kData>;
using Products = Gemm::Products;

struct Shared {
  char ring[Gemm::kSharedBytes];
  CandidateBuffer buffers[Gemm::kThreads / kWarp];
  TileList tile_list;
};

__device__ void FilterTiles(const GpuFilter& filter, Shared& shared) {
  const TileList& tile_list = shared.tile_list;
  if (threadIdx.x == 0) filter.pruning.CountVisited(tile_list.count);

  const int first_query = tile_list.query_tile * kTileRows, first_column = Products::first_column();
  CandidateQueue queue(filter, tile_list, shared.buffers[threadIdx.x / kWarp]);
  const auto test = [&](int t, Products& products) {
    const TilePair tile_pair = tile_list.tile_pairs[t];
    const RowState* queries =
        filter.queries.states + first_query + first_column + FirstFragmentColumn();
    const ColumnLimits<Products::kColumns> limits(filter, first_query + first_column);
    RowState rows[Products::kFragments][2];
#pragma unroll
    for (int i = 0; i < Products::kFragments; ++i) {
      const RowState* states =
          filter.data.states + tile_pair.data_tile * kTileRows + Products::first_row(i);
      rows[i][0] = states[FragmentRow(0)], rows[i][1] = states[FragmentRow(1)];
      products.fragments[i].ForEach([&](float& product, int thread_row, int column) {
        product = product - rows[i][thread_row].bias - QueryBias(filter, queries[column]);
      });
    }
#pragma unroll
    for (int i = 0; i < Products::kFragments; ++i) {
      queue.Test(products.fragments[i], rows[i], limits, t, Products::first_row(i), first_column);
    }
    queue.FlushIfAtLeast(2 * kWarp);
  };
  Gemm::Run(
      shared.ring, filter.queries.at(first_query + threadIdx.x, 0),
      [&](int t) {
        return filter.data.at(tile_list.tile_pairs[t].data_tile * kTileRows + threadIdx.x, 0);
      },
      tile_list.count, filter.data.depth, test);
  queue.FlushIfAtLeast(1);
}

__global__ void __launch_bounds__(Gemm::kThreads, 2)
    FilterKernel(const __grid_constant__ GpuFilter filter, const __grid_constant__ RoundPlan plan) {
  if (!filter.condition.holds()) return;
  Shared& shared = *AlignedShared<Shared>();
  for (int turn = 0; turn < plan.turns; ++turn) {
    shared.tile_list.Build<Gemm::kThreads>(filter, plan, plan.segment(blockIdx.x, turn),
                                           [] { __syncthreads(); });
    if (shared.tile_list.count > 0) FilterTiles(filter, shared);
  }
}

// Each block multiplies one tile of rows by all the centres.
__global__ void __launch_bounds__(Gemm::kThreads, 2)
    CentresKernel(const __grid_constant__ CentreProducts<Platform::kGpu> job) {
  if (!job.condition.holds()) return;
  Gemm::Run(
      AlignedShared(), job.rows.at((job.first_tile + blockIdx.x) * kTileRows + threadIdx.x, 0),
      [&](int t) { return job.centres.at(t * kTileRows + threadIdx.x, 0); },
      CeilDiv(job.groups, kTileRows), job.rows.depth,
      [&](int t, Products& products) {
        products.ForEach([&](float product, int centre, int row) {
          const int group = t * kTileRows + centre;
          if (group < job.groups) job.at(blockIdx.x, row, group) = product;
        });
      });
}

}  // namespace

void FilterRound(const Gpu& gpu, const GpuFilter& filter, Round round) {
  if (UsesHopper(gpu)) return HopperFilterRound(gpu, filter, round);
  LaunchRound(gpu, filter, round, {1, Gemm::kThreads, sizeof(Shared)}, FilterKernel);
}

void Multiply(const Gpu& gpu, const CentreProducts<Platform::kGpu>& products) {
  Launch(gpu, {products.tiles, Gemm::kThreads, Gemm::kSharedBytes}, CentresKernel, products);
}

}  // namespace jaxops::knn
