// The correction of delta.
//
// Delta is first computed from d_out . out, so it carries the rounding error of the output. That
// outweighs all other errors when one key has nearly all of a query's weight. However, a query's dS
// must sum to a known value, and the difference is exactly the error of delta. The backward kernels
// therefore note each query's dominant key, and remove that error from its terms at the end.
#pragma once

#include "ops/attention/prefill/passes.cuh"

namespace jaxops::attention {

inline constexpr float kDominantWeight = 0.51f;

// The key that has more than half of a query's weight, or zeros.
struct alignas(8) DominantKey {
  int key;
  float weight;

  // Only garbage, such as infinite scores, gives a weight above 1.
  __device__ bool exists() const { return 0 < weight && weight < 1.02f; }
};

// Whether any lane of the warp may hold one.
template <int kColumns>
__device__ bool HasDominantWeight(const Fragment<kColumns>& weights) {
  // Nonnegative floats compare like their bits, and Hopper has a three-way integer maximum.
  int max_bits[2] = {};
#pragma unroll
  for (int i = 0; i < weights.kSize; i += 2) {
    max_bits[i / 2 % 2] = __vimax3_s32(max_bits[i / 2 % 2], __float_as_int(weights.at[i]),
                                       __float_as_int(weights.at[i + 1]));
  }
  return __any_sync(kAllLanes, max(max_bits[0], max_bits[1]) > __float_as_int(kDominantWeight));
}

// Adds a multiple of the key at `position` to one of the thread's rows of a tile of queries.
template <class T, int kDims>
__device__ void AddKey(Fragment<kDims>& d_query, int target_row, const Problem& problem,
                       const WorkTile& work, int position, float factor) {
  const Heads& keys = problem.key;
  const char* head = keys.At(keys.Slot(work.row, position), work.head / problem.group());
  const T* key = reinterpret_cast<const T*>(head) + FirstFragmentColumn();
  const int count = keys.dims - FirstFragmentColumn();
  d_query.ForEach([&](float& x, int thread_row, int dim) {
    if (thread_row == target_row && dim < count) x += factor * Widen(key[dim]);
  });
}

}  // namespace jaxops::attention
