// RMS normalization of one row by one team, and its gradients. NVRTC can compile this header.
//
// T is the result's type, and S that of what is normalized. With kSize above 1, all rows must
// consist of aligned pieces.
#pragma once

#include "ops/transformer/row_scale.h"
#include "ops/transformer/spans.cuh"

namespace jaxops::transformer {

// A row times scale * unit has a mean square of 1, but for eps.
template <int kSums>
struct RowMeans {
  float means[kSums];  // Over the row times scale. The first is that of the squares.
  float scale = 1, unit;

  // add(sums, scale) adds this thread's terms. It is called once more if the squares are out of
  // range.
  template <class Add>
  __device__ RowMeans(RowTeam& team, int64_t width, double eps, Add add) {
    const float share = __fdividef(1, Max<float>(width, 1));
    float offset = eps;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      for (float& mean : means) mean = 0;
      add(means, scale);
      team.Sum(means);
      for (float& mean : means) mean *= share;
      const float square = means[0] + offset;
      unit = rsqrtf(square);
      if (!is_first || !Uniform(RowScale(square) != 1)) return;
      scale = RowScale(square), offset = eps * scale * scale;
    }
  }

  // For a tiny row, scale * unit would overflow.
  __device__ float Normalize(float value) const { return value * scale * unit; }
};

// Without kAdds, there is no residual and no sum, and S is T.
template <class T, class S, bool kAdds>
struct NormRow {
  const T* x;
  const S* residual;
  Parameter<T> weight;
  T* normed;
  S* sum;
  int64_t width;
  double eps;

  template <int kSize, int kHeld>
  __device__ void Run(RowTeam& team) const {
    Spans<kSize, kHeld> spans(width, team);
    Piece<S, kSize> values[kHeld];
    const auto load = [&] {
      Piece<T, kSize> inputs[kHeld];
      spans.Load(inputs, x);
      if constexpr (kAdds) spans.Load(values, residual);
      for (int i = 0; i < kHeld; ++i) values[i] = Joined(inputs[i], values[i]);
    };
    const RowMeans<1> means(team, width, eps, [&](float* sums, float scale) {
      spans.GoForward(load, [&] {
        for (const auto& piece : values) AddSquares(*sums, piece, scale);
      });
    });
    spans.GoBack(load, [&] {
      spans.ForOwn([&](int i, int64_t column) {
        Store(column, values[i], means, weight.template LoadOr<kSize>(column, 1));
      });
    });
  }

  // For the least latency: the team has a thread for each piece, which loads all it needs at once.
  template <int kSize>
  __device__ void RunInOneStep(RowTeam& team) const {
    const bool has_piece = team.rank() * kSize < static_cast<int>(width);
    const int column = has_piece ? team.rank() * kSize : 0;
    const auto input = Piece<T, kSize>::Load(x + column);
    const auto other = Piece<S, kSize>::LoadOrZeros(residual + column, kAdds);
    const auto weights = weight.template LoadOr<kSize>(column, 1);
    const auto values = Joined(input, other);
    const RowMeans<1> means(team, width, eps, [&](float* sums, float scale) {
      AddSquares(*sums, values, scale);
      if (!has_piece) *sums = 0;
    });
    if (has_piece) Store(column, values, means, weights);
  }

 private:
  template <int kSize>
  __device__ static Piece<S, kSize> Joined(const Piece<T, kSize>& input,
                                           const Piece<S, kSize>& other) {
    if constexpr (kAdds) {
      return Piece<S, kSize>::Of([&](int j) { return input[j] + other[j]; });
    } else {
      return input;
    }
  }

  template <int kSize>
  __device__ static void AddSquares(float& sum, const Piece<S, kSize>& values, float scale) {
    for (int j = 0; j < kSize; ++j) sum = fmaf(values[j] * scale, values[j] * scale, sum);
  }

  template <int kSize>
  __device__ void Store(int64_t column, const Piece<S, kSize>& values, const RowMeans<1>& means,
                        const Piece<float, kSize>& weights) const {
    if (kAdds) values.Store(sum + column);
    Piece<T, kSize>::Of([&](int j) {
      return means.Normalize(values[j]) * weights[j];
    }).Store(normed + column);
  }
};

// With n = x / rms and g = d_normed * weight, d_x = (g - n * mean(g * n)) / rms + d_sum.
template <class T, class S>
struct NormGradientRow {
  const S* x;
  Parameter<T> weight;
  const T* d_normed;
  const S* d_sum;  // Or null.
  S* d_x;
  float* d_weight;  // Or null. It is added to, so it must be this team's alone.
  int64_t width;
  double eps;

  template <int kSize, int kHeld>
  __device__ void Run(RowTeam& team) const {
    using Values = Piece<S, kSize>;
    using Floats = Piece<float, kSize>;
    Spans<kSize, kHeld> spans(width, team);
    Values values[kHeld];
    Piece<T, kSize> slopes[kHeld];
    const auto load = [&] { spans.Load(values, x), spans.Load(slopes, d_normed); };
    const RowMeans<2> means(team, width, eps, [&](float* sums, float scale) {
      const auto add = [&](int i, int64_t column) {
        if (d_sum) PrefetchToL1(d_sum + column);
        const Floats weights = weight.template LoadOr<kSize>(column, 1);
        for (int j = 0; j < kSize; ++j) {
          const float value = values[i][j] * scale;
          sums[0] = fmaf(value, value, sums[0]);
          sums[1] = fmaf(value, slopes[i][j] * weights[j], sums[1]);
        }
      };
      spans.GoForward(load, [&] { spans.ForOwn(add); });
    });
    const float overlap = means.means[1] * means.unit;
    const auto store = [&](int i, int64_t column) {
      const Values others = Values::LoadOrZeros(d_sum + column, d_sum);
      const Floats sums = Floats::LoadOrZeros(d_weight + column, d_weight);
      const Floats weights = weight.template LoadOr<kSize>(column, 1);
      const Floats normed = Floats::Of([&](int j) { return means.Normalize(values[i][j]); });
      const auto gradient = [&](int j) {
        const float across = slopes[i][j] * weights[j] - normed[j] * overlap;
        return fmaf(across * means.unit, means.scale, others[j]);
      };
      Values::Of(gradient).Store(d_x + column);
      if (!d_weight) return;
      Floats::Of([&](int j) {
        return fmaf(slopes[i][j], normed[j], sums[j]);
      }).Store(d_weight + column);
    };
    spans.GoBack(load, [&] { spans.ForOwn(store); });
  }
};

}  // namespace jaxops::transformer
