// tanh in two parts, so that a warp whose arguments are all small can skip the other. NVRTC can
// compile this header.
#pragma once

#include "common/gpu/floats.cuh"

namespace jaxops {

inline constexpr float kSmallTanhLimit = 0.6f;

// A minimax polynomial, which is accurate to 1 ULP below the limit.
__device__ inline float SmallTanh(float x) {
  const float square = __fmul_rn(x, x);
  float sum = fmaf(-0.005895156f, square, 0.02079597f);
  sum = fmaf(fmaf(fmaf(sum, square, -0.05378383f), square, 0.13331924f), square, -0.333333f);
  return fmaf(__fmul_rn(sum, square), x, x);
}

__device__ inline float Tanh(float x) {
  constexpr float kTwoLog2E = 2.8853900817779268f;
  float inverse = __fadd_rn(Exp2(__fmul_rn(fabsf(x), kTwoLog2E)), 1);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  const float large = copysignf(fmaf(inverse, -2, 1), x), small = SmallTanh(x);
  return fabsf(x) >= kSmallTanhLimit ? large : small;
}

}  // namespace jaxops
