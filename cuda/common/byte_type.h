// The 8-bit types in which kernels read numbers. float16 holds all their values. NVRTC can compile
// this header.
#pragma once

namespace jaxops {

enum class ByteType { kNone, kInt8, kFloat8E4M3, kFloat8E5M2 };

// The dtypes' names in JAX, in the same order.
inline constexpr const char* kByteTypeNames[] = {"", "int8", "float8_e4m3fn", "float8_e5m2"};

}  // namespace jaxops
