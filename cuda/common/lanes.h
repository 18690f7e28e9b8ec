// Writes a loop over 32 values once for both platforms: a warp holds them on a GPU, and a few SIMD
// vectors on a CPU. Only drivers may include this header.
//
// Code outside of `Each` runs in every lane of a warp, so its control flow must be uniform.
#pragma once

#include "common/driver.h"

#ifdef __CUDACC__
#define JAXOPS_LANES __device__
#else
#include "common/cpu/simd.h"
#define JAXOPS_LANES
#endif

namespace jaxops {

#ifdef __CUDACC__

struct WarpLanes {
  static constexpr int kCount = kWarp;

  // A lane may touch only its own value.
  template <class T>
  struct Values {
    T own;

    __device__ T& operator[](int) { return own; }
    __device__ T operator[](int) const { return own; }
  };

  template <class Body>
  __device__ static void Each(Body body) {
    body(Lane());
  }

  template <class Body>
  __device__ static void Once(Body body) {
    __syncwarp();
    if (Lane() == 0) body();
  }

  // The minimum of word(i), which is unsigned.
  template <class Word>
  __device__ static auto Lowest(Word word) {
    const auto own = word(Lane());
    if constexpr (sizeof(own) == 4) {
      return __reduce_min_sync(kAllLanes, own);
    } else {
      const uint32_t high = __reduce_min_sync(kAllLanes, static_cast<uint32_t>(own >> 32));
      const uint32_t low = own >> 32 == high ? own : kLargest<uint32_t>;
      return uint64_t{high} << 32 | __reduce_min_sync(kAllLanes, low);
    }
  }

  // One lane's copy of a value that another warp may change while the lanes read it.
  template <class T>
  __device__ static T Agreed(T value) {
    return Uniform(value);
  }
};

using Lanes = WarpLanes;

template <class Body>
__global__ void ForEachWithLanesKernel(int64_t first, int64_t count, Body body) {
  for (int64_t i = GlobalThread() / kWarp; i < count; i += GlobalThreads() / kWarp) body(first + i);
}

// Calls body(i) for `count` items from `first`. Its call operator is JAXOPS_LANES.
template <class Body>
void ForEachWithLanes(const Gpu& gpu, int64_t first, int64_t count, Body body) {
  Launch(gpu, WarpGrid(count, 0), ForEachWithLanesKernel<Body>, first, count, body);
}

#else

struct SimdLanes {
  static constexpr int kCount = 32;

  template <class T>
  using Values = T[kCount];

  static void Each(auto body) {
#pragma omp simd
    for (int i = 0; i < kCount; ++i) body(i);
  }

  static void Once(auto body) { body(); }

  static auto Lowest(auto word) {
    auto lowest = kLargest<decltype(word(0))>;
#pragma omp simd reduction(min : lowest)
    for (int i = 0; i < kCount; ++i) lowest = Min(lowest, word(i));
    return lowest;
  }

  static auto Agreed(auto value) { return value; }
};

using Lanes = SimdLanes;

template <class Body>
void ForEachWithLanes(const Cpu& cpu, int64_t first, int64_t count, Body body) {
  constexpr int64_t kItemsPerTask = 256;
  ParallelFor(cpu, count, kItemsPerTask, [&](int64_t begin, int64_t end) {
    WithSimd([&](auto) {
      for (int64_t i = begin; i < end; ++i) body(first + i);
    });
  });
}

#endif

}  // namespace jaxops
