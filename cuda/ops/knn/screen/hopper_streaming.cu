// The streaming screen's products on Hopper. A warpgroup multiplies 64 rows with wgmma and waits
// for the result. The block's other warpgroups keep the tensor cores busy meanwhile.
#include "common/gpu/hopper.cuh"
#include "ops/knn/screen/streaming_kernel.cuh"

namespace jaxops::knn::streaming {
namespace {

template <class T, int kQueries>
struct WgmmaProducts {
  using Element = T;
  static constexpr int kWidth = kQueries, kOwned = 2, kLines = 1;
  static constexpr int kWarps = 4 * kWarpgroupWarps, kTeam = kWarpgroupWarps;

  Fragment<kWidth> sums[1];

  __device__ static void PublishQueries() { FenceProxyAsync(), __syncthreads(); }

  template <class Meanwhile>
  __device__ void Add(const Words (&chunks)[2][kOwned], const Words* queries, Meanwhile meanwhile) {
    Words fragments[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragments[i] = FragmentOf(chunks[i / 2], 0, i % 2);
#pragma unroll
      for (uint32_t& word : fragments[i].at) asm volatile("" : "+r"(word)::"memory");
    }
    Pin(sums[0]);
    FenceWgmma();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      IssueFromRegisters<T, kWidth, false>(sums[0].at, fragments[i].at,
                                           CoreMatrices(queries + 2 * i * kWidth, kWidth));
    }
    CommitWgmma();
    meanwhile();
    AwaitMatmuls<0>(sums[0]);
  }
};

}  // namespace

BoundLaunch HopperLaunchFor(Storage storage, int width) {
  return (width == 64 ? LaunchFor<WgmmaProducts, 64> : LaunchFor<WgmmaProducts, 128>)(storage);
}

}  // namespace jaxops::knn::streaming
