// NVRTC can compile this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

// Registers, as one or more wide loads fill them.
template <class T, int kCount>
struct alignas(Min<uint64_t>(kCount * sizeof(T), 16)) Vector {
  T at[kCount];

  __device__ static bool IsAt(const void* address) { return IsAligned(address, alignof(Vector)); }
};

}  // namespace jaxops
