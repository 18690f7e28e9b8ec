// The sizes of a search: when the filter pays, how long its lists are, and the scratch of a scan.
#pragma once

#include "ops/top_k/select_plan.h"

namespace jaxops {

struct FilterPolicy {
  static constexpr int64_t kMostNeighbors = 1024;  // A list must fit shared memory.
  static constexpr int64_t kFewestQueries = 5;     // Fewer are scanned before the copy is made.

  // A round leaves k candidates and the next adds up to 2k. The rest is for chance and near ties.
  static constexpr int64_t Capacity(int64_t k) { return 5 * k + 149; }

  static constexpr bool Pays(int64_t queries, int64_t rows, int64_t k) {
    return k <= kMostNeighbors && queries >= kFewestQueries && rows >= 4 * Capacity(k) &&
           Max(queries, rows) <= 1 << 30;
  }
};

// What a search may use: twice its input, and 2 KB for each query at k = 15.
constexpr int64_t ScratchAllowance(int64_t input_bytes, int64_t queries, int64_t k) {
  return 2 * input_bytes + queries * (8 * FilterPolicy::Capacity(Min<int64_t>(k, 1 << 20)) + 208);
}

struct ScanPlan {
  // A larger matrix would save no time.
  static constexpr int64_t kAmpleBytes = 1 << 30;

  Platform platform;
  int64_t rows, k;
  int real_bytes;

  int64_t Bytes(int64_t queries) const {
    return RoundUp(queries * rows * real_bytes, Arena::kAlignment) +
           SelectScratchBytes(platform, {queries, rows, k}, real_bytes);
  }

  // The most queries, up to `wanted`, that can go at once. Never fewer than one.
  int64_t QueriesWithin(int64_t bytes, int64_t wanted) const {
    int64_t low = 1, high = Min(wanted, bytes / Max<int64_t>(rows * real_bytes, 1));
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      Bytes(middle) <= bytes ? low = middle : high = middle - 1;
    }
    return low;
  }
};

}  // namespace jaxops
