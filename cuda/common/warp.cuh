// The lanes of a warp. NVRTC can compile this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int Lane() { return threadIdx.x % kWarp; }

// Tells the compiler that all lanes agree. It then need not guard votes, and keeps what follows
// from the value in the uniform registers, from which wgmma takes its descriptors.
template <class T>
__device__ T Uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline bool Uniform(bool value) { return __any_sync(kAllLanes, value); }

// How many of the lanes in `ballot` come before this one.
__device__ inline int RankInBallot(unsigned ballot) { return __popc(ballot & LowBits(Lane())); }

// Sums over each aligned group of `lanes` lanes, a power of two. All of `callers` must call it.
template <class T>
__device__ T GroupSum(T value, int lanes, unsigned callers = kAllLanes) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(callers, value, step);
  return value;
}

// As GroupSum, for the greatest value that is not NaN.
__device__ inline float GroupMax(float value, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

}  // namespace jaxops
