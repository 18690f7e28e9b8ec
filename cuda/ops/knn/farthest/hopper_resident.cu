// A cluster for each problem. Each warp sends its best row to the shared memory of every block.
#include <cooperative_groups.h>

#include "common/gpu/hopper.cuh"
#include "ops/knn/farthest/resident.cuh"

namespace jaxops::knn {
namespace {

class ClusterExchange {
 public:
  struct alignas(16) Message {
    double score;
    int64_t row;

    __device__ Scored scored() const { return {score, static_cast<int32_t>(row)}; }
  };

  // Steps alternate between the halves. A warp sends step s + 2 only after it has received step
  // s + 1 from all warps, and by then those have read step s.
  struct Shared {
    Message messages[2][ResidentLayout::kMaxBlocks * kResidentWarps];
    Barrier received[2];
  };

  __device__ explicit ClusterExchange(Shared& shared) : shared_(shared) {
    if (threadIdx.x < 2) shared.received[threadIdx.x].Init(1);
    __syncthreads();
    ClusterArrive();
    ClusterWait();
  }

  __device__ int element() const { return blockIdx.x / blocks(); }
  __device__ int rank() const { return cooperative_groups::cluster_group::block_rank(); }
  __device__ void Finish() const { SyncCluster(); }

  __device__ Scored Best(int32_t step, Scored own) const {
    const int warps = blockDim.x / kWarp, count = blocks() * warps;
    Message* messages = shared_.messages[step & 1];
    Barrier& received = shared_.received[step & 1];
    if (Lane() < blocks())
      Send(Lane(), messages[rank() * warps + threadIdx.x / kWarp], own, received);
    if (threadIdx.x == 0) received.ArriveAndExpect(count * sizeof(Message));
    received.AwaitFromCluster(step >> 1 & 1);
    Scored best = messages[Min(Lane(), count - 1)].scored();
#pragma unroll 1
    for (int i = Lane() + kWarp; i < count; i += kWarp) best.Consider(messages[i].scored());
    return WarpBest(best);
  }

 private:
  __device__ static int blocks() { return cooperative_groups::cluster_group::num_blocks(); }

  // As SendTo, for a whole message.
  __device__ static void Send(int block, Message& target, Scored scored, Barrier& barrier) {
    asm volatile(
        "{ .reg .b32 there, its; mapa.shared::cluster.u32 there, %0, %2;\n"
        "mapa.shared::cluster.u32 its, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b64 [there], {%3, %4}, [its]; "
        "}" ::"r"(SharedAddress(&target)),
        "r"(barrier.address()), "r"(block), "l"(BitCast<int64_t>(scored.score)),
        "l"(int64_t{scored.row})
        : "memory");
  }

  Shared& shared_;
};

}  // namespace

void SampleInClusters(const Gpu& gpu, const Sampling<float>& sampling) {
  LaunchResident<ClusterExchange>(gpu, sampling);
}

}  // namespace jaxops::knn
