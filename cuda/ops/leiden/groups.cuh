// The threads that share a row on the GPU: a warp, or a whole block for a hub.
#pragma once

#include "common/atomics.h"
#include "common/gpu/launch.cuh"
#include "ops/leiden/workspace.h"

namespace jaxops::leiden {

inline constexpr int kBlockWarps = 32, kBlockThreads = kBlockWarps * kWarp;
inline constexpr int kWarpSlots = 256;
inline constexpr int kSharedBytes = kBlockWarps * kWarpSlots * (sizeof(Weight) + sizeof(int32_t));

struct WarpGroup {
  static constexpr int kSharedSlots = kWarpSlots;

  __device__ static int index() { return threadIdx.x / kWarp; }
  __device__ static int rank() { return Lane(); }
  __device__ static int size() { return kWarp; }
  __device__ static void Sync() { __syncwarp(); }
  __device__ static int64_t PrefixSum(int64_t x) { return WarpPrefixSum(x); }

  // Like the block's, it orders the accesses before it and after it.
  __device__ static int64_t Reduce(int64_t x, auto combine) {
    Sync();
    return GroupReduce(x, kWarp, combine);
  }
};

struct BlockGroup {
  static constexpr int kSharedSlots = kBlockWarps * kWarpSlots;

  __device__ static int index() { return 0; }
  __device__ static int rank() { return threadIdx.x; }
  __device__ static int size() { return kBlockThreads; }
  __device__ static void Sync() { __syncthreads(); }

  __device__ static int64_t Reduce(int64_t x, auto combine) {
    static_assert(kBlockWarps == kWarp);
    __shared__ int64_t of_warps[kBlockWarps];
    x = GroupReduce(x, kWarp, combine);
    Sync();
    if (Lane() == 0) of_warps[WarpGroup::index()] = x;
    Sync();
    return GroupReduce(of_warps[Lane()], kWarp, combine);
  }
};

struct Plus {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};

struct Larger {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return Max(a, b); }
};

template <class Threads>
struct Group : Threads {
  using Threads::rank, Threads::size, Threads::Sync;

  Level level;

  __device__ static int64_t Sum(int64_t x) { return Threads::Reduce(x, Plus{}); }
  __device__ static int64_t Max(int64_t x) { return Threads::Reduce(x, Larger{}); }
  __device__ static void Prefetch(const void*) {}  // Other warps hide the latency.

  // The sums are in a hash table with linear probing. It is in shared memory if it fits.
  __device__ int64_t Tally(Row row, auto key_of, auto visit) const {
    constexpr int kSlots = Threads::kSharedSlots;
    // A level has no more communities than vertices.
    const int64_t max_keys = Min<int64_t>(row.size(), level.vertices);
    if (SlotOfEdge(max_keys) <= kSlots) {
      Weight* sums = DynamicShared<Weight>();
      int32_t* keys = reinterpret_cast<int32_t*>(sums + BlockGroup::kSharedSlots);
      const int first = Threads::index() * kSlots;
      const uint32_t slots = Min<int64_t>(RoundUp(SlotOfEdge(max_keys), kWarp), kSlots);
      return TallyIn(keys + first, sums + first, slots, row, key_of, visit);
    }
    const int64_t first = SlotOfEdge(row.begin);
    return TallyIn(level.spare().neighbors + first, level.spare().weights + first,
                   SlotOfEdge(max_keys), row, key_of, visit);
  }

 private:
  __device__ int64_t TallyIn(int32_t* keys, Weight* sums, uint32_t slots, Row row, auto key_of,
                             auto visit) const {
    __shared__ int visited[kBlockWarps];
    int& count = visited[Threads::index()];
    Sync();
    if (rank() == 0) count = 0;
    for (uint32_t slot = rank(); slot < slots; slot += size()) keys[slot] = kNone, sums[slot] = 0;
    Sync();
    for (int64_t edge = row.begin + rank(); edge < row.end; edge += size()) {
      const Weight weight = level.graph().weights[edge];
      const int32_t key = key_of(level.graph().neighbors[edge], weight);
      if (key == kNone) continue;
      uint32_t slot = __umulhi(Scramble(key), slots);
      for (int32_t held; (held = atomicCAS(keys + slot, kNone, key)) != kNone && held != key;) {
        if (++slot == slots) slot = 0;
      }
      atomicAdd(reinterpret_cast<unsigned long long*>(sums + slot), weight);
    }
    Sync();
    for (uint32_t slot = rank(); slot < slots; slot += size()) {
      if (keys[slot] != kNone) visit(atomicAdd(&count, 1), keys[slot], sums[slot]);
    }
    Sync();
    return count;
  }
};

}  // namespace jaxops::leiden
