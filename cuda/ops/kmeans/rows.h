// The rows that k-means clusters, and what all of its steps do with them.
#pragma once

#include "common/divider.h"
#include "ops/distances/row_loops.h"
#include "ops/knn/search.h"

namespace jaxops::kmeans {

using distances::Points;
using Group = distances::RowGroup;

// The label of a row that is masked or not finite, or whose weight is not valid.
inline constexpr int32_t kExcluded = -1;

template <class T>
struct Rows {
  int64_t batch;
  Points<T> points;
  Batched<const T> weights;  // Null for weights of 1.
  knn::Mask mask;

  static Rows Of(int64_t batch, const Array& x, const Array& weights, const Array& where) {
    return {batch, Points<T>::Of(x), weights.batched<const T>(), {where.batched<const uint8_t>()}};
  }

  JAXOPS_HD const T* at(int64_t element, int64_t row) const {
    return points.from(element)[row].values;
  }

  JAXOPS_HD double weight(int64_t element, int64_t row) const {
    return weights.data ? weights[element][row] : 1;
  }

  // It must also be finite, which is found out when it is rounded.
  JAXOPS_HD bool is_offered(int64_t element, int64_t row) const {
    return mask.from(element)[row] && weight(element, row) >= 0 && IsFinite(weight(element, row));
  }
};

// In every thread of the calling group.
template <class T>
JAXOPS_ON_DEVICE double SquaredDistance(const T* a, const T* b, int64_t dims, Group group = {}) {
  return distances::SumOver(group, dims,
                            [&](int64_t j) { return distances::SquaredDifference{}(a[j], b[j]); });
}

// The nearest centre so far. Ties go to the lower index.
struct Nearest {
  double squares = kInfinity<double>;
  int32_t centre = kExcluded;

  JAXOPS_HD void Offer(Nearest other) {
    const bool comes_first = static_cast<uint32_t>(other.centre) < static_cast<uint32_t>(centre);
    if (other.squares < squares || (other.squares == squares && comes_first)) *this = other;
  }
};

// A number in (0, 1) that is a hash of its arguments.
JAXOPS_HD inline double Uniform01(uint32_t seed, uint32_t round, uint32_t index) {
  const uint32_t high = Scramble(Scramble(Scramble(seed) + round) + index);
  return (high + (Scramble(high + seed + index) >> 12 | 1) * 0x1p-20) * 0x1p-32;
}

}  // namespace jaxops::kmeans
