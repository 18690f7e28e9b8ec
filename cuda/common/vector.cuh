// Wide loads, and loads that are started early. NVRTC can compile this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

// Registers, as one or more wide loads fill them.
template <class T, int kCount>
struct alignas(Min<uint64_t>(kCount * sizeof(T), 16)) Vector {
  T at[kCount];

  __device__ static bool IsAt(const void* address) { return IsAligned(address, alignof(Vector)); }
};

__device__ inline void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jaxops
