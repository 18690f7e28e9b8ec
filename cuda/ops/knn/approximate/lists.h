// Each query's nearest rows so far, by rounded distance.
#pragma once

#include "ops/knn/search.h"

namespace jaxops::knn::approximate {

// The distance is half the squared Euclidean one, or the negated dot product, of the FloatRows.
struct alignas(8) Entry {
  float distance = kInfinity<float>;
  int32_t row = -1;
};

// The lists are sorted, with the empty entries last, and have no repeats.
struct Lists {
  Entry* entries;
  int length;

  JAXOPS_HD Entry* operator[](int64_t query) const { return entries + query * length; }

  // A row must be nearer than this to enter the list.
  JAXOPS_HD float limit(int64_t query) const { return (*this)[query][length - 1].distance; }

  JAXOPS_HD bool Contains(int64_t query, int32_t row, int first = 0) const {
    const Entry* list = (*this)[query];
    int matches = 0;
    JAXOPS_UNROLL_BY(4)
    for (int i = first; i < length; ++i) matches += list[i].row == row;
    return matches > 0;
  }

  // The entry must be below the limit.
  JAXOPS_HD void Insert(int64_t query, Entry entry) const {
    Entry* list = (*this)[query];
    int slot = length - 1;
    for (; slot > 0 && list[slot - 1].distance > entry.distance; --slot)
      list[slot] = list[slot - 1];
    list[slot] = entry;
  }
};

// The lists of some queries, as rerank.h reads them.
struct ChosenLists {
  Lists lists;
  int64_t chosen;
  const int32_t* queries;
  int others;
  bool scans_short_lists;

  JAXOPS_HD int64_t count() const { return chosen; }
  JAXOPS_HD int capacity() const { return lists.length; }
  JAXOPS_HD int32_t query(int64_t list) const { return queries[list]; }
  JAXOPS_HD bool is_active(int64_t) const { return true; }
  JAXOPS_HD int32_t row(int64_t list, int slot) const { return lists[queries[list]][slot].row; }
  JAXOPS_HD static int32_t Diagnostic(int) { return kApproximated; }

  // Leaves out the spare entries that rounding cannot have put behind the last wanted one.
  JAXOPS_HD int size(int64_t list) const {
    constexpr float kDoubt = 0x1p-7;
    const Entry* entries = lists[queries[list]];
    const Entry last = entries[others - 1];
    if (last.row < 0 && scans_short_lists) return capacity() + 1;
    int size = others;
    while (size > 0 && entries[size - 1].row < 0) --size;
    const float doubtful = last.distance + kDoubt * std::abs(last.distance);
    while (size < lists.length && entries[size].row >= 0 && entries[size].distance <= doubtful)
      ++size;
    return size;
  }
};

}  // namespace jaxops::knn::approximate
