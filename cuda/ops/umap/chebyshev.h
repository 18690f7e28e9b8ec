// The Chebyshev filter: applies a polynomial of the graph's random-walk matrix to a block of
// vectors, which damps the eigenvalues below 1 - gap.
//
// The polynomial is scaled to be 1 at the eigenvalue 1, so that nothing grows. In the damped
// interval it oscillates around zero, so kLift times that amplitude is added. Otherwise an
// eigenvector whose eigenvalue is one of the roots would be lost.
#pragma once

#include "common/device.h"
#include "ops/umap/constants.h"
#include "ops/umap/point.h"

namespace jaxops::umap {

template <class T>
struct alignas(2 * sizeof(T)) Transition {
  int32_t neighbor;
  T probability;
};

// The random-walk matrix in CSR format.
template <class T>
struct RandomWalk {
  int32_t vertices;
  const int64_t* offsets;
  const Transition<T>* transitions;
};

// A block is kept as (planes, vertices, width), so that one load fetches several of its columns.
struct Planes {
  int count, width;

  static Planes Of(int64_t columns) {
    const int width = columns <= 2 ? 2 : 4;
    return {static_cast<int>(CeilDiv(columns, width)), width};
  }
};

// One step of the three-term recurrence:
//   next = forward * (matrix - centre) current - back * previous.
template <class T>
class ChebyshevStep {
 public:
  // The last step overwrites `block` with the result. The degree must be at least 2.
  ChebyshevStep(RandomWalk<T> matrix, Planes planes, double gap, int degree, T* block,
                T* const spares[2])
      : matrix(matrix),
        planes(planes),
        steps_left(degree),
        current(block),
        centre_(-gap / 2),
        radius_(1 - gap / 2),
        at_one_((1 + gap / 2) / (1 - gap / 2)),
        ratio_(1 / at_one_),
        forward_(ratio_ / radius_),
        lift_(kLift / std::cosh(degree * std::acosh(at_one_))),
        block_(block),
        previous_(block),
        next_(spares[0]),
        spare_(spares[1]) {}

  template <class Values>
  struct Iterates {
    Values current, previous;
  };

  // `index` is that of one vertex in one plane.
  template <class Values>
  JAXOPS_HD Iterates<Values> LoadIterates(int64_t index) const {
    return {Values::Load(current, index), Values::Load(previous_, index)};
  }

  // `neighbor_mean` is the weighted mean of `current` over the vertex's neighbours.
  template <int kWidth, class Values = Point<T, kWidth>>
  JAXOPS_HD void Finish(int64_t index, Iterates<Values> iterates,
                        Point<T, kWidth> neighbor_mean) const {
    Values next;
    JAXOPS_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      next.at[j] = forward_ * (neighbor_mean.at[j] - centre_ * iterates.current.at[j]) -
                   back_ * iterates.previous.at[j];
    }
    if (steps_left > 1) return next.Store(next_, index);
    const Values first = Values::Load(block_, index);
    JAXOPS_UNROLL
    for (int j = 0; j < kWidth; ++j) next.at[j] += lift_ * first.at[j];
    next.Store(block_, index);
  }

  JAXOPS_HD void Advance() {
    const double ratio = 1 / (2 * at_one_ - ratio_);
    forward_ = 2 * ratio / radius_;
    back_ = ratio_ * ratio;
    ratio_ = ratio;
    T* const written = next_;
    previous_ = current;
    current = written;
    next_ = spare_;
    spare_ = written;
    --steps_left;
  }

  RandomWalk<T> matrix;
  Planes planes;
  int steps_left;
  const T* current;

 private:
  T centre_;
  double radius_, at_one_, ratio_;
  T forward_, back_ = 0, lift_;
  T* block_;
  const T* previous_;
  T *next_, *spare_;
};

// Runs `count` steps, from `first` on.
template <class T>
void RunSteps(const Cpu&, ChebyshevStep<T> first, int count);
template <class T>
void RunSteps(const Gpu&, ChebyshevStep<T> first, int count);

}  // namespace jaxops::umap
