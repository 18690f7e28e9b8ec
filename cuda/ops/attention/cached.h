// Appends new tokens to a KV cache in place, and attends to the cache causally. Without new tokens,
// it attends to all of the cache. attention.h defines the letters of the shapes.
#pragma once

#include "ops/attention/attention.h"

namespace jaxops::attention {

struct CachedAttention {
  // (B, T, N, H), in the cache's dtype or in a compute dtype that is at least as large. With an
  // 8-bit cache it may have any dtype. Packed tokens have the shape (1, tokens, ...).
  Array query;
  Array key, value;            // (B, T, K, H) and (B, T, K, V) in the cache's dtype, or absent.
  Array old_keys, old_values;  // (B, capacity, K, H or V), or (pages, page size, K, H or V).
  Array lengths;               // (B,) int32
  Array page_table;            // (B, pages per row) int32, or absent.
  Array new_lengths;           // (B,) int32, or absent.
  double scale, softcap;
  int64_t left;
  Array out;
  // These alias old_keys and old_values, unless XLA dropped the aliases. Absent without new tokens.
  Array keys, values;

  ByteType byte_type = ByteType::kNone;  // Of the cache and the new tokens.
  // The float32 scales of the six arrays of keys and values, with a head size of 1, or all absent.
  Array key_scale = {}, value_scale = {}, old_key_scales = {}, old_value_scales = {};
  Array key_scales = {}, value_scales = {};
  bool rolls = false;
  Array starts = {};       // (B,) int32, for packed tokens: see Problem::query_starts.
  Array mask = {};         // (B, 1, M, M): see Problem::new_mask.
  Array window = {};       // (2,) int32, which replaces `left`. The second must be 0.
  Array sinks = {};        // (N,), in the query's dtype or the compute dtype.
  Array log_sum_exp = {};  // (B, T, N), in the compute dtype. It is a result, and may be absent.

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena) const;
  void Run(const Gpu&, Arena) const;
};

// The GPU's choice of kernels for a call, which may include the steps below.
void AttendToCache(const Gpu&, const Problem&, const ForwardResults&, Arena);

// Appends the new tokens, runs Forward, and writes the results that Forward does not.
void Prefill(const Cpu&, const Problem&, const ForwardResults&, Arena);
void Prefill(const Gpu&, const Problem&, const ForwardResults&, Arena);

}  // namespace jaxops::attention
