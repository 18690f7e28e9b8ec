// A fixed pseudo-random sample of the active rows.
#pragma once

#include "common/driver.h"
#include "ops/knn/filter/schedule.h"
#include "ops/knn/search.h"

namespace jaxops::knn::approximate {

// Each slot looks through its own share of the rows, and gets -1 if none of them is active. Samples
// with different `offset`s are unrelated.
inline void SampleRows(const Device& device, Mask mask, int64_t rows, int64_t offset, int64_t slots,
                       int32_t* sample) {
  const Shuffle shuffle(rows);
  ForEach(device, slots, [=] JAXOPS_HD(int64_t slot) {
    sample[slot] = -1;
    for (int64_t i = slot; i < rows && sample[slot] < 0; i += slots) {
      if (const uint32_t row = shuffle((i + offset) % rows); mask[row]) sample[slot] = row;
    }
  });
}

}  // namespace jaxops::knn::approximate
