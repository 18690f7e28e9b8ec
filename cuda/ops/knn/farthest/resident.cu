// A block for each problem.
#include "common/gpu/architecture.cuh"
#include "ops/knn/farthest/resident.cuh"

namespace jaxops::knn {
namespace {

struct BlockExchange {
  // Steps alternate between the halves, so a fast warp cannot overwrite what a slow one reads.
  using Shared = Scored[2][kResidentWarps];

  Shared& shared;

  __device__ explicit BlockExchange(Shared& shared) : shared(shared) {}

  __device__ int element() const { return blockIdx.x; }
  __device__ int rank() const { return 0; }
  __device__ void Finish() const {}

  __device__ Scored Best(int32_t step, Scored own) const {
    if (Lane() == 0) shared[step & 1][threadIdx.x / kWarp] = own;
    __syncthreads();
    return WarpBest(shared[step & 1][Min<int>(Lane(), blockDim.x / kWarp - 1)]);
  }
};

}  // namespace

bool FitsRegisters(const Gpu& gpu, int64_t rows, int64_t dims) {
  const int max_blocks = UsesHopper(gpu) ? ResidentLayout::kMaxBlocks : 1;
  return dims <= kNarrowDims && ResidentLayout(rows).blocks <= max_blocks;
}

void SampleInRegisters(const Gpu& gpu, const Sampling<float>& sampling) {
  if (ResidentLayout(sampling.data.count).blocks > 1) return SampleInClusters(gpu, sampling);
  LaunchResident<BlockExchange>(gpu, sampling);
}

}  // namespace jaxops::knn
