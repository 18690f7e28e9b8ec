// The steps of the screen for few rows on the GPU, and its GEMM with mma.sync. That keeps a block's
// rounded queries in global memory, so it takes rows of any length.
#include "common/gpu/architecture.cuh"
#include "ops/knn/screen/few_rows_kernel.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::knn {
namespace {

using namespace few_rows;

class MmaGemm {
 public:
  using Tiles = TileGemm<RowsAre::kQueries>;
  static constexpr int kOwned = 4;

  __device__ explicit MmaGemm(const Screen& screen) : screen_(screen) {}

  __device__ Element* queries() const {
    return screen_.query_elements + blockIdx.x * kTileRows * screen_.depth;
  }

  __device__ void Begin(const Element* rows) { rows_ = rows; }

  template <class Visit>
  __device__ void Run(Visit visit) const {
    const int own = threadIdx.x * Screen::F::kGroupDims;
    __syncthreads();
    Tiles::Run(
        AlignedShared(), queries() + own,
        [&](int t) { return rows_ + t * kTileRows * screen_.depth + own; }, screen_.plan.data_tiles,
        screen_.depth, [&](int t, Tiles::Products& products) { visit(t, products.fragments); });
  }

 private:
  const Screen& screen_;
  const Element* rows_;
};

using RoundingQuad = QuadRows<2>;

// A block rounds a tile of rows.
template <bool kPlain>
__global__ void __launch_bounds__(RoundingQuad::kThreads)
    RoundKernel(const __grid_constant__ Screen screen) {
  const int tiles = screen.plan.data_tiles, own = RoundingQuad::Row(RoundingQuad::own());
  const int64_t first = int64_t{blockIdx.x} * kTileRows;
  const auto row_at = [&](int i) { return screen.shuffle(blockIdx.x % tiles * kTileRows + i); };
  const RowBounds bounds = RoundTile<2, kPlain>(screen, blockIdx.x / tiles, kData,
                                                screen.elements + first * screen.depth, row_at);
  if (Lane() % kQuad < 2)
    RecordRow(screen, first + own, first + BitOfColumn(own), row_at(own), bounds);
}

}  // namespace

void ScreenFewRows(const Gpu& gpu, const Screen& screen) {
  Launch(gpu, {screen.job.search.batch * screen.plan.data_tiles, RoundingQuad::kThreads},
         distances::IsPlain(screen.job.data) ? RoundKernel<true> : RoundKernel<false>, screen);
  if (!UsesHopper(gpu) || !TryHopperScreen(gpu, screen)) {
    LaunchScreen<MmaGemm>(gpu, screen, MmaGemm::Tiles::kSharedBytes, 2);
  }
  RankMarkedRows(gpu, screen);
}

}  // namespace jaxops::knn
