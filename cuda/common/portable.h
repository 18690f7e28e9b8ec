// Helpers for code that compiles for both the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/basics.h"

namespace jaxops {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

template <class T>
JAXOPS_HD bool IsFinite(T value) {
  return std::abs(value) < kInfinity<T>;
}

template <class To, class From>
JAXOPS_HD To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A vectorized load. On the GPU `from` must be aligned for a Block. The CPU accepts any address.
template <class Block, class T>
JAXOPS_HD Block LoadAligned(const T* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Block*>(from);
#else
  Block block;
  memcpy(static_cast<void*>(&block), from, sizeof block);
  return block;
#endif
}

}  // namespace jaxops
