// One warp's share of the backward pass. With P the softmax weights and dP = d_out . value their
// gradients, the gradients of the scores are
//   dS = P * (dP - delta),   delta = sum(P * dP) - d_log_sum_exp.
// Dropout multiplies dP, and the P that gives the values' gradient, by 0 or its keep_scale.
#pragma once

#include "ops/attention/prefill/backward_query.cuh"
#include "ops/attention/prefill/dominant_key.cuh"
#include "ops/attention/prefill/warp_tile.cuh"

namespace jaxops::attention {

template <class T, bool kIsGeneral = true>
class KeyValueGradients : public WarpTile<T, true, kIsGeneral> {
 public:
  using WarpTile<T, true, kIsGeneral>::WarpTile;

  // Turns `scores` from dot products into P, and `d_scores` from dP into the gradients of the
  // scaled dot products. `stats` gives the members of each column's BackwardStats.
  // inspect(P) sees the weights before dropout.
  template <int kColumns, class Stats, class... Inspect>
  __device__ void Differentiate(Fragment<kColumns>& scores, Fragment<kColumns>& d_scores,
                                const Step& step, const Stats& stats, Inspect... inspect) const {
    static_assert(Fragment<kColumns>::kSize <= 32);
    uint32_t kept = 0;
    if (this->has_dropout()) {
      this->template ForEachDropoutDraw<kColumns>(step, [&](int i, bool keeps) {
        d_scores.at[i] *= keeps ? this->pass_.scoring.keep_scale : 0;
        if (keeps) kept |= 1u << i;
      });
    }
    // There are no registers to keep the softcap's derivative, so it is applied at once, and delta
    // must be subtracted before that.
    if (kIsGeneral)
      d_scores.ForEach([&](float& d_score, int, int column) { d_score -= stats.delta(column); });
    this->ApplyScoreModAndMask(
        scores, step, [&](int i, float cap_derivative) { d_scores.at[i] *= cap_derivative; });
    if (stats.has_large_max)
      scores.ForEach([&](float& score, int, int column) { score -= stats.large_max(column); });
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int column = scores.Column(i);
      scores.at[i] =
          Exp2(fmaf(scores.at[i], this->pass_.scoring.softmax_scale_log2, -stats.offset(column)));
      d_scores.at[i] =
          (kIsGeneral ? d_scores.at[i] : d_scores.at[i] - stats.delta(column)) * scores.at[i];
    }
    (inspect(scores), ...);
    if (!this->has_dropout()) return;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores.at[i] = kept & 1u << i ? scores.at[i] : 0;
  }

  template <int kDims>
  __device__ void Finish(Fragment<kDims>& d_key, Fragment<kDims>& d_value,
                         const Gradients& gradients, int first_dim) const {
    this->StoreGradient(d_key, this->pass_.scoring.scale, gradients.d_key, first_dim);
    this->StoreGradient(d_value, this->pass_.scoring.keep_scale, gradients.d_value, first_dim);
  }
};

// This pass removes the error of delta from the dominant key's term at the end, and stores the
// corrected delta for the later passes.
template <class T, bool kIsGeneral = true>
class QueryGradients : public WarpTile<T, false, kIsGeneral> {
 public:
  __device__ QueryGradients(const AttentionPass& pass, const WorkTile& work, int warp,
                            const Gradients& gradients)
      : WarpTile<T, false, kIsGeneral>(pass, work, warp), gradients_(gradients) {}

  // One of these two comes first. The pass of the query gradient computes the statistics, and later
  // passes load them.
  __device__ void ComputeStats() {
    bool may_have_dominant_key = false;
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const BackwardQuery query = QueryOf(thread_row);
      const BackwardStats stats = query.ComputeStats<T>(this->pass_);
      if (Writes(thread_row)) query.stats() = stats;
      Keep(thread_row, stats);
      // No unnormalized weight of the forward pass exceeded 2^kRescaleThreshold, so a sum of twice
      // that rules out a dominant key.
      may_have_dominant_key |= this->exists(thread_row) && query.log2_sum() < kRescaleThreshold + 1;
    }
    may_have_dominant_key_ = kIsHalf<T> && __any_sync(kAllLanes, may_have_dominant_key);
  }

  __device__ void LoadStats() { Keep(0, QueryOf(0).stats()), Keep(1, QueryOf(1).stats()); }

  // Like KeyValueGradients::Differentiate. With kForBias, the softcap's derivative is left out,
  // since the bias is added after the softcap.
  template <bool kForBias = false, int kColumns>
  __device__ void Differentiate(Fragment<kColumns>& scores, Fragment<kColumns>& d_scores,
                                const Step& step) {
    if (this->has_dropout()) {
      this->template ForEachDropoutDraw<kColumns>(step, [&](int i, bool keeps) {
        d_scores.at[i] *= keeps ? this->pass_.scoring.keep_scale : 0;
      });
    }
    Fragment<kColumns> cap_derivative;
    cap_derivative.ForEach([](float& x, int, int) { x = 1; });
    this->ApplyScoreModAndMask(scores, step, [&](int i, float derivative) {
      cap_derivative.at[i] = kForBias ? 1 : derivative;
    });
    if (has_large_max_)
      scores.ForEach([&](float& score, int thread_row, int) {
        score -= stats_[thread_row].exponent.large_max;
      });
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const BackwardStats& stats = stats_[scores.ThreadRow(i)];
      scores.at[i] =
          Exp2(fmaf(scores.at[i], this->pass_.scoring.softmax_scale_log2, -stats.exponent.offset));
      d_scores.at[i] = (d_scores.at[i] - stats.delta) * scores.at[i];
      d_score_sums_[scores.ThreadRow(i)] += d_scores.at[i];
      d_scores.at[i] *= cap_derivative.at[i], scores.at[i] *= cap_derivative.at[i];
    }
    if (!kForBias && may_have_dominant_key_) FindDominantKeys(scores, step);
  }

  template <int kDims>
  __device__ void Finish(Fragment<kDims>& d_query) const {
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const float error = GroupSum(d_score_sums_[thread_row], kQuad);
      const DominantKey dominant{GroupSum(dominant_keys_[thread_row].key, kQuad),
                                 GroupSum(dominant_keys_[thread_row].weight, kQuad)};
      if (!this->exists(thread_row)) continue;
      if (Writes(thread_row)) QueryOf(thread_row).stats().delta = stats_[thread_row].delta + error;
      if (kIsHalf<T> && dominant.exists()) {
        AddKey<T>(d_query, thread_row, this->pass_.problem, this->work_, dominant.key,
                  -error * dominant.weight);
      }
    }
    this->StoreGradient(d_query, this->pass_.scoring.scale, gradients_.d_query);
  }

 private:
  // Positions past the end repeat the last query, and write nothing.
  __device__ BackwardQuery QueryOf(int thread_row) const {
    return {gradients_, this->work_.row,
            Min(this->position(thread_row), gradients_.d_query.tokens - 1), this->work_.head};
  }

  __device__ bool Writes(int thread_row) const {
    return FirstFragmentColumn() == 0 && this->position(thread_row) < gradients_.d_query.tokens;
  }

  // The sum of dS starts at minus what it must come to, and so ends as the error of delta.
  __device__ void Keep(int thread_row, const BackwardStats& stats) {
    stats_[thread_row] = stats;
    d_score_sums_[thread_row] = FirstFragmentColumn() == 0 ? -stats.d_score_sum : 0;
    has_large_max_ |= __any_sync(kAllLanes, stats.exponent.has_large_max());
  }

  template <int kColumns>
  __device__ void FindDominantKeys(Fragment<kColumns>& weights, const Step& step) {
    if (!HasDominantWeight(weights)) return;
    const int first = step.origin + FirstFragmentColumn();
    weights.ForEach([&](float weight, int thread_row, int column) {
      if (weight > kDominantWeight) dominant_keys_[thread_row] = {first + column, weight};
    });
  }

  const Gradients& gradients_;
  BackwardStats stats_[2];
  bool has_large_max_ = false, may_have_dominant_key_ = false;  // For any of the warp's queries.
  float d_score_sums_[2] = {};
  DominantKey dominant_keys_[2] = {};  // The other lanes of the quad hold zeros.
};

}  // namespace jaxops::attention
