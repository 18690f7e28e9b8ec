// RMS normalization of one row by one team, and its gradients. NVRTC can compile this header.
//
// The threads take the row's pieces by turns. Each keeps its first few in registers between the
// sum and the scaling, and reads again what a longer row has beyond those. T is the result's type,
// and S that of what is normalized. With kSize above 1, all rows must consist of aligned pieces.
#pragma once

#include "ops/transformer/pieces.cuh"
#include "ops/transformer/row_scale.h"
#include "ops/transformer/team.cuh"

namespace jaxops::transformer {

// How many pieces a thread keeps: what fits 64 registers, so that a team can be a block of any
// size.
#ifndef BHELD
#define BHELD 4
#define BTHREADS 512
#endif
#ifndef FHELD
#define FHELD 4
#endif
JAXOPS_HD constexpr int HeldForward(int piece_size, bool adds) {
  return piece_size > 1 ? FHELD : adds ? 8 : 16;
}
JAXOPS_HD constexpr int HeldBackward(int piece_size) { return piece_size > 1 ? BHELD : 3 * BHELD; }

// Where one thread's pieces of a row start.
template <int kSize, int kHeld>
class OwnColumns {
 public:
  __device__ OwnColumns(int64_t width, const RowTeam& team)
      : width_(width),
        first_(team.rank() * kSize),
        step_(team.size() * kSize),
        held_end_(Min<int64_t>(width, kHeld * step_)) {}

  // Calls visit(i, column) for each piece i that is held.
  template <class Visit>
  __device__ void ForHeld(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first_ + i * step_ < held_end_) visit(i, first_ + i * step_);
    }
  }

  template <class Visit>
  __device__ void ForRest(Visit visit) const {
#pragma unroll 1
    for (int64_t column = first_ + kHeld * step_; column < width_; column += step_) visit(column);
  }

  template <class Visit>
  __device__ void ForAll(Visit visit) const {
#pragma unroll 1
    for (int64_t column = first_; column < width_; column += step_) visit(column);
  }

 private:
  int64_t width_;
  int first_, step_, held_end_;
};

// One thread's pieces of a row in memory.
template <class T, int kSize, int kHeld>
struct HeldRow {
  const T* row;
  Piece<T, kSize> held[kHeld] = {};

  __device__ HeldRow(const T* row, const OwnColumns<kSize, kHeld>& columns) : row(row) {
    columns.ForHeld([&](int i, int column) { held[i] = Load(column); });
  }

  __device__ Piece<T, kSize> Load(int64_t column) const {
    return Piece<T, kSize>::Load(row + column);
  }
};

template <class T, class S>
struct NormRow {
  const T* x;
  const S* residual;
  Parameter<T> weight;
  int64_t width;
  float eps;
  T* normed;
  S* sum;
};

// Without kAdds, there is no residual and no sum, and S is T.
template <int kSize, bool kAdds, class T, class S>
__device__ void NormalizeRow(const NormRow<T, S>& row, RowTeam& team) {
  using Values = Piece<S, kSize>;
  const OwnColumns<kSize, HeldForward(kSize, kAdds)> columns(row.width, team);
  HeldRow values(kAdds ? row.residual : reinterpret_cast<const S*>(row.x), columns);
  row.weight.Prefetch(Min<int64_t>(team.rank() * kSize * 4, Max<int64_t>(row.width - 1, 0)));
  if constexpr (kAdds) {
    const HeldRow x(row.x, columns);
    const auto add = [&](const Piece<T, kSize>& a, const Values& b, int64_t column) {
      const Values sum = Values::Of([&](int j) { return a[j] + b[j]; });
      sum.Store(row.sum + column);
      return sum;
    };
    columns.ForHeld(
        [&](int i, int column) { values.held[i] = add(x.held[i], values.held[i], column); });
    columns.ForRest([&](int64_t column) { add(x.Load(column), values.Load(column), column); });
    values.row = row.sum;
  }
  const auto for_each = [&](auto visit) {
    columns.ForHeld([&](int i, int column) { visit(values.held[i], column); });
    columns.ForRest([&](int64_t column) { visit(values.Load(column), column); });
  };
  const auto mean_square = [&](float scale, auto over) {
    float sum[1] = {};
    over([&](const Values& piece, int64_t) {
      for (int j = 0; j < kSize; ++j) sum[0] = fmaf(piece[j] * scale, piece[j] * scale, sum[0]);
    });
    team.Sum(sum);
    return __fdividef(sum[0], Max<float>(row.width, 1)) + row.eps * scale * scale;
  };
  float square = mean_square(1, for_each);
  const float scale = RowScale(square);
  if (Uniform(scale != 1)) {
    square = mean_square(scale, [&](auto visit) {
      columns.ForAll([&](int64_t column) { visit(values.Load(column), column); });
    });
  }
  const float factor = scale * rsqrtf(square);
  for_each([&](const Values& piece, int64_t column) {
    const auto weight = row.weight.template LoadOr<kSize>(column, 1);
    const auto normed = [&](int j) { return piece[j] * factor * weight[j]; };
    Piece<T, kSize>::Of(normed).Store(row.normed + column);
  });
}

template <class T, class S>
struct NormGradientRow {
  const S* x;
  Parameter<T> weight;
  const T* d_normed;
  const S* d_sum;  // Or null.
  int64_t width;
  float eps;
  S* d_x;
  float* d_weight;  // Or null. It is added to, so it must be this team's alone.
};

// With n = x * factor and g = d_normed * weight, d_x = factor * (g - n * mean(g * n)).
template <int kSize, class T, class S>
__device__ void PullBackRow(const NormGradientRow<T, S>& row, RowTeam& team) {
  using Values = Piece<S, kSize>;
  using Slopes = Piece<T, kSize>;
  const OwnColumns<kSize, HeldBackward(kSize)> columns(row.width, team);
  const HeldRow x(row.x, columns);
  const HeldRow d_normed(row.d_normed, columns);
  const auto for_each = [&](auto visit) {
    columns.ForHeld([&](int i, int column) { visit(x.held[i], d_normed.held[i], column); });
    columns.ForRest([&](int64_t column) { visit(x.Load(column), d_normed.Load(column), column); });
  };
  float square, product;
  const auto find_means = [&](float scale, auto over) {
    float sums[2] = {};
    over([&](const Values& piece, const Slopes& slopes, int64_t column) {
      const auto weight = row.weight.template LoadOr<kSize>(column, 1);
      for (int j = 0; j < kSize; ++j) {
        sums[0] = fmaf(piece[j] * scale, piece[j] * scale, sums[0]);
        sums[1] = fmaf(piece[j] * scale, slopes[j] * weight[j], sums[1]);
      }
    });
    team.Sum(sums);
    square = __fdividef(sums[0], Max<float>(row.width, 1)) + row.eps * scale * scale;
    product = __fdividef(sums[1], Max<float>(row.width, 1));
  };
  find_means(1, for_each);
  const float scale = RowScale(square);
  if (Uniform(scale != 1)) {
    find_means(scale, [&](auto visit) {
      columns.ForAll([&](int64_t column) { visit(x.Load(column), d_normed.Load(column), column); });
    });
  }
  const float factor = scale * rsqrtf(square), overlap = product * rsqrtf(square);
  for_each([&](const Values& piece, const Slopes& slopes, int64_t column) {
    const auto weight = row.weight.template LoadOr<kSize>(column, 1);
    const Values d_sum = Values::LoadOrZeros(row.d_sum + column, row.d_sum);
    const auto d_x = [&](int j) {
      return fmaf(factor, slopes[j] * weight[j] - piece[j] * factor * overlap, d_sum[j]);
    };
    Values::Of(d_x).Store(row.d_x + column);
    if (!row.d_weight) return;
    using Sums = Piece<float, kSize>;
    const Sums sums = Sums::Load(row.d_weight + column);
    const auto added = [&](int j) { return fmaf(slopes[j], piece[j] * factor, sums[j]); };
    Sums::Of(added).Store(row.d_weight + column);
  });
}

}  // namespace jaxops::transformer
