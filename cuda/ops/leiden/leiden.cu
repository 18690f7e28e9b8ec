// The GPU's team. The whole algorithm is one persistent kernel, so that the device decides when its
// loops end. Every thread runs the algorithm, and each step ends in a grid-wide barrier.
#include <cooperative_groups.h>

#include "ops/leiden/algorithm.h"
#include "ops/leiden/groups.cuh"

namespace jaxops::leiden {
namespace {

class GpuTeam {
 public:
  __device__ explicit GpuTeam(const Workspace& workspace) : w_(workspace) {}

  __device__ void ForEach(int64_t count, auto f) {
    for (int64_t i = thread(); i < count; i += GlobalThreads()) f(i);
    EndStep();
  }

  __device__ int64_t Count(int64_t count, auto f) {
    for (int64_t i = thread(); i < count; i += GlobalThreads()) f(i, counter());
    return EndStep();
  }

  __device__ int64_t Sum(int64_t count, auto f) {
    int64_t sum = 0;
    for (int64_t i = thread(); i < count; i += GlobalThreads()) sum += f(i);
    sum = Group<WarpGroup>::Sum(sum);
    if (Lane() == 0 && sum != 0) AtomicAdd(counter(), sum);
    return EndStep();
  }

  __device__ int64_t Max(int64_t count, auto f) {
    int64_t largest = 0;
    for (int64_t i = thread(); i < count; i += GlobalThreads()) largest = Larger{}(largest, f(i));
    largest = Group<WarpGroup>::Max(largest);
    if (Lane() == 0) AtomicMax(counter(), largest);
    return EndStep();
  }

  __device__ void ForEachChunk(int64_t count, auto f) {
    const Group<WarpGroup> group{};
    for (int64_t i = warp(); i < count; i += warps()) f(i, group);
    EndStep();
  }

  // Warps set the hubs aside, and blocks take them in a second step.
  __device__ void ForEachRow(Level level, VertexList list, auto f) {
    const Row* rows = level.graph().rows;
    const Group<WarpGroup> group{{}, level};
    for (int64_t i = warp(); i < list.size; i += warps()) {
      const int32_t v = list[i];
      if (const Row row = rows[v]; row.size() <= kMaxWarpEdges) {
        f(v, row, group);
      } else if (Lane() == 0) {
        w_.hubs[AtomicAdd(counter(), 1)] = v;
      }
    }
    const int64_t hubs = EndStep();
    if (hubs == 0) return;
    const Group<BlockGroup> block{{}, level};
    for (int64_t i = blockIdx.x; i < hubs; i += gridDim.x) f(w_.hubs[i], rows[w_.hubs[i]], block);
    EndStep();
  }

 private:
  static constexpr int kMaxWarpEdges = 1024;

  // Successive warps are in different blocks, so that even a short step uses every multiprocessor.
  __device__ static int warp() { return WarpGroup::index() * gridDim.x + blockIdx.x; }
  __device__ static int warps() { return gridDim.x * kBlockWarps; }
  __device__ static int thread() { return warp() * kWarp + Lane(); }

  __device__ int64_t& counter() const { return w_.counters[current_]; }

  // Returns the step's counter. Three take turns, so that slow threads can still read the last
  // step's while the next step's is cleared.
  __device__ int64_t EndStep() {
    const int64_t& result = counter();
    current_ = (current_ + 1) % Workspace::kCounters;
    if (thread() == 0) counter() = 0;
    cooperative_groups::this_grid().sync();
    return result;
  }

  const Workspace& w_;
  int current_ = 0;
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    LeidenKernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ Workspace workspace) {
  GpuTeam team(workspace);
  team.ForEach(0, [](int64_t) {});  // Clears the first counter.
  FindCommunities(team, problem, workspace);
}

}  // namespace

// The launch is cooperative: all blocks run at once, or it fails. So the barrier cannot deadlock.
void Leiden::Run(const Gpu& gpu, Arena arena) const {
  Workspace workspace = TakeScratch(arena);
  const int blocks = Min<int64_t>(CeilDiv(graph.vertices(), kBlockWarps), Multiprocessors());
  AllowShared(LeidenKernel, kSharedBytes);
  for (int64_t element = 0; element < labels.batch; ++element) {
    Problem one = problem(element);
    void* arguments[] = {&one, &workspace};
    Check(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(LeidenKernel), blocks,
                                      kBlockThreads, arguments, kSharedBytes, gpu.stream));
  }
}

}  // namespace jaxops::leiden
