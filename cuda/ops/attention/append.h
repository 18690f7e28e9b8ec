// Appends new tokens to a KV cache. A token is lost if the cache has no slot for it, because it is
// outside the capacity, its page is outside the pool, or a rolling cache has overwritten it. A
// query that sees a lost token gives NaN. NVRTC can compile this header.
#pragma once

#include "ops/attention/problem.h"

namespace jaxops::attention {

template <class Unit>
JAXOPS_HD void CopyUnits(void* to, const void* from, int64_t bytes, int thread, int threads) {
  for (int64_t i = thread; i < bytes / static_cast<int>(sizeof(Unit)); i += threads) {
    static_cast<Unit*>(to)[i] = static_cast<const Unit*>(from)[i];
  }
}

JAXOPS_HD inline void CopySlot(const Heads& to, int64_t to_slot, const Heads& from,
                               int64_t from_slot, int thread, int threads) {
  char* target = to.At(to_slot, 0);
  const char* source = from.At(from_slot, 0);
  if (to.is_aligned() && from.is_aligned()) {
    CopyUnits<Vector<uint32_t, 4>>(target, source, to.slot_bytes(), thread, threads);
  } else {
    CopyUnits<uint8_t>(target, source, to.slot_bytes(), thread, threads);
  }
  if (!to.scales) return;
  CopyUnits<float>(to.scales + to.Index(to_slot, 0), from.scales + from.Index(from_slot, 0),
                   to.heads * sizeof(float), thread, threads);
}

// Copies one token into the cache. `threads` threads call this, and each copies a share.
JAXOPS_HD inline void Append(const Problem& problem, int row, int token, int thread, int threads) {
  const int count = problem.QueryCount(row);
  int64_t index = int64_t{*problem.query_offset.Row(row)} + token;
  if (token >= count || index < 0) return;
  if (problem.rolls()) {
    if (token < count - problem.capacity) return;
    index = static_cast<uint32_t>(index) % problem.capacity;
  }
  if (index >= problem.capacity) return;
  const int64_t slot = problem.StoredSlot(problem.key, row, index);
  if (slot < 0) return;
  const auto copy = [&](const Heads& to, const Heads& from) {
    CopySlot(to, slot, from, problem.TokenSlot(from, row, token), thread, threads);
  };
  copy(problem.key, problem.new_key), copy(problem.value, problem.new_value);
}

// `threads` threads call this for one query, and each checks a share of the pages. The query sees a
// lost token if any of them returns true.
JAXOPS_HD inline bool SeesLostToken(const Problem& problem, int row, int token, int thread,
                                    int threads) {
  if (token >= problem.QueryCount(row)) return false;
  const bool appends = problem.appends();
  const int64_t length = *(appends ? problem.query_offset : problem.key_lengths).Row(row);
  const int64_t last = appends ? length + token : length - 1;
  const int64_t first = appends ? Max(last - problem.Left(row), Min<int64_t>(length, 0)) : 0;
  if (first > last) return false;
  // A rolling cache cannot place a token once its length has saturated.
  const int64_t oldest = problem.rolls() ? Max<int64_t>(length - problem.capacity, 0) : 0;
  if (first < oldest || last >= (problem.rolls() ? 0x7fffffff : problem.capacity)) return true;
  const Pages& pages = problem.pages;
  if (!pages.table.present()) return false;
  const int32_t* table = pages.table.Row(row);
  const int first_page = static_cast<int>(first) / pages.size, width = pages.table.width;
  const int count = Min(static_cast<int>(last) / pages.size - first_page + 1, width);
  const int start = first_page % width;
  bool lost = false;
  for (int i = start + thread; i < start + count; i += threads) {
    lost |= !pages.InPool(table[i < width ? i : i - width]);
  }
  return lost;
}

}  // namespace jaxops::attention
