// The bindings of ops/attention/cached.h. They differ in the arrays that they update in place.
#pragma once

#include <tuple>

#include "ffi/call.h"
#include "ops/attention/cached.h"

namespace jaxops::attention {

// The arguments that all three have. `lengths` is the index of that operand, and `residual` is the
// index of that result.
inline CachedAttention CommonCacheArguments(const Call& call, int lengths, int residual) {
  CachedAttention op{};
  op.query = call.operand(0);
  op.lengths = call.operand(lengths);
  op.page_table = call.operand(lengths + 1);
  op.new_lengths = call.operand(lengths + 2);
  op.starts = call.operand(lengths + 3);
  op.mask = call.operand(lengths + 4);
  op.window = call.operand(lengths + 5);
  op.sinks = call.operand(lengths + 6);
  op.scale = call.real("scale");
  op.softcap = call.real("softcap");
  op.left = call.integer("left");
  op.byte_type = static_cast<ByteType>(call.integer("byte_type"));
  op.rolls = call.integer("rolls");
  op.out = call.result(0);
  if (call.integer("with_residual")) op.log_sum_exp = call.result(residual);
  return op;
}

inline CachedAttention AppendingArguments(const Call& call, int lengths, int residual) {
  CachedAttention op = CommonCacheArguments(call, lengths, residual);
  op.key = call.operand(1), op.value = call.operand(2);
  op.old_keys = call.operand(3), op.old_values = call.operand(4);
  op.keys = call.result(1), op.values = call.result(2);
  return op;
}

struct CachedAttentionBinding {
  static constexpr auto kName = "jaxops_cached_attention";
  static CachedAttention Bind(const Call& call) { return AppendingArguments(call, 5, 3); }
};

struct ScaledCachedAttentionBinding {
  static constexpr auto kName = "jaxops_cached_attention_scaled";
  static CachedAttention Bind(const Call& call) {
    CachedAttention op = AppendingArguments(call, 9, 5);
    op.key_scale = call.operand(5), op.value_scale = call.operand(6);
    op.old_key_scales = call.operand(7), op.old_value_scales = call.operand(8);
    op.key_scales = call.result(3), op.value_scales = call.result(4);
    return op;
  }
};

struct ReadOnlyCachedAttentionBinding {
  static constexpr auto kName = "jaxops_cached_attention_read_only";
  static CachedAttention Bind(const Call& call) {
    CachedAttention op = CommonCacheArguments(call, 5, 1);
    op.old_keys = call.operand(1), op.old_values = call.operand(2);
    op.old_key_scales = call.operand(3), op.old_value_scales = call.operand(4);
    return op;
  }
};

using CacheBindings = std::tuple<CachedAttentionBinding, ScaledCachedAttentionBinding,
                                 ReadOnlyCachedAttentionBinding>;

}  // namespace jaxops::attention
