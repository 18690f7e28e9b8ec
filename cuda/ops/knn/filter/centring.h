// Chooses how rows are centred and scaled before rounding, from a sample of them. It uses medians,
// so that one outlier cannot cost every other row its precision.
#pragma once

#include "common/arena.h"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {

inline constexpr int kSampleRows = 32;

struct CentringScratch {
  static constexpr int kMaxParts = 32;

  int64_t batch;
  int parts;  // Threads that share a sample row.
  int32_t* sample;
  double *extent, *centre, *scale;

  static CentringScratch Take(Arena& scratch, int64_t dims, int64_t batch = 1) {
    const int parts = Clamp<int64_t>(dims / 8, 1, kMaxParts);
    return {batch,
            parts,
            scratch.take<int32_t>(batch * kSampleRows),
            scratch.take<double>(batch * kSampleRows * parts),
            scratch.take<double>(batch * dims),
            scratch.take<double>(batch)};
  }
};

template <class Rows>
Centring ChooseCentring(const Cpu&, Rows data, Mask mask, CentringScratch scratch);
template <class Rows>
Centring ChooseCentring(const Gpu&, Rows data, Mask mask, CentringScratch scratch);

}  // namespace jaxops::knn
