// The GEMM of the screen for few rows on Hopper. The rounded queries stay in shared memory, and
// each of two warpgroups multiplies half of them with wgmma. One of their threads copies slabs of
// the rows into a ring buffer by TMA.
#include "common/gpu/hopper.cuh"
#include "ops/knn/screen/few_rows_kernel.cuh"

namespace jaxops::knn::few_rows {
namespace {

constexpr int kStages = 3, kSlabDims = 64;

// The queries follow it.
struct alignas(128) Shared {
  Element slabs[kStages][kTileRows * kSlabDims];
  Ring<kStages> ring;
};

class WgmmaGemm {
 public:
  static constexpr int kOwned = 2;

  __device__ explicit WgmmaGemm(const Screen& screen)
      : depth_(screen.depth), tiles_(screen.plan.data_tiles) {
    if (threadIdx.x == 0) shared().ring.Init(blockDim.x);
    __syncthreads();
  }

  __device__ static Element* queries() { return reinterpret_cast<Element*>(&shared() + 1); }

  __device__ void Begin(const Element* rows) {
    SyncWarpgroup();
    next_ = rows, left_ = tiles_ * depth_;
    Cursor<kStages> at = at_;
    for (int stage = 0; stage < kStages; ++stage, at = at.Next()) Fetch(at);
  }

  template <class Visit>
  __device__ void Run(Visit visit) {
    FenceProxyAsync();
    SyncWarpgroup();
    const Element* const own = queries() + Warpgroup() * kWarpgroupRows * Screen::F::kGroupDims;
    for (int t = 0; t < tiles_; ++t) {
      Fragment<kTileRows> sums[1] = {};
      for (int dim = 0; dim < depth_; dim += kSlabDims, at_ = at_.Next()) {
        const auto multiply = [&]<int kDims>() {
          Pin(sums[0]);
          FenceWgmma();
#pragma unroll
          for (int j = 0; j < kDims; j += 16) {
            IssueFromShared<Fp16, kTileRows, true>(
                sums[0].at, CoreMatrices(own + (dim + j) * kTileRows, kTileRows),
                CoreMatrices(shared().slabs[at_.index] + j * kTileRows, kTileRows));
          }
          CommitWgmma();
          AwaitMatmuls<0>(sums[0]);
        };
        shared().ring.AwaitFull(at_);
        depth_ - dim < kSlabDims ? multiply.template operator()<kSlabDims / 2>()
                                 : multiply.template operator()<kSlabDims>();
        shared().ring.Release(at_);
        Fetch({at_.index, at_.parity ^ 1});
      }
      visit(t, sums);
    }
  }

 private:
  __device__ static Shared& shared() { return *AlignedShared<Shared>(); }
  __device__ static int Warpgroup() { return Uniform<int>(threadIdx.x / kWarpgroupThreads); }

  __device__ static void SyncWarpgroup() {
    Warpgroup() == 0 ? SyncThreads<1, kWarpgroupThreads>() : SyncThreads<2, kWarpgroupThreads>();
  }

  // Copies the next slab, if there is one. The last of a tile may be half as deep.
  __device__ void Fetch(Cursor<kStages> at) {
    if (threadIdx.x == 0 && left_ > 0) {
      const int dims = Min(kSlabDims, (left_ - 1) % depth_ + 1),
                bytes = dims * kTileRows * sizeof(Element);
      shared().ring.AwaitEmpty(at);
      CopyBulk(shared().slabs[at.index], next_, bytes, shared().ring.Fill(at, bytes));
      next_ += dims * kTileRows, left_ -= dims;
    }
    __syncwarp();
  }

  const int depth_, tiles_;
  Cursor<kStages> at_;
  const Element* next_;
  int left_;  // The dimensions still to be copied, of all tiles.
};

}  // namespace

bool TryHopperScreen(const Gpu& gpu, const Screen& screen) {
  constexpr int kMaxBytesOfTwo = 113 << 10;
  const int64_t bytes = sizeof(Shared) + kTileRows * screen.depth * sizeof(Element);
  if (bytes > DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return false;
  LaunchScreen<WgmmaGemm>(gpu, screen, bytes, bytes <= kMaxBytesOfTwo ? 2 : 1);
  return true;
}

}  // namespace jaxops::knn::few_rows
