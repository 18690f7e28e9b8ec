// What the backward pass reads of one query, and the statistics that it derives from that.
#pragma once

#include "common/divider.h"
#include "ops/attention/prefill/passes.cuh"

namespace jaxops::attention {

struct BackwardQuery {
  const Gradients& gradients;
  int row, token, head;

  template <class T>
  __device__ T* In(const Heads& array) const {
    return reinterpret_cast<T*>(array.At(array.Slot(row, token), head));
  }

  __device__ BackwardStats& stats() const { return gradients.Stats(row, head, token); }
  __device__ float row_max() const { return In<float>(gradients.normalizers)[0]; }
  __device__ float log2_sum() const { return In<float>(gradients.normalizers)[1]; }
  __device__ bool sees_a_key() const { return log2_sum() != Infinity(); }

  __device__ float d_log_sum_exp() const {
    return gradients.d_log_sum_exp.data ? *In<float>(gradients.d_log_sum_exp) : 0;
  }

  // The query must see a key.
  __device__ float SinkWeight(const AttentionPass& pass) const {
    if (!pass.problem.sinks.data) return 0;
    return Exp2(SinkExponent(SinkOf(pass.problem, row, head), row_max(), pass.scoring) -
                log2_sum());
  }

  // Brings what ComputeStats reads into the L2 cache, but for d_out, which is being loaded anyway.
  __device__ void Prefetch() const {
    PrefetchToL2(In<char>(gradients.normalizers));
    for (int byte = 0; byte < gradients.out.head_bytes(); byte += 128)
      PrefetchToL2(In<char>(gradients.out) + byte);
  }

  // A quad calls this together with the rest of its warp.
  template <class T>
  __device__ BackwardStats ComputeStats(const AttentionPass& pass) const {
    const float largest = row_max(), log_sum = log2_sum(), d_lse = d_log_sum_exp();
    const float delta = GroupSum(PartialDot<T>(), kQuad) - d_lse;
    if (log_sum == Infinity()) return {.exponent = {0, Infinity()}, .delta = 0, .d_score_sum = 0};
    const Exponent exponent = Exponent::From<T>(largest, pass.scoring.softmax_scale_log2);
    return {{exponent.large_max, exponent.offset + log_sum},
            delta,
            d_lse + ScaleOrClear(delta, SinkWeight(pass))};
  }

 private:
  // This lane's share of out . d_out.
  template <class T>
  __device__ float PartialDot() const {
    constexpr int kCount = 16 / sizeof(T), kAtOnce = 4;
    using Packed = Vector<T, kCount>;
    const Heads &out = gradients.out, &d_out = gradients.d_out;
    const T *x = In<T>(out), *y = In<T>(d_out);
    float sum = 0;
    if (!out.is_aligned() || !d_out.is_aligned()) {
#pragma unroll 1
      for (int i = Lane() % kQuad; i < out.dims; i += kQuad) sum += Widen(x[i]) * Widen(y[i]);
      return sum;
    }
#pragma unroll 1
    for (int first = Lane() % kQuad * kCount; first < out.dims; first += kAtOnce * kQuad * kCount) {
      uint4 u[kAtOnce] = {}, v[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const int dim = first + i * kQuad * kCount; dim < out.dims) {
          u[i] = __ldg(reinterpret_cast<const uint4*>(x + dim));
          v[i] = __ldg(reinterpret_cast<const uint4*>(y + dim));
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto a = BitCast<Packed>(u[i]), b = BitCast<Packed>(v[i]);
        float part = 0;
#pragma unroll
        for (int j = 0; j < kCount; ++j) part += Widen(a.at[j]) * Widen(b.at[j]);
        sum += part;
      }
    }
    return sum;
  }
};

// Numbers the queries as the results do.
struct QueryNumbering {
  Divider heads, tokens;

  explicit QueryNumbering(const Problem& problem)
      : heads(problem.query.heads), tokens(problem.query.tokens) {}

  __device__ BackwardQuery At(const Gradients& gradients, int64_t index) const {
    const auto [slot, head] = heads.Divide(index);
    const auto [row, token] = tokens.Divide(slot);
    return {gradients, static_cast<int>(row), static_cast<int>(token), static_cast<int>(head)};
  }
};

}  // namespace jaxops::attention
