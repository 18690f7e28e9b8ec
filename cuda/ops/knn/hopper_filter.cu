// The filter on Hopper. run.cuh says what a block owns.
//
// A block's first warpgroup only fetches. The second keeps the gates of the queries in registers,
// multiplies, and tests. Two blocks share a multiprocessor, so one tests while the other
// multiplies.
#include "ops/knn/hits.cuh"
#include "ops/knn/hopper_product.cuh"

namespace jaxops {
namespace {

constexpr int kThreads = 2 * kGroupThreads;

struct Shared {
  HopperProduct product;
  HitBuffer buffers[kGroupWarps];
  Run run;
};

__device__ void MultiplyAndTest(const GpuFilter& filter, Shared& shared) {
  const Run& run = shared.run;
  const int warp = Uniform<int>(threadIdx.x / kWarp % kGroupWarps), tiles = Uniform(run.count);
  const ColumnGates<kTileRows> queries(filter.queries.gates + run.query_tile * kTileRows);
  HitQueue queue(filter, run, shared.buffers[warp]);
  const auto first_row = [&](int half) { return half * kGroupRows + warp * kFragmentRows; };
  struct Gates {
    RowGates halves[2];
  };
  Cursor<HopperProduct::kStages> at;
  for (int t = 0; t < tiles; ++t) {
    const bool mirrored = Uniform<bool>(run.meetings[t].mirrored);
    shared.product.Multiply(
        at, filter.data.depth,
        [&](const Gate* gates) {
          return Gates{RowGates(gates + first_row(0)), RowGates(gates + first_row(1))};
        },
        [&](const HopperProduct::Half& products, int half, const Gates& gates) {
          queue.Test(products, gates.halves[half], queries, mirrored, t, first_row(half), 0);
        });
    queue.DrainFrom<3>(t + 1 < tiles ? 2 * kWarp : 1);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    HopperFilterKernel(const __grid_constant__ GpuFilter filter,
                       const __grid_constant__ RoundPlan plan) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Run& run = shared.run;
  if (threadIdx.x == 0) shared.product.Init();
  shared.run.List<kThreads>(filter, plan);
  if (run.count == 0) return;
  if (Uniform(threadIdx.x < kGroupThreads)) {
    GiveUpRegisters<24>();
    if (threadIdx.x < kWarp && ElectOne()) {
      shared.product.Fetch(filter.queries, run.query_tile, filter.data, run.count,
                           [&](int t) { return run.meetings[t].data_tile; });
    }
  } else {
    TakeRegisters<232>();
    MultiplyAndTest(filter, shared);
  }
}

}  // namespace

void HopperFilterRound(const Gpu& gpu, const GpuFilter& filter, Round round) {
  static_assert(sizeof(Shared) <= 113 << 10, "two blocks must fit a multiprocessor");
  LaunchRound(gpu, filter, round, kThreads, sizeof(Shared), HopperFilterKernel);
}

}  // namespace jaxops
