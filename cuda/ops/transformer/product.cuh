// What both kernels of linear compute. NVRTC can compile this header.
#pragma once

#include "ops/transformer/pieces.cuh"

namespace jaxops::transformer {

// out (rows, columns) = x (rows, depth) weight (columns, depth)^T + bias. Stored is T, or narrow
// where T is float.
template <class T, class Stored>
struct Product {
  const T* x;
  const Stored* weight;
  Parameter<T> bias;
  T* out;
  int64_t rows, columns, depth;

  JAXOPS_HD bool is_aligned() const {
    return depth % kWholePiece<Stored> == 0 && IsAligned(x, 16) && IsAligned(weight, 16);
  }

  __device__ void Finish(int64_t row, int64_t column, float sum) const {
    out[row * columns + column] = RoundTo<T>(sum + bias.template LoadOr<1>(column, 0)[0]);
  }
};

}  // namespace jaxops::transformer
