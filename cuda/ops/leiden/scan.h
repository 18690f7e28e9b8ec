// A prefix sum by a team.
#pragma once

#include "ops/leiden/workspace.h"

namespace jaxops::leiden {

// Calls emit(i, the sum of value(j) for j < i) for every i in [0, count), and returns the total.
// `emit` may overwrite what value(i) reads.
JAXOPS_HD int64_t Scan(auto& team, const Workspace& w, int64_t count, auto value, auto emit) {
  const int64_t length = RoundUp(CeilDiv(count, kMaxScanChunks), 256);
  const int64_t chunks = CeilDiv(count, length);
  team.ForEachChunk(chunks, [&](int64_t chunk, auto& group) {
    const int64_t end = Min((chunk + 1) * length, count);
    int64_t sum = 0;
    for (int64_t i = chunk * length + group.rank(); i < end; i += group.size()) sum += value(i);
    sum = group.Sum(sum);
    if (group.rank() == 0) w.chunk_sums[chunk] = sum;
  });
  team.ForEachChunk(chunks, [&](int64_t chunk, auto& group) {
    const int64_t end = Min((chunk + 1) * length, count);
    int64_t sum = 0;
    for (int64_t i = group.rank(); i < chunk; i += group.size()) sum += w.chunk_sums[i];
    sum = group.Sum(sum);
    for (int64_t first = chunk * length; first < end; first += group.size()) {
      const int64_t i = first + group.rank(), own = i < end ? value(i) : 0;
      const int64_t before = sum + group.PrefixSum(own) - own;
      if (i < end) emit(i, before);
      sum += group.Sum(own);
    }
  });
  return team.Sum(chunks, [&](int64_t chunk) { return w.chunk_sums[chunk]; });
}

}  // namespace jaxops::leiden
