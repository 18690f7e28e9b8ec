// The key and value gradients of the FlashAttention backward pass with mma.sync, for every GPU and
// dtype: dK = scale * dS^T Q and dV = P^T d_out, of shapes (B, S, K, H) and (B, S, K, V). Each warp
// has 16 keys and loops over the queries of their GQA group.
#include "ops/attention/prefill/gradients.cuh"
#include "ops/attention/prefill/portable_pipeline.cuh"

namespace jaxops::attention {
namespace {

template <class T, int kDims>
using Pipeline = PortablePipeline<T, kDims, 2, true>;

// The statistics of a step's queries, read directly from global memory.
struct ColumnStats {
  static constexpr bool has_large_max = true;

  const Gradients& gradients;
  int row;
  const Step& step;

  __device__ const BackwardStats& Of(int column) const {
    return gradients.Stats(row, step.head, step.origin + FirstFragmentColumn() + column);
  }

  __device__ float large_max(int column) const { return Of(column).exponent.large_max; }
  __device__ float offset(int column) const { return Of(column).exponent.offset; }
  __device__ float delta(int column) const { return Of(column).delta; }
};

// The registers fit two accumulators of this many dimensions. Larger heads take several blocks.
constexpr int kMaxSliceDims = 128;

template <class T, int kDims>
__global__ __launch_bounds__(kPortableThreads) void PortableKeyValueGradientKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ Gradients gradients) {
  constexpr int kSliceDims = Min(kDims, kMaxSliceDims), kSlices = kDims / kSliceDims;
  const Problem& problem = pass.problem;
  const WorkTile work = scheduler.Locate(problem, blockIdx.x / kSlices);
  const int first_dim = blockIdx.x % kSlices * kSliceDims;
  const KeyValueGradients<T> warp(pass, work, threadIdx.x / kWarp);
  const Pipeline<T, kDims> pipeline(pass, work);
  pipeline.FetchOuter(0, problem.key);
  pipeline.FetchOuter(1, problem.value);
  Fragment<kSliceDims> d_key = {}, d_value = {};
  pipeline.Run(problem.query, gradients.d_out, [&](const Step& step, auto queries, auto d_outs) {
    Fragment<Pipeline<T, kDims>::kStep> scores = {}, d_scores = {};
    AddDotProducts<true>(scores, pipeline.outer(0), queries);
    AddDotProducts(d_scores, pipeline.outer(1), d_outs);
    warp.Differentiate(scores, d_scores, step, ColumnStats{gradients, work.row, step});
    AddWeightedRows<T>(d_value, scores, d_outs, first_dim);
    AddWeightedRows<T>(d_key, d_scores, queries, first_dim);
  });
  warp.Finish(d_key, d_value, gradients, first_dim);
}

}  // namespace

void PortableKeyValueGradient(const Gpu& gpu, const AttentionPass& pass,
                              const Gradients& gradients) {
  WithFloat(pass.problem.query.type, [&]<class T>(T) {
    WithDims(pass.problem, [&]<int kDims>() {
      auto [grid, scheduler] = Pipeline<T, kDims>::Plan(gpu, pass);
      grid.blocks *= CeilDiv(kDims, kMaxSliceDims);
      Launch(gpu, grid, PortableKeyValueGradientKernel<T, kDims>, pass, scheduler, gradients);
    });
  });
}

}  // namespace jaxops::attention
