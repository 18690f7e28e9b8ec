// What the Hopper backward kernels share, and the main loop of the two that run one after the
// other. Each warpgroup has 64 queries or 64 keys. While one turns scores into gradients, another
// uses the tensor cores.
#pragma once

#include "ops/attention/prefill/gradients.cuh"
#include "ops/attention/prefill/hopper_pipeline.cuh"

namespace jaxops::attention {

// Steps are as long as the registers allow, and the ring buffers are as deep as shared memory
// allows.
constexpr PipelineConfig BackwardConfig(int dims, bool keys_outer, bool is_general) {
  const int step = keys_outer || is_general || dims == 256 ? 64 : 128;
  PipelineConfig config{.keys_outer = keys_outer,
                        .is_general = is_general,
                        .dims = dims,
                        .warpgroups = 2,
                        .outer_tiles = 2,
                        .step = step,
                        .outer_stages = 1,
                        .first_stages = 3,
                        .second_stages = 2};
  if (dims == 64) {
    config.warpgroups = keys_outer && !is_general ? 3 : 2;
    config.outer_stages = 2, config.first_stages = config.second_stages = 4;
  } else if (dims == 128 && step == 64) {
    config.outer_stages = 2, config.second_stages = 3;
  } else if (dims == 256 && keys_outer) {
    config.slices = 2, config.first_stages = 2;
  } else if (dims == 256) {
    config.first_stages = 2, config.second_stages = 1;
  }
  return config;
}

// The statistics of a step's queries. Shared memory responds slowly while another warpgroup runs
// its matmuls, so some of them are loaded into registers early.
template <class Info>
class ColumnStats {
 public:
  __device__ void Load(const Info& info) {
    info_ = &info;
    has_large_max = Uniform(info.has_large_max);
#pragma unroll
    for (int i = 0; i < kPreloaded / 4; ++i) {
      offsets_[i] = OfColumn(info.offsets, i / 2 * 8 + i % 2);
      asm volatile("" : "+f"(offsets_[i]));
    }
  }

  __device__ float large_max(int column) const { return OfColumn(info_->large_maxes, column); }
  __device__ float delta(int column) const { return OfColumn(info_->deltas, column); }

  __device__ float offset(int column) const {
    return column < kPreloaded ? offsets_[column / 8 * 2 + column % 2]
                               : OfColumn(info_->offsets, column);
  }

  bool has_large_max;

 private:
  static constexpr int kPreloaded = 32;  // Preloading more columns would spill.

  const Info* info_;
  float offsets_[kPreloaded / 4];
};

// The main loop. The outer tiles are queries and d_out and the inner tiles are keys and values, or
// the reverse. begin() runs during the first matmuls, or alone if there are none. In each step,
// prepare(info) runs during the matmuls for the scores and dP. Then differentiate(state, step,
// scores, d_scores) returns a function that starts the matmuls that add to `sums`.
template <class T, class Pipeline, class Begin, class Prepare, class Differentiate, class... Sums>
__device__ void ForEachStep(Pipeline& pipeline, Begin begin, Prepare prepare,
                            Differentiate differentiate, Sums&... sums) {
  if (pipeline.is_empty()) return begin();
  Fragment<Pipeline::kStep> scores, d_scores;
  bool needs_mask, is_last;
  const auto finish_matmuls = [&](const auto& state) {
    needs_mask = Uniform(state.info().step.needs_mask), is_last = Uniform(state.info().is_last);
    prepare(state.info());
    AwaitMatmuls<0>(scores, d_scores);
  };
  const auto release = [](const auto& state) {
    state.ReleaseFirst();
    if (Pipeline::kKeysOuter) state.ReleaseSecond();
  };
  auto state = pipeline.NextState();
  state.AwaitFirst(), state.AwaitSecond();
  pipeline.StartDotProducts(T{}, scores, 0, state.first());
  pipeline.StartDotProducts(T{}, d_scores, 1, state.second());
  begin();
  finish_matmuls(state);
  for (;;) {
    if (is_last) pipeline.ReleaseOuter();
    if (!Pipeline::kKeysOuter) state.ReleaseSecond();
    const Step& published = state.info().step;
    const auto start_adding =
        differentiate(state, Step{published.head, published.begin, published.origin, needs_mask},
                      scores, d_scores);
    if (is_last) {
      start_adding();
      AwaitMatmuls<0>(sums...);
      return release(state);
    }
    const auto next = pipeline.NextState();
    next.AwaitFirst();
    if (!Pipeline::kSecondHasOneStage) next.AwaitSecond();
    pipeline.AwaitTurn();
    start_adding();
    pipeline.StartDotProducts(T{}, scores, 0, next.first());
    // With large heads, there are no registers for dP until the matmuls into `sums` have released
    // their operands.
    constexpr int kRegisters =
        sizeof...(sums) * (Pipeline::kSliceDims / 2 + Pipeline::kStep / 4) + Pipeline::kStep;
    constexpr bool kIsShortOfRegisters = kRegisters + 32 > Pipeline::kRegisters;
    if (kIsShortOfRegisters) AwaitMatmuls<1>(sums...);
    if (Pipeline::kSecondHasOneStage) next.AwaitSecond();
    pipeline.StartDotProducts(T{}, d_scores, 1, next.second());
    pipeline.EndTurn();
    if (!kIsShortOfRegisters) AwaitMatmuls<2>(sums...);
    release(state);
    finish_matmuls(next);
    state = next;
  }
}

}  // namespace jaxops::attention
