// The CPU forward pass for a few new tokens in a KV cache.
#pragma once

#include "common/device.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

// With more queries per KV head, the tiled matmuls are faster.
inline bool HasFewNewTokens(const Problem& problem) {
  return problem.appends() && int64_t{problem.query.tokens} * problem.group() <= 12;
}

void AttendFewTokens(const Cpu&, const Problem&, const ForwardResults&);

}  // namespace jaxops::attention
