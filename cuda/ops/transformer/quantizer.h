// The arithmetic of quantization. Every operation is correctly rounded, so the CPU, the GPU and the
// reference give the same bits. NVRTC can compile this header.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstring>
#endif

#include "common/basics.h"

namespace jaxops::transformer {

// Values that reach this magnitude are float8_e4m3fn, and all others are integers.
inline constexpr int kLargestFloat8 = 448;
// With this scale every subnormal rounds to 0, so it does not matter that XLA may flush them.
inline constexpr float kMinScale = 0x1p-116f;
// The scale of the very largest float would round up, and overflow when it is applied.
inline constexpr float kMaxPeak = 0x1.fffffcp127f;

// Quantizes the elements of one group.
class Quantizer {
 public:
  // Integers that order like magnitudes, with NaN above infinity.
  JAXOPS_HD static uint32_t MagnitudeOf(float x) { return Bits(x) & 0x7fffffff; }

  // `peak` is the group's largest MagnitudeOf.
  JAXOPS_HD Quantizer(uint32_t peak, int largest)
      : kept_bits_(peak < 0x7f800000 ? ~0u : 0),
        scale_(Float(Clamp(peak, Bits(largest * kMinScale), Bits(kMaxPeak))) / largest),
        inverse_(1 / scale_) {}

  // A group with NaN or an infinity has the scale NaN, and values of 0.
  JAXOPS_HD float scale() const { return kept_bits_ ? scale_ : Float(0x7fc00000); }

  // The lowest byte of the result is the value. No element exceeds the peak, so none overflows.
  template <bool kIsFloat8>
  JAXOPS_HD uint32_t Round(float x) const {
    // Adding a number whose ULP is the step does the rounding.
    if constexpr (kIsFloat8) {
      const uint32_t sign = Bits(x) >> 24 & 0x80, magnitude = MagnitudeOf(Scaled(x));
      const uint32_t subnormal = Bits(Float(magnitude) + 0x1p14f);
      const uint32_t normal = (magnitude - (120 << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
      return (sign | (Float(magnitude) < 0x1p-6f ? subnormal : normal)) & kept_bits_;
    } else {
      return Bits(Scaled(x) + 0x1.8p23f) & kept_bits_;
    }
  }

#ifdef __CUDACC__
  // Four values, with the first in the lowest byte.
  template <bool kIsFloat8>
  __device__ uint32_t Round(float a, float b, float c, float d) const {
#if __CUDA_ARCH__ >= 890
    if constexpr (kIsFloat8) {
      uint32_t word;
      asm("{ .reg .b16 low, high;"
          "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
          "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
          "  mov.b32 %0, {low, high}; }"
          : "=r"(word)
          : "f"(Scaled(a)), "f"(Scaled(b)), "f"(Scaled(c)), "f"(Scaled(d)));
      return word & kept_bits_;
    } else
#endif
    {
      const uint32_t low = __byte_perm(Round<kIsFloat8>(a), Round<kIsFloat8>(b), 0x40);
      const uint32_t high = __byte_perm(Round<kIsFloat8>(c), Round<kIsFloat8>(d), 0x40);
      return __byte_perm(low, high, 0x5410);
    }
  }
#endif

 private:
  JAXOPS_HD static uint32_t Bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
  }

  JAXOPS_HD static float Float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
  }

  // The product must not be contracted with the addition that follows it.
  JAXOPS_HD float Scaled(float x) const {
#ifdef __CUDA_ARCH__
    return __fmul_rn(x, inverse_);
#else
    return x * inverse_;
#endif
  }

  uint32_t kept_bits_;
  float scale_, inverse_;
};

}  // namespace jaxops::transformer
