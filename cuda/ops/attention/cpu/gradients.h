// Recomputes the softmax weights P of a pair of tiles from what the forward pass saved, and
// computes the gradients of the scores:
//
//   dP = d_out . value,   dS = P * (dP - delta),   delta = d_out . out - d_log_sum_exp.
//
// Dropout multiplies dP, and the P that weighs the values, by its mask. A sink is a key whose value
// is zero. A half-precision `out` is too inexact for that, so a separate pass first corrects delta.
#pragma once

#include "common/cpu/exponentials.h"
#include "common/device.h"
#include "ops/attention/cpu/dropout_mask.h"
#include "ops/attention/cpu/tiles.h"

namespace jaxops::attention {

// Enough to amortize reading a query tile.
inline constexpr int kBlockKeys = 4 * kTileKeys;

struct BackwardProblem {
  Problem problem;
  Heads out, normalizers, d_out;
  Heads d_log_sum_exp;  // Its data is null if it is absent.
  float* corrections;   // (rows, T, N), to be added to delta. It may be null.
};

void BiasGradient(const Cpu&, const BackwardProblem&, const PairwiseArray& d_bias);

template <class T>
class ScoreGradients {
 public:
  explicit ScoreGradients(const BackwardProblem& backward)
      : backward_(backward),
        dims_(backward.out.dims),
        scorer_(backward.problem),
        dropout_(backward.problem.dropout),
        out_(dims_, QueryTiling(backward.problem).lanes()),
        d_out_(dims_, QueryTiling(backward.problem).lanes()),
        d_scores_(MaxTileKeys(backward.problem), QueryTiling(backward.problem).lanes()) {}

  const Matrix<T>& keys() const { return scorer_.keys; }       // (keys, H)
  const Matrix<T>& weights() const { return scorer_.scores; }  // (keys, lanes)
  const Matrix<T>& d_scores() const { return d_scores_; }      // (keys, lanes)

  bool SeesNoKey(int lane) const { return log_sums_[lane] == -kInfinity<T>; }

  // The tile must lie within the row's length.
  void SetQueries(const QueryTile& tile) {
    lanes_ = tile.lanes();
    scorer_.SetQueries(tile);
    dropout_.SetQueries(tile);
    PerLane<T> corrections = {};
    tile.ForEachQuery([&](int lane, int token, int head) {
      const auto read = [&](const Heads& heads, T* to, int64_t stride) {
        ReadHead(heads, tile.row, token, head, to, stride);
      };
      read(backward_.out, out_[0] + lane, out_.stride());
      read(backward_.d_out, d_out_[0] + lane, d_out_.stride());
      if (backward_.d_log_sum_exp.data) read(backward_.d_log_sum_exp, &d_log_sum_exp_[lane], 1);
      if (backward_.corrections)
        corrections[lane] = backward_.corrections[Index(tile, token, head)];
      T normalizers[2];
      read(backward_.normalizers, normalizers, 1);
      row_max_[lane] = normalizers[0], log_sums_[lane] = normalizers[1];
    });
    // This sums in the same order as dP, so that the two cancel if one key has all the weight.
    WithLanes<T>(lanes_, [&](int width) {
      deltas_ = {};
      for (int dim = 0; dim < dims_; ++dim) {
        const T *out = out_[dim], *d_out = d_out_[dim];
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) deltas_[lane] += out[lane] * d_out[lane];
      }
      for (int lane = 0; lane < width; ++lane)
        deltas_[lane] += corrections[lane] - d_log_sum_exp_[lane];
    });
  }

  // Fills the three matrices, or returns false if all pairs are hidden.
  bool Compute(Range keys) {
    if (!scorer_.Score(keys)) return false;
    MatrixProduct<T>{.left = scorer_.values.view(),
                     .right = d_out_.view(),
                     .rows = keys.size(),
                     .depth = dims_,
                     .columns = lanes_}
        .WriteTo(d_scores_.view());
    dropout_.Apply(keys, d_scores_);
    WithLanes<T>(lanes_, [&](int width) {
      for (int key = 0; key < keys.size(); ++key) {
        T *score = scorer_.scores[key], *d_score = d_scores_[key];
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) {
          const bool hidden = score[lane] == -kInfinity<T>;
          const T weight = ExpOfNegative(score[lane] - row_max_[lane] - log_sums_[lane]);
          const T gradient = weight * (d_score[lane] - deltas_[lane]);
          score[lane] = hidden ? 0 : weight;
          d_score[lane] = hidden ? 0 : gradient;
        }
      }
    });
    dropout_.Apply(keys, scorer_.scores);
    return true;
  }

  // The dS of a query's sink.
  T SinkGradient(int lane, int row, int head) const {
    const T sink = SinkOf<T>(backward_.problem, row, head);
    if (sink == -kInfinity<T>) return 0;
    if (SeesNoKey(lane)) return d_log_sum_exp_[lane];
    return -ExpOfNegative(sink - row_max_[lane] - log_sums_[lane]) * deltas_[lane];
  }

  // Turns the gradients of the scores into those of the softcap's arguments.
  void PassThroughCap(Range keys) {
    WithLanes<T>(lanes_, [&](int width) {
      for (int key = 0; key < keys.size(); ++key) {
        T *d_score = d_scores_[key], *derivative = scorer_.cap_derivatives[key];
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) {
          const T gradient = d_score[lane] * derivative[lane];
          // The derivative of a hidden pair may be NaN.
          d_score[lane] = d_score[lane] == 0 ? 0 : gradient;
        }
      }
    });
  }

  // A query's dS must sum to d_log_sum_exp. The difference is the error of its delta.
  void FindCorrections(const QueryTile& tile, Range keys, float* corrections) {
    SetQueries(tile);
    PerLane<T> sums = {};
    ForEachKeyTile(keys, [&](Range key_tile) {
      if (!Compute(key_tile)) return;
      for (int key = 0; key < key_tile.size(); ++key) {
        for (int lane = 0; lane < lanes_; ++lane) sums[lane] += d_scores_[key][lane];
      }
    });
    tile.ForEachQuery([&](int lane, int token, int head) {
      corrections[Index(tile, token, head)] =
          sums[lane] + SinkGradient(lane, tile.row, head) - d_log_sum_exp_[lane];
    });
  }

 private:
  int64_t Index(const QueryTile& tile, int token, int head) const {
    const Heads& query = backward_.problem.query;
    return query.Index(int64_t{tile.row} * query.tokens + token, head);
  }

  const BackwardProblem& backward_;
  int dims_, lanes_ = 0;
  Scorer<T> scorer_;
  DropoutMask dropout_;
  Matrix<T> out_, d_out_;  // (V, lanes)
  Matrix<T> d_scores_;
  PerLane<T> row_max_ = {}, log_sums_ = {}, deltas_ = {}, d_log_sum_exp_ = {};
};

}  // namespace jaxops::attention
