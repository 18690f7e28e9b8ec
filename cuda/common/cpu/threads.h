// Parallel loops on the caller's thread pool.
#pragma once

#include <algorithm>

#include "common/device.h"

namespace jaxops {

// Calls body(begin, end) on chunks of [0, count) of at most `grain` items. The body runs with IEEE
// subnormals, which XLA's threads otherwise flush to zero. The first exception is rethrown.
// Cancellation is checked before each chunk.
void ParallelFor(const Cpu& cpu, int64_t count, int64_t grain,
                 const std::function<void(int64_t, int64_t)>& body);

// The smallest chunk that is worth giving to a thread, for items of about `cost` operations.
constexpr int64_t GrainFor(int64_t cost) { return CeilDiv(1 << 16, Max<int64_t>(cost, 1)); }

// Calls body(i) for every i in [0, count), in any order. common/gpu/launch.cuh has the GPU version.
template <class Body>
void ForEach(const Cpu& cpu, int64_t count, Body body, int64_t max_grain = INT64_MAX) {
  const int64_t grain = Max<int64_t>(512, count / (8 * Max<int64_t>(cpu.threads, 1)));
  ParallelFor(cpu, count, Min(grain, max_grain), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

template <class Body>
void ForEachIf(const Cpu& cpu, Condition condition, int64_t count, Body body) {
  if (condition.holds()) ForEach(cpu, count, body);
}

// CPU loops are synchronous, so there is nothing to wait for.
inline void Await(const Cpu&) {}

// An empty array may have a null address, which memset and memcpy do not allow.
inline void Clear(const Cpu&, void* memory, int64_t bytes) {
  std::fill_n(static_cast<char*>(memory), bytes, 0);
}

inline void Copy(const Cpu&, void* to, const void* from, int64_t bytes) {
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}

// The threads that cooperate on one item's inner loop. On the CPU that is a single thread.
struct CpuThreadGroup {
  static constexpr int kSize = 1;

  int rank() const { return 0; }
  auto Sum(auto value) const { return value; }
};

// Calls body(i, group) for every i in [0, count).
template <class Body>
void ForEachWithGroup(const Cpu& cpu, int64_t count, Body body) {
  ForEach(cpu, count, [&](int64_t i) { body(i, CpuThreadGroup{}); });
}

}  // namespace jaxops
