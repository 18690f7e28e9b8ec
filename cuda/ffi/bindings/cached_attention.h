// The bindings of ops/attention/cached.h.
#pragma once

#include <tuple>

#include "ffi/call.h"
#include "ops/attention/cached.h"

namespace jaxops::attention {

struct CachedAttentionBinding {
  static constexpr auto kName = "jaxops_cached_attention";
  static CachedAttention Bind(const Call& call) {
    return {.query = call.operand(0),
            .key = call.operand(1),
            .value = call.operand(2),
            .old_keys = call.operand(3),
            .old_values = call.operand(4),
            .lengths = call.operand(5),
            .page_table = call.operand(6),
            .new_lengths = call.operand(7),
            .scale = call.real("scale"),
            .softcap = call.real("softcap"),
            .left = call.integer("left"),
            .out = call.result(0),
            .keys = call.result(1),
            .values = call.result(2)};
  }
};

using CacheBindings = std::tuple<CachedAttentionBinding>;

}  // namespace jaxops::attention
