// Reads stored rows on the CPU.
#pragma once

#include "ops/distances/stored_rows.h"

namespace jaxops::distances {

// The row's values as float32: the row itself if it has that type, or else a copy in `buffer`.
const float* AsFloats(StoredRow row, int64_t dims, float* buffer);

// As ComputeInverseNorms does it, so that equal rows get equal scales.
double InverseNormOf(const float* row, int64_t dims);

}  // namespace jaxops::distances
