// The 8-bit types in which kernels read numbers. float16 holds all their values. NVRTC can compile
// this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

enum class ByteType { kNone, kInt8, kFloat8E4M3, kFloat8E5M2 };

// The dtypes' names in JAX, in the same order.
inline constexpr const char* kByteTypeNames[] = {"", "int8", "float8_e4m3fn", "float8_e5m2"};

// A 256th of the float8_e4m3fn in the low byte of each half of the word, as two float16. The carry
// out of a NaN's bits completes the wider exponent.
JAXOPS_HD constexpr uint32_t ShrunkE4M3(uint32_t pair) {
  const uint32_t magnitudes = pair & 0x007f007f;
  return (pair & 0x00800080) << 8 | (magnitudes | ((magnitudes + 0x00010001) & 0x00800080)) << 7;
}

}  // namespace jaxops
