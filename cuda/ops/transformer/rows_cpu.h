// What the CPU kernels on rows share: their types, and operands that are widened as they are read.
#pragma once

#include <vector>

#include "common/array.h"
#include "common/matrix_cpu.h"

namespace jaxops::transformer {

// The type that T is computed in.
template <class T>
using WideOf = std::conditional_t<sizeof(T) == 8, double, float>;

// Calls `f` with a value of the type of an array's elements.
void WithTypeOf(const Array& array, auto f) { WithStoredType(FloatTypeOf(array.dtype), f); }

// Where an element of the batch has its item `index`.
inline const char* AddressOf(const Array& array, int64_t element, int64_t index = 0) {
  return static_cast<const char*>(array.data) +
         (element * array.stride() + index) * array.dtype.bytes;
}

// One thread's view of an operand that has a vector for each element of the batch. One that the
// batch shares is widened once, and an absent one is all `neutral`.
template <class Wide>
class WideVectors {
 public:
  WideVectors(const Array& array, int64_t length, Wide neutral)
      : array_(array),
        stride_(array.stride()),
        widened_(array.dtype.bytes == sizeof(Wide) && array.present ? 0 : length, neutral) {}

  // It lasts until the next call.
  const Wide* operator[](int64_t element) {
    const int64_t first = element * stride_;
    if (widened_.empty()) return static_cast<const Wide*>(array_.data) + first;
    if (array_.present && first != held_) {
      ReadFloats(FloatTypeOf(array_.dtype), AddressOf(array_, element), widened_.size(),
                 widened_.data());
      held_ = first;
    }
    return widened_.data();
  }

 private:
  const Array& array_;
  int64_t stride_, held_ = -1;
  std::vector<Wide> widened_;
};

// Adds up a power of two of numbers, as a tree.
template <int kCount, class T>
T TreeSum(const T* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    T pairs[kCount / 2];
#pragma omp simd
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = terms[i] + terms[i + kCount / 2];
    return TreeSum<kCount / 2>(pairs);
  }
}

}  // namespace jaxops::transformer
