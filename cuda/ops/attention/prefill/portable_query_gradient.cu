// The query gradient of the FlashAttention backward pass with mma.sync, for every GPU and dtype:
// dQ = scale * dS K, of shape (B, T, N, H). Each warp has 16 queries and loops over the keys.
#include "ops/attention/prefill/gradients.cuh"
#include "ops/attention/prefill/portable_pipeline.cuh"

namespace jaxops::attention {
namespace {

template <class T, int kDims>
using Pipeline = PortablePipeline<T, kDims, 2, false>;

template <class T, int kDims>
__global__ __launch_bounds__(kPortableThreads) void PortableQueryGradientKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ Gradients gradients) {
  const Problem& problem = pass.problem;
  const WorkTile work = scheduler.Locate(problem, blockIdx.x);
  QueryGradients<T> warp(pass, work, threadIdx.x / kWarp, gradients);
  const Pipeline<T, kDims> pipeline(pass, work);
  pipeline.FetchOuter(0, problem.query);
  pipeline.FetchOuter(1, gradients.d_out);
  warp.ComputeStats();
  Fragment<kDims> d_query = {};
  pipeline.Run(problem.key, problem.value, [&](const Step& step, auto keys, auto values) {
    Fragment<Pipeline<T, kDims>::kStep> scores = {}, d_scores = {};
    AddDotProducts(scores, pipeline.outer(0), keys);
    AddDotProducts(d_scores, pipeline.outer(1), values);
    warp.Differentiate(scores, d_scores, step);
    AddWeightedRows<T>(d_query, d_scores, keys);
  });
  warp.Finish(d_query);
}

}  // namespace

void PortableQueryGradient(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients) {
  WithFloat(pass.problem.query.type, [&]<class T>(T) {
    WithDims(pass.problem, [&]<int kDims>() {
      const auto [grid, scheduler] = Pipeline<T, kDims>::Plan(gpu, pass);
      Launch(gpu, grid, PortableQueryGradientKernel<T, kDims>, pass, scheduler, gradients);
    });
  });
}

}  // namespace jaxops::attention
