// UMAP's smooth kNN distance: the membership strengths of one row's neighbours.
#pragma once

#include "common/portable.h"
#include "ops/umap/constants.h"

namespace jaxops::umap {

// Replaces distances with strengths exp(-(distance - nearest) / sigma). Bisection finds the sigma
// at which they add up to `target`.
template <class T>
JAXOPS_HD void ToMembershipStrengths(T* values, int64_t count, T target) {
  T nearest = kInfinity<T>, mean = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] > 0) nearest = Min(nearest, values[i]);
    mean += std::abs(values[i]) / (count + 1);  // The row itself counts, at distance 0.
  }
  for (int64_t i = 0; i < count; ++i) {
    values[i] = values[i] > nearest ? (values[i] - nearest) / mean : 0;
  }
  // Sigma is in units of the mean distance, so the scale of the data does not matter.
  T low = kMinSigma, high = kMaxSigma;
  for (int step = 0; step < 8 * static_cast<int>(sizeof(T)); ++step) {
    const T sigma = std::sqrt(low * high);
    T sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += std::exp(-values[i] / sigma);
    (sum > target ? high : low) = sigma;
  }
  for (int64_t i = 0; i < count; ++i) values[i] = std::exp(-values[i] / high);
}

// a + b - ab, in an order that gives both directions of an edge the same bits.
template <class T>
JAXOPS_HD T FuzzyUnion(T a, T b) {
  return Max(a, b) + Min(a, b) * (1 - Max(a, b));
}

}  // namespace jaxops::umap
