// Multiplies the rows by the centres with mma.sync. A block takes a tile of rows at a time.
#include "ops/kmeans/screen.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::kmeans {
namespace {

using Gemm = knn::TileGemm<knn::RowsAre::kQueries>;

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
