// The half-precision types, and conversions to and from float. NVRTC can compile this header.
#pragma once

#include "common/float_type.h"

namespace jaxops {

enum class Fp16 : uint16_t {};
enum class Bf16 : uint16_t {};

template <class T>
inline constexpr bool kIsFp16 = kIsSame<T, Fp16>;
template <class T>
inline constexpr bool kIsHalf = kIsFp16<T> || kIsSame<T, Bf16>;

// Overloads rather than a conditional, so that kTypeOf of any other type does not compile.
JAXOPS_HD constexpr FloatType TypeOfElement(const Fp16*) { return FloatType::kFloat16; }
JAXOPS_HD constexpr FloatType TypeOfElement(const Bf16*) { return FloatType::kBFloat16; }
JAXOPS_HD constexpr FloatType TypeOfElement(const float*) { return FloatType::kFloat32; }

template <class T>
inline constexpr FloatType kTypeOf = TypeOfElement(static_cast<const T*>(nullptr));

__device__ inline float Infinity() { return __int_as_float(0x7f800000); }
__device__ inline float NotANumber() { return __int_as_float(-1); }

__device__ inline float Widen(float x) { return x; }
__device__ inline float Widen(Bf16 x) { return __uint_as_float(static_cast<uint32_t>(x) << 16); }

__device__ inline float Widen(Fp16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(static_cast<uint16_t>(x)));
  return result;
}

// Calls f(a pointer to the elements at an address, of a type that the GPU has kernels for).
template <class F>
__device__ void WithElements(FloatType type, const char* address, F f) {
  static_assert(kFloatTypeCount == 4, "a new type would be read as bfloat16");
  type == FloatType::kFloat32   ? f(reinterpret_cast<const float*>(address))
  : type == FloatType::kFloat16 ? f(reinterpret_cast<const Fp16*>(address))
                                : f(reinterpret_cast<const Bf16*>(address));
}

// Element 0 or 1 of a word that holds two half-precision values.
template <class T>
__device__ float WidenFromPair(uint32_t pair, int i) {
  return Widen(static_cast<T>(static_cast<uint16_t>(pair >> 16 * i)));
}

template <class T>
__device__ uint32_t RoundToPair(float first, float second) {
  uint32_t pair;
  if constexpr (kIsFp16<T>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    static_assert(kIsSame<T, Bf16>);
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <class T>
__device__ T RoundTo(float x) {
  if constexpr (kIsHalf<T>) {
    return static_cast<T>(static_cast<uint16_t>(RoundToPair<T>(x, 0)));
  } else {
    return x;
  }
}

__device__ inline uint32_t RoundToTf32(float x) {
#if __CUDA_ARCH__ >= 900
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
#else
  return (__float_as_uint(x) + 0x1000) & ~0x1fffu;
#endif
}

// Accurate to 2 ULPs. Subnormal results are flushed to 0.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jaxops
