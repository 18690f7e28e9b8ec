// The key and value gradients of the FlashAttention backward pass on Hopper, for half precision:
// dK = scale * dS^T Q and dV = P^T d_out, of shapes (B, S, K, H) and (B, S, K, V). Each warpgroup
// has 64 keys and loops over the queries of their GQA group.
#include "ops/attention/prefill/hopper_backward.cuh"

namespace jaxops::attention {
namespace {

template <class T, class Pipeline>
__global__ __launch_bounds__(Pipeline::kThreads, 1) void HopperKeyValueGradientKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ TmaSources sources, const __grid_constant__ Gradients gradients) {
  Pipeline::template Run<T>(
      pass, scheduler, sources, &gradients,
      [&](Pipeline& pipeline, const WorkTile& work, int warp_index) {
        const KeyValueGradients<T, Pipeline::kIsGeneral> warp(pass, work, warp_index);
        Fragment<Pipeline::kSliceDims> d_key = {}, d_value = {};
        const int first_dim = pipeline.first_slice_dim();
        ColumnStats<typename Pipeline::Memory::Info> stats;
        const auto differentiate = [&](auto state, const Step& step, auto& scores, auto& d_scores) {
          warp.Differentiate(scores, d_scores, step, stats);
          return [&d_key, &d_value, first_dim, state, weights = PinRounded<T>(scores),
                  rounded_d_scores = PinRounded<T>(d_scores)] {
            StartAccumulating(d_value, weights, state.second(), first_dim);
            StartAccumulating(d_key, rounded_d_scores, state.first(), first_dim);
          };
        };
        ForEachStep<T>(
            pipeline, [] {}, [&](const auto& info) { stats.Load(info); }, differentiate, d_key,
            d_value);
        warp.Finish(d_key, d_value, gradients, first_dim);
      });
}

}  // namespace

void HopperKeyValueGradient(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  WithHalf(problem.query.type, [&]<class T>(T) {
    WithDims(problem, [&]<int kDims>() {
      WithGenerality(pass, [&]<bool kIsGeneral>() {
        using Pipeline = HopperPipeline<BackwardConfig(kDims, true, kIsGeneral)>;
        Pipeline::Start(gpu, HopperKeyValueGradientKernel<T, Pipeline>, pass,
                        {problem.key, problem.value}, {problem.query, gradients.d_out}, gradients);
      });
    });
  });
}

}  // namespace jaxops::attention
