// Chooses how rows are centred and scaled before rounding, from a sample of them. It uses medians,
// so that one outlier cannot cost every other row its precision.
#pragma once

#include "common/arena.h"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {

inline constexpr int kSampleRows = 32;

struct CentringScratch {
  static constexpr int kParts = 32;  // Threads that share a sample row.

  int32_t* sample;
  double *extent, *centre, *scale;

  static CentringScratch Take(Arena& scratch, int64_t dims) {
    return {scratch.take<int32_t>(kSampleRows), scratch.take<double>(kSampleRows * (kParts + 1)),
            scratch.take<double>(dims), scratch.take<double>(1)};
  }
};

template <class T>
Centring ChooseCentring(const Cpu&, Points<T> data, Mask mask, CentringScratch scratch);
template <class T>
Centring ChooseCentring(const Gpu&, Points<T> data, Mask mask, CentringScratch scratch);

}  // namespace jaxops::knn
