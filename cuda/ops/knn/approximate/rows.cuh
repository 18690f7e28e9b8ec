// Reads parts of several FloatRows at once on the GPU, so that their loads overlap.
#pragma once

#include "ops/knn/approximate/rows.h"

namespace jaxops::knn::approximate {

// Elements [j, j + kWidth) of each row, with zeros beyond its end. j is a multiple of kWidth.
template <class T, int kRows, int kWidth>
__device__ void LoadParts(const FloatRows<T>& source,
                          const typename FloatRows<T>::Row (&rows)[kRows], int j,
                          float (&parts)[kRows][kWidth]) {
  using Values = Vector<T, kWidth>;
  const int dims = source.points.dims;
  const bool is_aligned =
      dims * sizeof(T) % alignof(Values) == 0 && Values::IsAt(source.points.values);
  Values values[kRows];
  if (is_aligned && j + kWidth <= dims) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = LoadAligned<Values>(rows[r].values + j);
  } else {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[r].at[i] = j + i < dims ? rows[r].values[j + i] : 0;
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      parts[r][i] = j + i < dims ? source.Convert(rows[r], values[r].at[i], j + i) : 0;
    }
  }
}

}  // namespace jaxops::knn::approximate
