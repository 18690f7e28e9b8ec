// Periodic space: wrapping, and the nearest image in a skewed cell. See
// docs/internals/radius-search.md.
#pragma once

#include "common/portable.h"

namespace jaxops::knn {

// The image of x in [-period / 2, period / 2]. It is exact, and an infinite period keeps x.
JAXOPS_HD inline double Wrap(double x, double period) {
  if (std::abs(x) <= period / 2) return x;
  return std::abs(x) <= period ? x - std::copysign(period, x) : std::remainder(x, period);
}

// A vector of fewer dimensions is padded with zeros.
struct Vector3 {
  double at[3];

  template <class T>
  JAXOPS_HD static Vector3 Load(const T* from, int dims) {
    return {{double{from[0]}, dims > 1 ? from[1] : 0.0, dims > 2 ? from[2] : 0.0}};
  }

  JAXOPS_HD double Dot(Vector3 v) const {
    return at[0] * v.at[0] + at[1] * v.at[1] + at[2] * v.at[2];
  }
  JAXOPS_HD Vector3 Times(double factor) const {
    return {{at[0] * factor, at[1] * factor, at[2] * factor}};
  }
  JAXOPS_HD Vector3 Minus(Vector3 v, double times = 1) const {
    return {{at[0] - times * v.at[0], at[1] - times * v.at[1], at[2] - times * v.at[2]}};
  }
  JAXOPS_HD Vector3 Cross(Vector3 v) const {
    return {{at[1] * v.at[2] - at[2] * v.at[1], at[2] * v.at[0] - at[0] * v.at[2],
             at[0] * v.at[1] - at[1] * v.at[0]}};
  }
  JAXOPS_HD Vector3 Unit() const { return Times(1 / std::sqrt(Dot(*this))); }
};

// The lattice of a cell of up to three dimensions.
class Lattice {
 public:
  static constexpr int kMaxDims = 3;
  // A cell is flat if its volume is less than this share of the product of its sides.
  static constexpr double kFlat = 1e-12;

  // A Minkowski-reduced basis, shortest first. Rows beyond the dimensions are those of the
  // identity.
  Vector3 basis[kMaxDims];
  Vector3 dual[kMaxDims];  // A point's dot products with these are its fractional coordinates.
  Vector3 coefficients[kMaxDims];  // Of each basis vector, in the rows of the cell.

  // `cell` is (dims, dims). Returns false if it is flat or not finite.
  template <class T>
  JAXOPS_HD bool Set(const T* cell, int dims) {
    for (int i = 0; i < kMaxDims; ++i) {
      coefficients[i] = {{1.0 * (i == 0), 1.0 * (i == 1), 1.0 * (i == 2)}};
      basis[i] = i < dims ? Vector3::Load(cell + i * dims, dims) : coefficients[i];
    }
    const double volume = basis[0].Unit().Cross(basis[1].Unit()).Dot(basis[2].Unit());
    if (!(std::abs(volume) >= kFlat) || !Reduce(dims)) return false;
    for (int i = 0; i < kMaxDims; ++i) {
      const Vector3 normal = basis[(i + 1) % 3].Unit().Cross(basis[(i + 2) % 3].Unit());
      dual[i] = normal.Times(1 / normal.Dot(basis[i]));
    }
    ListSteps(dims);
    return true;
  }

  // The image in the reduced cell that is centred on the origin.
  JAXOPS_HD Vector3 Wrapped(Vector3 x) const {
    const Vector3 cells{{std::rint(dual[0].Dot(x)), std::rint(dual[1].Dot(x)),  //
                         std::rint(dual[2].Dot(x))}};
    return x.Minus(basis[2], cells.at[2]).Minus(basis[1], cells.at[1]).Minus(basis[0], cells.at[0]);
  }

  // Whether a vector of this squared length is sure to be the shortest of its images.
  JAXOPS_HD bool IsShortest(double square) const { return square <= basis[0].Dot(basis[0]) / 4; }

  // The squared length of the shortest image of a difference.
  JAXOPS_HD double NearestSquare(Vector3 difference) const {
    const Vector3 v = Wrapped(difference);
    if (IsShortest(v.Dot(v))) return v.Dot(v);
    // With a reduced basis, the shortest image is in this cell or in one that touches it.
    double best_gain = 0, sign = 0;
    int best = 0;
    JAXOPS_UNROLL_BY(1)
    for (int i = 0; i < step_count_; ++i) {
      const double along = v.Dot(steps_[i]), gain = std::abs(along) - half_squares_[i];
      if (gain > best_gain) best_gain = gain, best = i, sign = std::copysign(1.0, along);
    }
    const Vector3 nearest = v.Minus(steps_[best], sign);
    return nearest.Dot(nearest);
  }

  // The tree's coordinates are the fractional ones times these periods. Distances in that
  // rectangular box never exceed the true ones, as long as diag(weights) minus the Gram matrix of
  // the faces' normals is positive semidefinite. Gershgorin's weights ensure that, and may then
  // shrink.
  JAXOPS_HD Vector3 Periods() const {
    Vector3 cosines, weights, periods;  // cosines.at[j] is between the two other normals.
    for (int j = 0; j < 3; ++j)
      cosines.at[j] = dual[(j + 1) % 3].Unit().Dot(dual[(j + 2) % 3].Unit());
    for (int j = 0; j < 3; ++j) {
      weights.at[j] = 1 + std::abs(cosines.at[(j + 1) % 3]) + std::abs(cosines.at[(j + 2) % 3]);
    }
    while (ExceedsGram(weights.Times(0.98), cosines)) weights = weights.Times(0.98);
    for (int j = 0; j < 3; ++j) periods.at[j] = 1 / std::sqrt(weights.at[j] * dual[j].Dot(dual[j]));
    return periods;
  }

 private:
  // Sylvester's criterion, with a margin for rounding.
  JAXOPS_HD static bool ExceedsGram(Vector3 weights, Vector3 cosines) {
    const auto [x, y, z] = cosines.at;
    const Vector3 a{{weights.at[0] - 1, -z, -y}}, b{{-z, weights.at[1] - 1, -x}},
        c{{-y, -x, weights.at[2] - 1}};
    return a.at[0] > 0 && a.Cross(b).at[2] > 1e-9 && a.Cross(b).Dot(c) > 1e-9;
  }

  // Greedy reduction. Like Euclid's algorithm, it takes rounds logarithmic in the skew.
  JAXOPS_HD bool Reduce(int dims) {
    constexpr int kMaxRounds = 2000;
    for (int round = 0; round < kMaxRounds; ++round) {
      SortByLength(dims);
      bool changed = false;
      for (int i = 1; i < dims; ++i) {
        for (int j = 0; j < i; ++j) changed |= Shorten(i, basis[j], coefficients[j]);
      }
      for (int sign = -1; dims == 3 && sign <= 1; sign += 2) {
        changed |= Shorten(2, basis[0].Minus(basis[1], sign),
                           coefficients[0].Minus(coefficients[1], sign));
      }
      if (!changed) return true;
    }
    return false;
  }

  JAXOPS_HD void SortByLength(int dims) {
    const auto swap = [](Vector3& a, Vector3& b) {
      const Vector3 held = a;
      a = b, b = held;
    };
    for (int i = 1; i < dims; ++i) {
      for (int j = 0; j < i; ++j) {
        if (basis[i].Dot(basis[i]) >= basis[j].Dot(basis[j])) continue;
        swap(basis[i], basis[j]);
        swap(coefficients[i], coefficients[j]);
      }
    }
  }

  // Subtracts the best multiple of a lattice vector from basis[i]. Returns whether that is not 0.
  JAXOPS_HD bool Shorten(int i, Vector3 by, Vector3 its_coefficients) {
    // The margin ends ties, which rounding could turn into a cycle.
    const double along = basis[i].Dot(by);
    const double noise = 0x1p-48 * std::sqrt(basis[i].Dot(basis[i])) * std::sqrt(by.Dot(by));
    if (!(std::abs(along) > by.Dot(by) / 2 + noise)) return false;
    const double times = std::rint(along / by.Dot(by));
    for (int j = 0; j < kMaxDims; ++j) basis[i].at[j] = std::fma(-times, by.at[j], basis[i].at[j]);
    coefficients[i] = coefficients[i].Minus(its_coefficients, times);
    return true;
  }

  // Counting in balanced ternary gives one of each opposite pair of steps to a touching cell.
  JAXOPS_HD void ListSteps(int dims) {
    step_count_ = dims == 3 ? 13 : dims == 2 ? 4 : 1;
    for (int i = 0; i < step_count_; ++i) {
      Vector3 step{};
      for (int j = 0, digits = i + 1; j < dims; ++j, digits = (digits + 1) / 3) {
        step = step.Minus(basis[j], (digits + 1) % 3 - 1);
      }
      steps_[i] = step;
      half_squares_[i] = step.Dot(step) / 2;
    }
  }

  int step_count_;
  Vector3 steps_[13];
  double half_squares_[13];
};

}  // namespace jaxops::knn
