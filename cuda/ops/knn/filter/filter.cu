// The filter on any GPU: a float16 GEMM of (queries, depth) and (rows, depth), whose epilogue tests
// the dot products in registers and never stores them.
#include "common/gpu/architecture.cuh"
#include "ops/knn/filter/filter_kernel.cuh"

namespace jaxops::knn {
namespace {

using Gemm = FilterGemm;
using Products = Gemm::Products;

struct ProductSums {
  char ring[Gemm::kSharedBytes];

  template <class Visit>
  __device__ void Run(const GpuFilter& filter, const TileList& tile_list, Visit visit) {
    Gemm::Run(
        ring, filter.queries.at(tile_list.query_tile * kTileRows + threadIdx.x, 0),
        [&](int t) {
          return filter.data.at(tile_list.tile_pairs[t].data_tile * kTileRows + threadIdx.x, 0);
        },
        tile_list.count, filter.data.depth, visit);
  }
};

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
  if (filter.sums_differences()) return DifferencesRound(gpu, filter, round);
  if (UsesHopper(gpu)) return HopperFilterRound(gpu, filter, round);
  LaunchFilterRound<ProductSums>(gpu, filter, round);
}

void Multiply(const Gpu& gpu, const CentreProducts<Platform::kGpu>& products) {
  Launch(gpu, {products.tiles, Gemm::kThreads, Gemm::kSharedBytes}, CentresKernel, products);
}

}  // namespace jaxops::knn
