// The forward pass on Hopper (FlashAttention-3), with wgmma and TMA, for half precision. It
// computes the (B, T, N, V) output. Each warpgroup has 64 queries of one head.
//
// The softmax of one step overlaps with the P V matmul of the previous step.
#include "ops/attention/prefill/hopper_pipeline.cuh"
#include "ops/attention/prefill/warp_tile.cuh"

namespace jaxops::attention {
namespace {

constexpr PipelineConfig ForwardConfig(int dims, bool is_general, bool gathers = false) {
  const int stages = dims == 64 ? 4 : 2;
  return {.keys_outer = false,
          .is_general = is_general,
          .dims = dims,
          .warpgroups = 2,
          .outer_tiles = 1,
          .step = dims <= 128 ? 128 : 64,
          .outer_stages = dims <= 128 ? 2 : 1,
          .first_stages = stages,
          .second_stages = stages,
          .reads_pages = !gathers,
          .gathers = gathers};
}

// For wide heads, both warpgroups have the same queries and half of the values each. Shared memory
// holds a single step.
constexpr PipelineConfig WideConfig() {
  PipelineConfig config = ForwardConfig(kMaxGpuHeadDims, true);
  config.first_stages = config.second_stages = 1;
  config.slices = 2, config.max_second_dims = kMaxHopperValueDims;
  return config;
}

// TMA copies at least the 8 rows of its swizzle pattern at a time.
bool NeedsGathering(const Problem& problem) {
  return problem.key.has_bytes() || problem.rolls() || problem.pages.size % 8 != 0;
}

template <class T, class Pipeline>
__device__ void Attend(const AttentionPass& pass, const ForwardResults& results, Pipeline& pipeline,
                       const WorkTile& work, int warp_index) {
  const WarpTile<T, false, Pipeline::kIsGeneral> warp(pass, work, warp_index);
  OnlineSoftmax<T> softmax;
  Fragment<Pipeline::kSliceDims> sums = {};
  const int first_dim = pipeline.first_slice_dim();
  if (!pipeline.is_empty()) {
    Fragment<Pipeline::kStep> scores;
    Step step;
    bool is_last;
    const auto read_info = [&](const auto& state) {
      step = state.info().step;
      step.needs_mask = Uniform(step.needs_mask), is_last = Uniform(state.info().is_last);
    };
    const auto run_softmax = [&](const auto& state) {
      if (Pipeline::kGathers && pass.problem.key.scales) {
        scores.ForEach([&](float& score, int, int column) {
          score *= OfColumn(state.info().key_scales, column);
        });
      }
      state.ReleaseFirst();
      warp.ApplyScoreModAndMask(scores, step);
      softmax.Update(scores, pass.scoring.softmax_scale_log2);
      warp.ApplyDropout(scores, step);
      // This wait also keeps ptxas from moving the next wgmma wait above the exponentials.
      Pin(scores);
      if (!Pipeline::kSecondHasOneStage) state.AwaitSecond();
    };
    auto state = pipeline.NextState();
    state.AwaitFirst();
    pipeline.StartDotProducts(T{}, scores, 0, state.first());
    read_info(state);
    AwaitMatmuls<0>(scores);
    run_softmax(state);
    auto weights = PinRounded<T>(scores);
    while (!is_last) {
      const auto next = pipeline.NextState();
      next.AwaitFirst();
      pipeline.AwaitTurn();
      Pin(sums);
      pipeline.StartDotProducts(T{}, scores, 0, next.first());
      if (Pipeline::kSecondHasOneStage) state.AwaitSecond();
      StartAccumulating(sums, weights, state.second(), first_dim);
      pipeline.EndTurn();
      read_info(next);
      AwaitMatmuls<1>(scores);
      run_softmax(next);
      AwaitMatmuls<0>(sums, scores);
      state.ReleaseSecond();
      softmax.Rescale(sums);
      weights = PinRounded<T>(scores);
      state = next;
    }
    pipeline.ReleaseOuter();
    if (Pipeline::kSecondHasOneStage) state.AwaitSecond();
    if (const int keys = work.band.inner_end - step.origin;
        !Pipeline::kGathers && Uniform(keys < Pipeline::kStep))
      pipeline.ClearFrom(keys, state.second());
    StartAccumulating(sums, weights, state.second(), first_dim);
    AwaitMatmuls<0>(sums);
    state.ReleaseSecond();
  }
  warp.StoreResults(sums, softmax, results, first_dim);
}

template <class T, class Pipeline>
__global__ __launch_bounds__(Pipeline::kThreads, 1) void HopperForwardKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ TmaSources sources, const __grid_constant__ ForwardResults results) {
  Pipeline::template Run<T>(pass, scheduler, sources, nullptr,
                            [&](Pipeline& pipeline, const WorkTile& work, int warp) {
                              Attend<T>(pass, results, pipeline, work, warp);
                            });
}

template <class T, class Pipeline>
void Start(const Gpu& gpu, const AttentionPass& pass, const ForwardResults& results) {
  const Problem& problem = pass.problem;
  Pipeline::Start(gpu, HopperForwardKernel<T, Pipeline>, pass, {problem.query},
                  {problem.key, problem.value}, results);
}

}  // namespace

bool HasHopperForward(const Problem& problem) {
  return !HasWideHeads(problem) ||
         (problem.value.dims <= kMaxHopperValueDims && !NeedsGathering(problem));
}

void HopperForward(const Gpu& gpu, const AttentionPass& pass, const ForwardResults& results) {
  const Problem& problem = pass.problem;
  WithHalf(problem.query.type, [&]<class T>(T) {
    if (HasWideHeads(problem)) return Start<T, HopperPipeline<WideConfig()>>(gpu, pass, results);
    WithDims(problem, [&]<int kDims>() {
      if (NeedsGathering(problem))
        return Start<T, HopperPipeline<ForwardConfig(kDims, true, true)>>(gpu, pass, results);
      WithGenerality(pass, [&]<bool kIsGeneral>() {
        Start<T, HopperPipeline<ForwardConfig(kDims, kIsGeneral)>>(gpu, pass, results);
      });
    });
  });
}

}  // namespace jaxops::attention
