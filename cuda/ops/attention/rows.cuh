// Helpers for moving heads of any size and alignment between global memory and shared-memory tiles
// or register fragments. NVRTC can compile this header.
#pragma once

#include "common/gpu/shared_rows.cuh"
#include "ops/attention/problem.h"

namespace jaxops::attention {

// The addresses of a head and of its scale. Without elements, it reads as zeros.
struct StoredHead {
  const char* elements;
  const float* scale;  // Valid only if the array has scales.

  __device__ static StoredHead At(Location location, int head) {
    const Heads& array = *location.array;
    if (location.slot < 0) return {};
    return {array.At(location.slot, head), array.scales + array.Index(location.slot, head)};
  }
};

// Whether heads can be copied into the tile with aligned accesses and no conversion.
template <class T, int kDims>
__device__ bool CanCopy(Rows<T, kDims>, const Heads& source) {
  return source.type == kTypeOf<T> && !source.has_bytes() && source.is_aligned();
}

// Writes one of the thread's two fragment rows to a head of `target`, unless `head` is null. The
// whole warp must call this.
template <class T, int kColumns>
__device__ void StoreRow(const Fragment<kColumns>& fragment, int thread_row, const Heads& target,
                         char* head, int first_dim = 0) {
  T* to = reinterpret_cast<T*>(head) + first_dim;
  const int count = head ? target.dims - first_dim : 0, first = FirstFragmentColumn();
  const auto at = [&](int column) {
    return fragment.at[column / 8 * 4 + 2 * thread_row + column % 2];
  };
  if (!target.is_aligned()) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      if (first + column < count) to[first + column] = RoundTo<T>(at(column));
      if (first + column + 1 < count) to[first + column + 1] = RoundTo<T>(at(column + 1));
    }
  } else if constexpr (kIsHalf<T>) {
    // Adjacent lanes swap a pair of elements, so that a quad writes a whole 32-byte sector.
    const bool odd = Lane() % 2;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint32_t left = RoundToPair<T>(at(column), at(column + 1));
      const uint32_t right = RoundToPair<T>(at(column + 8), at(column + 9));
      const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      const int dim = column + 8 * odd + first / 4 * 4;
      if (dim < count) {
        *reinterpret_cast<uint2*>(to + dim) = {odd ? swapped : left, odd ? right : swapped};
      }
    }
  } else {
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      if (first + column < count) {
        *reinterpret_cast<float2*>(to + first + column) = {at(column), at(column + 1)};
      }
    }
  }
}

}  // namespace jaxops::attention
