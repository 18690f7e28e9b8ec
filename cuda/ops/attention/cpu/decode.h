// The CPU forward pass for a few queries that attend to a KV cache.
#pragma once

#include "common/device.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

// With more queries per KV head, the tiled matmuls are faster.
inline int MaxDecodeTokens(const Problem& problem) {
  return problem.cache_use == CacheUse::kNone ? 0 : 12 / problem.group();
}

void AttendFewTokens(const Cpu&, const Problem&, const ForwardResults&);

}  // namespace jaxops::attention
