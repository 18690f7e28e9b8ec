// The online softmax, which takes rows of scores one fragment at a time, and the per-query
// statistics of the backward pass. NVRTC can compile this header.
#pragma once

#include "ops/attention/scores.cuh"

namespace jaxops::attention {

// The weights of a query are 2^((score - row_max) * softmax_scale_log2) / sum.
struct alignas(8) SoftmaxStats {
  float row_max, sum;

  // The value to subtract from the scores. If no key is visible, any finite number will do.
  __device__ float finite_max() const { return row_max == -Infinity() ? 0 : row_max; }

  __device__ float inverse() const { return sum == 0 ? 0 : __fdividef(1, sum); }
};

// The logit of a head's sink, or -inf if there is none.
__device__ inline float SinkOf(const Problem& problem, int row, int head) {
  const Heads& sinks = problem.sinks;
  float sink = -Infinity();
  if (sinks.data) {
    WithElements(sinks.type, sinks.At(sinks.Slot(problem.ElementOf(row), 0), head),
                 [&](auto* element) { sink = Widen(*element); });
  }
  return sink;
}

// The binary logarithm of a sink's unnormalized weight.
__device__ inline float SinkExponent(float sink, float row_max, const Scoring& scoring) {
  return fmaf(-row_max, scoring.softmax_scale_log2, sink * kLog2E);
}

// A query's finished softmax, with the sink.
class Normalizer {
 public:
  __device__ Normalizer(SoftmaxStats stats, float sink, const Scoring& scoring)
      : stats_(stats),
        sink_(sink),
        sink_exponent_(SinkExponent(sink, stats.finite_max(), scoring)) {}

  __device__ float inverse() const { return stats_.sum == 0 ? 0 : __fdividef(1, total()); }

  // `query` is a flat index into (rows, tokens, heads).
  __device__ void Store(const ForwardResults& results, int64_t query,
                        const Scoring& scoring) const {
    // The keys' weights then round to nothing, and the sink's may overflow.
    const bool sink_dominates = sink_exponent_ > 100 && stats_.sum == stats_.sum;
    if (results.log_sum_exp) {
      static_cast<float*>(results.log_sum_exp)[query] =
          stats_.sum == 0 || sink_dominates
              ? sink_
              : fmaf(stats_.finite_max(), scoring.softmax_scale, logf(total()));
    }
    if (results.normalizers) {
      float* normalizers = static_cast<float*>(results.normalizers) + 2 * query;
      normalizers[0] = stats_.finite_max();
      normalizers[1] = stats_.sum == 0  ? Infinity()
                       : sink_dominates ? sink_exponent_
                                        : log2f(total());
    }
  }

 private:
  __device__ float total() const { return stats_.sum + Exp2(sink_exponent_); }

  SoftmaxStats stats_;
  float sink_, sink_exponent_;
};

// A weight is 2^((score - large_max) * softmax_scale_log2 - offset). Usually the row maximum is
// folded into `offset`, which saves a subtraction per score. A large maximum would lose too much to
// rounding there, so it goes in `large_max` and is subtracted first. float32 always does that.
struct Exponent {
  float large_max, offset;

  template <class T>
  __device__ static Exponent From(float row_max, float softmax_scale_log2) {
    const float offset = row_max * softmax_scale_log2;
    return kIsHalf<T> && fabsf(offset) < 256 ? Exponent{0, offset} : Exponent{row_max, 0};
  }

  __device__ bool has_large_max() const { return large_max != 0; }
};

inline constexpr float kRescaleThreshold = 3;

// Online softmax with lazy rescaling. A row's stored maximum may lag behind its true maximum by
// kRescaleThreshold powers of two. Most steps then change no maximum, so they need neither a
// reduction across lanes nor a rescaling of the accumulators.
template <class T>
class OnlineSoftmax {
 public:
  // Turns scores into unnormalized weights. The caller must then Rescale its accumulator.
  template <int kColumns>
  __device__ void Update(Fragment<kColumns>& scores, float softmax_scale_log2) {
    // Two chains per row, because each fmaxf has to wait for the previous one.
    float partial_max[2][2] = {{scores.at[0], scores.at[1]}, {scores.at[2], scores.at[3]}};
    scores.ForEach([&](float score, int thread_row, int column) {
      if (column > 1)
        partial_max[thread_row][column % 2] = fmaxf(partial_max[thread_row][column % 2], score);
    });
    const float thread_max[] = {fmaxf(partial_max[0][0], partial_max[0][1]),
                                fmaxf(partial_max[1][0], partial_max[1][1])};
    const auto exceeds_threshold = [&](float score, int thread_row) {
      return (score - stats_[thread_row].row_max) * softmax_scale_log2 > kRescaleThreshold;
    };
    const auto exponent = [&](int thread_row) {
      return Exponent::From<T>(stats_[thread_row].finite_max(), softmax_scale_log2);
    };
    needs_rescale_ = __any_sync(
        kAllLanes, exceeds_threshold(thread_max[0], 0) || exceeds_threshold(thread_max[1], 1));
    if (needs_rescale_) {
#pragma unroll
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        const float new_max = GroupMax(thread_max[thread_row], kQuad);
        rescale_factors_[thread_row] = 1;
        if (exceeds_threshold(new_max, thread_row)) {
          rescale_factors_[thread_row] =
              Exp2((stats_[thread_row].row_max - new_max) * softmax_scale_log2);
          stats_[thread_row] = {new_max, stats_[thread_row].sum * rescale_factors_[thread_row]};
          offsets_[thread_row] = exponent(thread_row).offset;
        }
      }
      has_large_max_ =
          __any_sync(kAllLanes, exponent(0).has_large_max() || exponent(1).has_large_max());
    }
    if (has_large_max_) {
      const float large_maxes[] = {exponent(0).large_max, exponent(1).large_max};
      scores.ForEach([&](float& score, int thread_row, int) { score -= large_maxes[thread_row]; });
    }
    float sums[2] = {};
    scores.ForEach([&](float& score, int thread_row, int) {
      score = Exp2(fmaf(score, softmax_scale_log2, -offsets_[thread_row]));
      sums[thread_row] += score;
    });
    stats_[0].sum += sums[0], stats_[1].sum += sums[1];
  }

  template <int kDims>
  __device__ void Rescale(Fragment<kDims>& accumulator) const {
    if (needs_rescale_)
      accumulator.ForEach(
          [&](float& x, int thread_row, int) { x *= rescale_factors_[thread_row]; });
  }

  // The whole warp must call this.
  __device__ SoftmaxStats stats(int thread_row) const {
    return {stats_[thread_row].row_max, GroupSum(stats_[thread_row].sum, kQuad)};
  }

 private:
  // The sums include only this thread's columns.
  SoftmaxStats stats_[2] = {{-Infinity(), 0}, {-Infinity(), 0}};
  float offsets_[2] = {}, rescale_factors_[2] = {};
  bool needs_rescale_ = false, has_large_max_ = false;
};

// A factor of 0 gives 0, even if x is NaN.
__device__ inline float ScaleOrClear(float x, float factor) { return factor == 0 ? 0 : x * factor; }

// What the backward pass needs to know about one query.
struct alignas(16) BackwardStats {
  Exponent exponent;  // Gives normalized weights.
  float delta;        // The sum of P * dP over the keys, minus d_log_sum_exp.
  float d_score_sum;  // What the dS of the keys must add up to: d_log_sum_exp minus the dS of the
                      // sink.
};

}  // namespace jaxops::attention
