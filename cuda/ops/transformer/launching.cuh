// From the arrays of a call to the types and views that the device functions take.
#pragma once

#include "common/array.h"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "ops/transformer/pieces.cuh"

#include <cstdlib>
inline int Knob(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}  // KNOB

namespace jaxops::transformer {

// Calls f(T{}, Wide{}), where Wide is T or float.
template <class F>
void WithTypeAndWider(DType type, DType wider, F f) {
  WithFloat(FloatTypeOf(type),
            [&]<class T>(T) { wider.bytes == sizeof(T) ? f(T{}, T{}) : f(T{}, float{}); });
}

// Calls f<kSize>() with the size of a piece of T.
template <class T, class F>
void WithPieces(bool whole, F f) {
  whole ? f.template operator()<kWholePiece<T>>() : f.template operator()<1>();
}

bool StartAligned(const auto&... arrays) { return (IsAligned(arrays.data, 16) && ...); }

// One for each element of the batch.
template <class T>
struct Parameters {
  Parameter<T> first;
  int64_t stride;

  explicit Parameters(const Array& array)
      : first{array.data, array.dtype.bytes == sizeof(float)}, stride(array.stride()) {}

  __device__ Parameter<T> operator[](int64_t element) const { return first.From(element * stride); }
};

}  // namespace jaxops::transformer
