// Describes an attention problem to the kernels: where its elements are stored, and which queries
// see which keys. NVRTC can compile this header.
//
// A row is one sequence of the batch. Under vmap, the rows of all mapped elements are numbered
// consecutively.
#pragma once

#include "common/byte_type.h"
#include "common/float_type.h"
#include "ops/attention/constants.h"
#include "ops/attention/dropout.h"

namespace jaxops::attention {

// A side of a window that has no limit. It exceeds any offset plus any position.
inline constexpr int64_t kNoWindow = 1ll << 33;

// Maps a row of the problem to a row of an operand: row % rows. Only an operand that vmap does not
// map needs the loop. A division would take three times its code in dozens of places, and a short
// kernel would spend microseconds on fetching the instructions that it jumps to.
JAXOPS_HD inline int Wrap(int row, int rows) {
  if (rows <= 1) return 0;
  JAXOPS_UNROLL_BY(1)
  while (row >= rows) row -= rows << Max(HighestBit(row) - HighestBit(rows) - 1, 0);
  return row;
}

// A view of a (rows, tokens, heads, dims) array. An operand that vmap does not map has fewer rows
// than the problem, and its rows repeat. A slot is the storage of one token of one row.
struct Heads {
  char* data;
  FloatType type;
  int rows, tokens, heads, dims;
  // Keys and values may have 8-bit elements. `type` is then float16, which holds them.
  ByteType byte_type = ByteType::kNone;
  float* scales = nullptr;  // (rows, tokens, heads): an optional factor for each 8-bit head.

  JAXOPS_HD bool has_bytes() const { return byte_type != ByteType::kNone; }
  JAXOPS_HD int element_bytes() const { return has_bytes() ? 1 : BytesOf(type); }
  JAXOPS_HD int head_bytes() const { return dims * element_bytes(); }
  JAXOPS_HD int64_t slot_bytes() const { return int64_t{heads} * head_bytes(); }
  JAXOPS_HD int64_t Slot(int row, int token) const {
    return int64_t{Wrap(row, rows)} * tokens + token;
  }
  JAXOPS_HD int64_t Index(int64_t slot, int head) const { return slot * heads + head; }
  JAXOPS_HD char* At(int64_t slot, int head) const {
    return data + Index(slot, head) * head_bytes();
  }
  // Whether every head can be copied with aligned 16-byte accesses.
  JAXOPS_HD bool is_aligned() const {
    return IsAligned(data, kHeadAlignment) && head_bytes() % kHeadAlignment == 0;
  }
};

// A view of an optional (rows, width) array of integers. Its rows repeat like those of Heads.
struct RowIntegers {
  const int32_t* data;
  int rows, width;

  JAXOPS_HD bool present() const { return rows > 0; }
  JAXOPS_HD const int32_t* Row(int row) const { return data + int64_t{Wrap(row, rows)} * width; }
  JAXOPS_HD int ValueOr(int row, int absent) const { return present() ? *Row(row) : absent; }
};

// A view of an optional bias or mask, which has a value for each pair of a query and a key. Its
// shape is (vmapped elements, rows per element, query heads, queries, keys), with an extent of 1 on
// each broadcast axis.
struct PairwiseArray {
  char* data;
  int elements, rows, heads, queries, keys;

  JAXOPS_HD bool present() const { return elements > 0; }
  JAXOPS_HD int64_t matrices() const { return int64_t{elements} * rows * heads; }
  JAXOPS_HD int64_t matrix_size() const { return int64_t{queries} * keys; }
  JAXOPS_HD int query_stride() const { return queries > 1 ? keys : 0; }
  JAXOPS_HD int key_stride() const { return keys > 1; }

  JAXOPS_HD int64_t Matrix(int row, int rows_per_element, int head) const {
    const int element = elements > 1 ? row / rows_per_element : 0;
    return (int64_t{element} * rows + Wrap(row, rows)) * heads + (heads > 1 ? head : 0);
  }
};

// The positions [begin, end).
struct Range {
  int begin, end;

  JAXOPS_HD bool empty() const { return begin >= end; }
  JAXOPS_HD int size() const { return Max(end - begin, 0); }
};

JAXOPS_HD inline Range Overlap(Range a, Range b) {
  return {Max(a.begin, b.begin), Min(a.end, b.end)};
}

// The diagonal band of one row's score matrix that the lengths, the causal mask and the sliding
// window leave visible.
//
// The outer axis is the one that a kernel divides among its tasks, and the inner axis is the one
// that each task loops over. Queries are the outer axis, except when computing the gradients of
// keys and values. Outer position i sees inner position j if
//   i < outer_end, j < inner_end and low <= j - i <= high.
struct Band {
  int outer_end, inner_end, low, high;

  JAXOPS_HD Band Transposed() const { return {inner_end, outer_end, -high, -low}; }

  JAXOPS_HD Range SeenByAny(Range outer) const {
    outer.end = Min(outer.end, outer_end);
    if (outer.empty()) return {0, 0};
    return {Max(outer.begin + low, 0), Min(outer.end + high, inner_end)};
  }

  JAXOPS_HD Range SeenBy(int i) const { return SeenByAny({i, i + 1}); }

  JAXOPS_HD bool AllSeeAll(Range outer, Range inner) const {
    return outer.end <= outer_end && inner.end <= inner_end && inner.begin >= outer.end - 1 + low &&
           inner.end - 1 <= outer.begin + high;
  }
};

// The optional page table of a KV cache. Each vmapped element has its own pool of pages.
struct Pages {
  RowIntegers table;
  int size, pool;

  JAXOPS_HD bool InPool(int page) const { return 0 <= page && page < pool; }

  // Returns the slot of a position, or -1 if its page is outside the pool. `page_ids` is one row of
  // the table.
  JAXOPS_HD int64_t SlotInPool(const int32_t* page_ids, int position) const {
    const int page = page_ids[position / size];
    return InPool(page) ? int64_t{page} * size + position % size : -1;
  }
};

// What a call does with the KV cache that Problem::key and Problem::value are.
enum class CacheUse {
  kNone,
  kReads,    // The queries see all that it holds.
  kAppends,  // A row's last key is at the position of its last query.
  // Likewise, but token i is in slot i mod capacity. Positions count from the oldest token that the
  // cache held before the call. New tokens are read from the operands, and stored last.
  kRolls
};

// Where a key or value is. A slot of -1 means that its page is outside the pool.
struct Location {
  const Heads* array;
  int64_t slot;
};

struct RowToken {
  int row, token;
};

struct Problem {
  int rows, rows_per_element;
  Heads query, key, value;  // In a paged cache, the rows of key and value are pages.
  int keys;                 // The number of positions that a row's keys can have.
  PairwiseArray bias, mask;
  FloatType bias_type;
  // With a cache, query_offset holds the rows' lengths before the call, or key_lengths does if the
  // call only reads.
  RowIntegers query_lengths, key_lengths, query_offset, query_segments, key_segments;
  int64_t left, right;    // The sliding window, to each side of the query.
  RowIntegers window;     // (vmapped elements, 2): a traced window, which replaces those.
  double scale, softcap;  // A softcap of 0 means none.
  Heads sinks;            // (vmapped elements, 1, N, 1): one more logit of each head, or no data.
  Dropout dropout;

  CacheUse cache_use = CacheUse::kNone;
  int capacity = 0;  // The number of tokens that a row of the cache has room for.
  Pages pages = {};
  Heads new_key = {}, new_value = {};
  // (vmapped elements, rows, 1, M, M): which of a row's first M new tokens see each other.
  PairwiseArray new_mask = {};
  // Packed tokens: the queries, the new tokens and the results have one row for each vmapped
  // element, in which each row of the problem starts at its entry here. The rows are adjacent, in
  // order, and within the array.
  RowIntegers query_starts = {};
  // Packed rows with another number of queries count as empty, and are left to another kernel.
  Range query_counts = {0, kMaxTokens + 1};

  // The size of a GQA group: the number of query heads that share a KV head.
  JAXOPS_HD int group() const { return query.heads / key.heads; }
  JAXOPS_HD bool is_packed() const { return query_starts.present(); }
  JAXOPS_HD bool rolls() const { return cache_use == CacheUse::kRolls; }
  JAXOPS_HD bool appends() const { return cache_use == CacheUse::kAppends || rolls(); }
  // Whether a row's keys are consecutive slots of floats.
  JAXOPS_HD bool has_plain_keys() const {
    return !pages.table.present() && !rolls() && !key.has_bytes();
  }
  JAXOPS_HD bool has_aligned_keys() const {
    return key.is_aligned() && value.is_aligned() && new_key.is_aligned() && new_value.is_aligned();
  }
  JAXOPS_HD int ElementOf(int row) const {
    return row < rows_per_element ? 0 : row / rows_per_element;
  }

  JAXOPS_HD int64_t Left(int row) const {
    return window.present() ? window.Row(ElementOf(row))[0] : left;
  }
  JAXOPS_HD int64_t Right(int row) const {
    return window.present() ? window.Row(ElementOf(row))[1] : right;
  }

  JAXOPS_HD int QueryCount(int row) const {
    const int count = Clamp(query_lengths.ValueOr(row, query.tokens), 0, query.tokens);
    return query_counts.begin <= count && count < query_counts.end ? count : 0;
  }

  // The position of the row's first query among its keys.
  JAXOPS_HD int Offset(int row) const {
    const int offset = query_offset.ValueOr(row, 0);
    return rolls() ? Min(offset, capacity) : offset;
  }

  // Returns the band with the queries as its outer axis.
  JAXOPS_HD Band BandOf(int row) const {
    const int64_t offset = Offset(row);
    const int queries = QueryCount(row);
    const int64_t length = appends() ? offset + queries : key_lengths.ValueOr(row, keys);
    return {.outer_end = queries,
            .inner_end = static_cast<int>(Clamp<int64_t>(length, 0, keys)),
            .low = static_cast<int>(Clamp<int64_t>(offset - Left(row), -kMaxTokens, kMaxTokens)),
            .high = static_cast<int>(Clamp<int64_t>(offset + Right(row), -kMaxTokens, kMaxTokens))};
  }

  // The slot of a row's token in an array that has the queries' tokens.
  JAXOPS_HD int64_t TokenSlot(const Heads& array, int row, int token) const {
    return is_packed() ? array.Slot(ElementOf(row), *query_starts.Row(row) + token)
                       : array.Slot(row, token);
  }

  // The number of slots in a result, and the inverse of TokenSlot for one. Packed slots that no row
  // owns are tokens past the length of the last row.
  JAXOPS_HD int64_t result_slots() const {
    return int64_t{is_packed() ? rows / rows_per_element : rows} * query.tokens;
  }
  JAXOPS_HD RowToken TokenAt(int64_t slot) const {
    const int line = slot / query.tokens, token = slot % query.tokens;
    if (!is_packed()) return {line, token};
    int row = line * rows_per_element;
    for (int end = row + rows_per_element; row + 1 < end;) {
      const int middle = (row + end) / 2;
      *query_starts.Row(middle) <= token ? row = middle : end = middle;
    }
    return {row, token - *query_starts.Row(row)};
  }

  // The first page of the row's pool in `key` or `value`. A pool that is only read may be shared by
  // all vmapped elements.
  JAXOPS_HD int FirstPage(const Heads& array, int row) const {
    return array.rows > pages.pool ? ElementOf(row) * pages.pool : 0;
  }

  // The index of position 0 among the row's slots.
  JAXOPS_HD int Rotation(int row) const {
    return rolls() ? (*query_offset.Row(row) - Offset(row)) % capacity : 0;
  }

  JAXOPS_HD int Rotated(int position, int rotation) const {
    return rotation > 0 && position >= capacity - rotation ? position + rotation - capacity
                                                           : position + rotation;
  }

  // The slot of index [0, capacity) of a row in `key` or `value`, or -1 if its page is outside the
  // pool.
  JAXOPS_HD int64_t StoredSlot(const Heads& array, int row, int index) const {
    if (!pages.table.present()) return array.Slot(row, index);
    const int64_t slot = pages.SlotInPool(pages.table.Row(row), index);
    return slot < 0 ? -1 : int64_t{FirstPage(array, row)} * pages.size + slot;
  }

  // Where the key or the value at a position in [0, keys) is read from.
  JAXOPS_HD Location Locate(bool is_value, int row, int position) const {
    const Heads &stored = is_value ? value : key, &fresh = is_value ? new_value : new_key;
    if (!rolls()) return {&stored, StoredSlot(stored, row, position)};
    if (position >= Offset(row)) return {&fresh, TokenSlot(fresh, row, position - Offset(row))};
    return {&stored, StoredSlot(stored, row, Rotated(position, Rotation(row)))};
  }

  // Whether new_mask hides a new token from a query. Both count from the row's first new token.
  JAXOPS_HD bool HidesNewToken(int row, int query_token, int key_token) const {
    const unsigned size = new_mask.keys;
    return unsigned(query_token) < size && unsigned(key_token) < size &&
           !new_mask.data[(new_mask.Matrix(row, rows_per_element, 0) * size + query_token) * size +
                          key_token];
  }
};

// The outputs of a forward pass. log_sum_exp and normalizers may each be null.
struct ForwardResults {
  Heads out;
  void* log_sum_exp;  // (rows, T, N), in the compute dtype. It includes the sink.
  // (rows, T, N, 2), in the compute dtype: the two terms of the log-sum-exp, in the units of the
  // platform's backward pass. The first is a score near the query's maximum, and the second is the
  // logarithm of the sum of its weights and its sink's. They are kept apart because, with a bias of
  // -1e9, adding them would round the second away.
  void* normalizers;
};

}  // namespace jaxops::attention
