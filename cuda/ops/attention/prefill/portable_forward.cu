// The forward pass (FlashAttention-2) with mma.sync, for every GPU, dtype and layout. It computes
// the (B, T, N, V) output. Each warp has 16 queries of one head.
#include "ops/attention/prefill/portable_pipeline.cuh"
#include "ops/attention/prefill/warp_tile.cuh"

namespace jaxops::attention {
namespace {

// The registers fit an accumulator of this many dimensions. Wider values take several blocks, which
// each compute the scores.
constexpr int kMaxSliceDims = 256;

template <class T, int kDims>
using Pipeline = PortablePipeline<T, kDims, 1, false, Min(kDims, kMaxSliceDims)>;

template <class T, int kDims>
constexpr int kResidentBlocks = kDims * sizeof(T) <= 128 ? 3 : 2;

// Half precision holds 8-bit keys exactly, but not their products with the scales.
template <int kColumns>
__device__ void ApplyKeyScales(Fragment<kColumns>& scores, const Problem& problem,
                               const WorkTile& work, const Step& step) {
  float lane_scales[CeilDiv(kColumns, kWarp)];
#pragma unroll
  for (int i = 0; i < CeilDiv(kColumns, kWarp); ++i) {
    const int position = Min(step.origin + i * kWarp + Lane(), work.band.inner_end - 1);
    const StoredHead key =
        StoredHead::At(problem.Locate(false, work.row, position), work.head / problem.group());
    lane_scales[i] = key.elements ? *key.scale : 0;
  }
  scores.ForEach([&](float& score, int, int column) {
    score *=
        __shfl_sync(kAllLanes, lane_scales[column / kWarp], FirstFragmentColumn() + column % kWarp);
  });
}

// Keys that are not plain need kIsGeneral too.
template <class T, int kDims, bool kIsGeneral>
__global__ void __launch_bounds__(kPortableThreads, kResidentBlocks<T, kDims>)
    PortableForwardKernel(const __grid_constant__ AttentionPass pass,
                          const __grid_constant__ TileScheduler scheduler,
                          const __grid_constant__ ForwardResults results) {
  const Problem& problem = pass.problem;
  const int slices = kDims > kMaxSliceDims ? CeilDiv(problem.value.dims, kMaxSliceDims) : 1;
  const int index = blockIdx.x / slices, first_dim = blockIdx.x % slices * kMaxSliceDims;
  if (index >= scheduler.work_tiles()) return;
  const WorkTile work = scheduler.Locate(problem, index);
  const WarpTile<T, false, kIsGeneral> warp(pass, work, threadIdx.x / kWarp);
  const Pipeline<T, kDims> pipeline(pass, work);
  OnlineSoftmax<T> softmax;
  Fragment<Min(kDims, kMaxSliceDims)> sums = {};
  pipeline.FetchOuter(0, problem.query);
  pipeline.template Run<kIsGeneral>(
      problem.key, problem.value,
      [&](const Step& step, auto keys, auto values) {
        Fragment<Pipeline<T, kDims>::kStep> scores = {};
        AddDotProducts(scores, pipeline.outer(0), keys);
        if (kIsGeneral && problem.key.scales) ApplyKeyScales(scores, problem, work, step);
        warp.ApplyScoreModAndMask(scores, step);
        softmax.Update(scores, pass.scoring.softmax_scale_log2);
        softmax.Rescale(sums);
        warp.ApplyDropout(scores, step);
        AddWeightedRows<T>(sums, scores, values);
      },
      first_dim);
  warp.StoreResults(sums, softmax, results, first_dim);
}

}  // namespace

void PortableForward(const Gpu& gpu, const AttentionPass& pass, const ForwardResults& results) {
  WithFloat(pass.problem.query.type, [&]<class T>(T) {
    const auto launch = [&]<int kDims>() {
      auto [grid, scheduler] = Pipeline<T, kDims>::Plan(gpu, pass);
      grid.blocks *= CeilDiv(pass.problem.value.dims, kMaxSliceDims);
      // Large heads are rare, and each kernel adds to the build.
      constexpr bool kHasOneKernel = kDims > 128;
      auto kernel = PortableForwardKernel<T, kDims, true>;
      if (!pass.is_general() && pass.problem.has_plain_keys())
        kernel = PortableForwardKernel<T, kDims, kHasOneKernel>;
      Launch(gpu, grid, kernel, pass, scheduler, results);
    };
    HasWideHeads(pass.problem) ? launch.template operator()<kMaxGpuHeadDims>()
                               : WithDims(pass.problem, launch);
  });
}

}  // namespace jaxops::attention
