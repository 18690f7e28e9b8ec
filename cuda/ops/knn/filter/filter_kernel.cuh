// The kernel of a round of the filter, on any GPU. tile_list.cuh assigns tiles to blocks, `Sums`
// computes a score for each pair, and candidate_queue.cuh tests the scores in registers.
#pragma once

#include "ops/knn/filter/candidate_queue.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::knn {

using FilterGemm = TileGemm<RowsAre::kData>;

// `Sums` lives in shared memory. Its Run(filter, tile_list, visit) calls visit(t, products) for
// each tile of the list, as TileGemm does.
template <class Sums>
struct FilterBlock {
  using Products = FilterGemm::Products;

  Sums sums;
  CandidateBuffer buffers[FilterGemm::kThreads / kWarp];
  TileList tile_list;

  __device__ void FilterTiles(const GpuFilter& filter) {
    if (threadIdx.x == 0) filter.pruning.CountVisited(tile_list.count);

    const int first_query = tile_list.query_tile * kTileRows,
              first_column = Products::first_column();
    CandidateQueue queue(filter, tile_list, buffers[threadIdx.x / kWarp]);
    sums.Run(filter, tile_list, [&](int t, Products& products) {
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
    });
    queue.FlushIfAtLeast(1);
  }
};

template <class Sums>
__global__ void __launch_bounds__(FilterGemm::kThreads, 2)
    FilterKernel(const __grid_constant__ GpuFilter filter, const __grid_constant__ RoundPlan plan) {
  if (!filter.condition.holds()) return;
  FilterBlock<Sums>& block = *AlignedShared<FilterBlock<Sums>>();
  for (int turn = 0; turn < plan.turns; ++turn) {
    block.tile_list.template Build<FilterGemm::kThreads>(
        filter, plan, plan.segment(blockIdx.x, turn), [] { __syncthreads(); });
    if (block.tile_list.count > 0) block.FilterTiles(filter);
  }
}

template <class Sums>
void LaunchFilterRound(const Gpu& gpu, const GpuFilter& filter, Round round) {
  LaunchRound(gpu, filter, round, {1, FilterGemm::kThreads, sizeof(FilterBlock<Sums>)},
              FilterKernel<Sums>);
}

// The same round as FilterRound, for a filter that sums differences.
void DifferencesRound(const Gpu&, const GpuFilter& filter, Round round);

}  // namespace jaxops::knn
