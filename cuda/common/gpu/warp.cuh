// Warp-level votes, reductions and scans. NVRTC can compile this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int Lane() { return threadIdx.x % kWarp; }

// Tells the compiler that a value is warp-uniform. It then need not guard votes against divergence,
// and keeps derived values in uniform registers, where wgmma reads its descriptors.
template <class T>
__device__ T Uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline bool Uniform(bool value) { return __any_sync(kAllLanes, value); }

__device__ inline const char* AddressInLane(const char* address, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(address), lane));
}

// How many of the lanes in `ballot` come before this one.
__device__ inline int RankInBallot(unsigned ballot) { return __popc(ballot & LowBits(Lane())); }

// A butterfly all-reduce over each aligned group of `lanes` lanes, a power of two. Every lane in
// the mask `callers` must call it.
template <class T, class Combine>
__device__ T GroupReduce(T value, int lanes, Combine combine, unsigned callers = kAllLanes) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(callers, value, step));
  }
  return value;
}

template <class T>
__device__ T GroupSum(T value, int lanes, unsigned callers = kAllLanes) {
  return GroupReduce(value, lanes, [](T a, T b) { return a + b; }, callers);
}

// The maximum, ignoring NaN.
__device__ inline float GroupMax(float value, int lanes) {
  return GroupReduce(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

// Replaces each value by its GroupSum. It is unrolled even if `lanes` is not a constant.
template <class T, int kCount>
__device__ void GroupSums(T (&values)[kCount], int lanes) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step >= lanes) continue;
    for (T& value : values) value += __shfl_xor_sync(kAllLanes, value, step);
  }
}

// An inclusive prefix sum over the first `lanes` lanes. The whole warp must call it.
template <class T>
__device__ T WarpPrefixSum(T value, int lanes = kWarp) {
  for (int step = 1; step < lanes; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (Lane() >= step) value += earlier;
  }
  return value;
}

}  // namespace jaxops
