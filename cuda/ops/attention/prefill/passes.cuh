// The parameters and entry points of the tiled (FlashAttention) kernels, which come in a portable
// set and a Hopper set.
//
// In every pass, a block keeps one outer tile on chip and loops over the inner tiles. The forward
// pass and the query gradient have queries as the outer axis, and the key and value gradients have
// keys. A backward pass of these two kernels computes the scores twice, but no two blocks add to
// the same result. single_pass.cuh describes the faster one that long sequences take on Hopper.
#pragma once

#include "common/gpu/dispatch.cuh"
#include "common/gpu/launch.cuh"
#include "ops/attention/block_mask.h"
#include "ops/attention/prefill/tile_scheduler.h"
#include "ops/attention/softmax.cuh"

namespace jaxops::attention {

// A sequence of at most this many tokens is short: it fits in one step.
inline constexpr int kShortSequence = 64;

struct AttentionPass {
  Problem problem;
  Scoring scoring;
  BlockMask block_mask;
  int* counter;  // The atomic counter from which persistent kernels take their work tiles.
  bool counter_is_zero = false;
  PackedTiles packed_tiles;
  HeadList only_heads;  // If it is set, the Hopper kernels skip all others.

  AttentionPass(const Problem& problem, bool is_backward, Arena& scratch)
      : problem(problem),
        scoring(problem),
        block_mask(problem, is_backward, scratch),
        counter(scratch.take<int>(1)),
        packed_tiles(problem, scratch) {}

  // Whether the kernels need the code that the plainest calls are better off without.
  bool is_general() const {
    return scoring.has_score_mod || problem.dropout.present() || problem.new_mask.present();
  }
};

struct Gradients {
  Heads out, normalizers, d_log_sum_exp, d_out, d_query, d_key, d_value;
  BackwardStats* stats;  // (rows, query heads, queries)

  JAXOPS_HD BackwardStats& Stats(int row, int head, int query) const {
    return stats[(int64_t{row} * d_query.heads + head) * d_query.tokens +
                 Clamp(query, 0, d_query.tokens - 1)];
  }
};

int MaxSharedBytes(const Gpu&);  // Per block.

void PortableForward(const Gpu&, const AttentionPass&, const ForwardResults&);
void PortableQueryGradient(const Gpu&, const AttentionPass&, const Gradients&);
void PortableKeyValueGradient(const Gpu&, const AttentionPass&, const Gradients&);

// These need aligned heads and half-precision queries.
bool HasHopperForward(const Problem&);
void HopperForward(const Gpu&, const AttentionPass&, const ForwardResults&);
void HopperQueryGradient(const Gpu&, const AttentionPass&, const Gradients&);
void HopperKeyValueGradient(const Gpu&, const AttentionPass&, const Gradients&);

int64_t BiasGradientScratchBytes(const PairwiseArray& d_bias, const Problem&);
void BiasGradient(const Gpu&, const AttentionPass&, const Gradients&, const PairwiseArray& d_bias,
                  Arena);

JAXOPS_HD inline int MaxHeadDims(const Problem& problem) {
  return Max(problem.key.dims, problem.value.dims);
}

// An estimate of the mean number of steps that a tile of keys takes.
inline int64_t StepsPerKeyTile(const Problem& problem, int step) {
  const int64_t hidden = problem.right == 0 ? Min(problem.query.tokens, problem.keys) / 2 : 0;
  return problem.group() * CeilDiv(problem.query.tokens - hidden, step);
}

// Calls f<pass.is_general()>().
template <class F>
void WithGenerality(const AttentionPass& pass, F f) {
  pass.is_general() ? f.template operator()<true>() : f.template operator()<false>();
}

// Only the forward kernels take wide heads.
inline bool HasWideHeads(const Problem& problem) {
  return MaxHeadDims(problem) > kMaxGpuBackwardHeadDims;
}

// Calls f<dims>() with the smallest of the head sizes 64, 128 and 256 that fits the problem.
template <int kDims = 64, class F>
void WithDims(const Problem& problem, F f) {
  if (MaxHeadDims(problem) <= kDims) {
    f.template operator()<kDims>();
  } else if constexpr (kDims < kMaxGpuBackwardHeadDims) {
    WithDims<2 * kDims>(problem, f);
  } else {
    throw std::invalid_argument("no GPU attention kernel supports a head size of " +
                                std::to_string(MaxHeadDims(problem)));
  }
}

}  // namespace jaxops::attention
