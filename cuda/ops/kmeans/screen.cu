// Multiplies the rows by the centres with mma.sync. A block takes a tile of rows at a time.
#include "ops/kmeans/screen.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::kmeans {
namespace {

using Gemm = knn::TileGemm<knn::RowsAre::kQueries>;

// The block's next rows come from DRAM while it multiplies. Long ones would crowd the L2 cache.
__device__ void PrefetchTile(const Screen& screen, int64_t tile) {
  constexpr int kLineElements = 64, kMaxDepth = 128;
  if (tile * kTileRows >= screen.batch * screen.rows.positions) return;
  const uint16_t* first = screen.rows.elements + tile * kTileRows * screen.rows.depth;
  for (int i = threadIdx.x * kLineElements;
       i < kTileRows * Min<int64_t>(screen.rows.depth, kMaxDepth);
       i += Gemm::kThreads * kLineElements)
    PrefetchToL2(first + i);
  PrefetchToL2(screen.rows.lengths + tile * kTileRows + threadIdx.x);
}

__global__ void __launch_bounds__(Gemm::kThreads, 2)
    ScreenKernel(const __grid_constant__ Screen screen, Divider tiles) {
  if (!screen.condition.holds()) return;
  const int depth = screen.rows.depth, own = threadIdx.x * knn::Format<Platform::kGpu>::kGroupDims;
  for (int64_t i = blockIdx.x; i < screen.batch * screen.rows.positions / kTileRows;
       i += gridDim.x) {
    const auto [element, tile] = tiles.Divide(i);
    const Rounded centres = screen.centres.of(element);
    const auto row_of = [&](int fragment) {
      return tile * kTileRows + Gemm::Products::first_row(fragment);
    };
    PrefetchTile(screen, i + gridDim.x);
    RowCandidates<Gemm::Products::kFragments> candidates(screen, element, row_of);
    __syncthreads();
    Gemm::Run(
        AlignedShared(), screen.rows.elements + i * kTileRows * depth + own,
        [&](int64_t t) { return centres.elements + t * kTileRows * depth + own; },
        centres.positions / kTileRows, depth,
        [&](int t, Gemm::Products& products) {
          candidates.Add(t, centres.biases, products.fragments);
        });
    candidates.Finish(screen, element, row_of);
  }
}

}  // namespace

void ScreenCentres(const Gpu& gpu, const Screen& screen) {
  const int64_t tiles = screen.rows.positions / kTileRows;
  const int64_t blocks = Min<int64_t>(screen.batch * tiles, 2 * Multiprocessors());
  Launch(gpu, {blocks, Gemm::kThreads, Gemm::kSharedBytes}, ScreenKernel, screen, Divider(tiles));
}

}  // namespace jaxops::kmeans
