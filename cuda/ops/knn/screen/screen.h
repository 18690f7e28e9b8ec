// What the two screens share. Like the filter, a screen rules rows out by low-precision products.
// It reads rows as they are stored and ranks the others as it finds them, so it has no lists that
// could overflow. docs/internals/screens.md describes them.
#pragma once

#include "ops/distances/stored_rows.h"
#include "ops/knn/plan.h"
#include "ops/top_k/order.h"

namespace jaxops::knn {

using distances::StoredRows;

// A distance's key above a row's index, so that one comparison orders by both.
struct RankedEntry {
  static constexpr uint64_t kNone = kLargest<uint64_t>;

  JAXOPS_HD static uint64_t Of(float distance, int32_t row) {
    return distance < kInfinity<float> ? uint64_t{top_k::RealKey(distance)} << 32 | row : kNone;
  }
  JAXOPS_HD static int32_t Row(uint64_t entry) { return static_cast<int32_t>(entry); }
  JAXOPS_HD static float Distance(uint64_t entry) {
    return entry == kNone ? kInfinity<float> : top_k::RealOfKey<float>(entry >> 32);
  }
};

struct ScreenedSearch {
  Search<float> search;  // Its Points give only the numbers of rows.
  StoredRows queries, data;

  // Stands in where only the size of the scratch is wanted.
  static ScreenedSearch ForCounting() {
    Array indices;
    indices.dtype.bytes = sizeof(int32_t);
    return {{{}, {}, 0, 0, {}, {}, {}, {}, 0, nullptr, Indices(indices), nullptr}, {}, {}};
  }

  JAXOPS_HD ScreenedSearch from(int64_t element) const {
    return {search.slice(element, 1), queries.from(element), data.from(element)};
  }

  // The slots before those that are ranked.
  JAXOPS_HD int fixed_slots() const { return search.self == Self::kFirst; }
  JAXOPS_HD int ranked_slots() const { return search.k - fixed_slots(); }

  JAXOPS_HD bool competes(int64_t query, int32_t row) const {
    return row >= 0 && ranked_slots() > 0 && (search.self == Self::kCompetes || row != query);
  }

  JAXOPS_HD void write(int64_t query, int slot, uint64_t entry) const {
    search.write(query, slot, RankedEntry::Distance(entry), RankedEntry::Row(entry));
  }
};

}  // namespace jaxops::knn
