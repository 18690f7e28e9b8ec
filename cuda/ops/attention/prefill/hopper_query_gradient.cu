// The query gradient of the FlashAttention backward pass on Hopper, for half precision:
// dQ = scale * dS K, of shape (B, T, N, H). Each warpgroup has 64 queries and loops over the keys.
#include "ops/attention/prefill/hopper_backward.cuh"

namespace jaxops::attention {
namespace {

template <class T, class Pipeline>
__global__ __launch_bounds__(Pipeline::kThreads, 1) void HopperQueryGradientKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ TmaSources sources, const __grid_constant__ Gradients gradients) {
  Pipeline::template Run<T>(
      pass, scheduler, sources, &gradients,
      [&](Pipeline& pipeline, const WorkTile& work, int warp_index) {
        QueryGradients<T, Pipeline::kIsGeneral> warp(pass, work, warp_index, gradients);
        Fragment<Pipeline::kDims> d_query = {};
        const auto differentiate = [&](auto state, const Step& step, auto& scores, auto& d_scores) {
          warp.Differentiate(scores, d_scores, step);
          return [&d_query, state, rounded_d_scores = PinRounded<T>(d_scores)] {
            StartAccumulating(d_query, rounded_d_scores, state.first());
          };
        };
        ForEachStep<T>(
            pipeline, [&] { warp.ComputeStats(); }, [](const auto&) {}, differentiate, d_query);
        warp.Finish(d_query);
      });
}

}  // namespace

void HopperQueryGradient(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  WithHalf(problem.query.type, [&]<class T>(T) {
    WithDims(problem, [&]<int kDims>() {
      WithGenerality(pass, [&]<bool kIsGeneral>() {
        using Pipeline = HopperPipeline<BackwardConfig(kDims, false, kIsGeneral)>;
        Pipeline::Start(gpu, HopperQueryGradientKernel<T, Pipeline>, pass,
                        {problem.query, gradients.d_out}, {problem.key, problem.value}, gradients);
      });
    });
  });
}

}  // namespace jaxops::attention
