// Thins out rows that are repeated many times. k-means cannot split them, so they would make one
// huge leaf, yet no query needs more than a list's worth of them.
#pragma once

#include "common/atomics.h"
#include "common/driver.h"
#include "ops/knn/approximate/probe.h"

namespace jaxops::knn::approximate {

// A hash table, with open addressing, of the rows' fingerprints.
struct Copies {
  int64_t slots;
  uint64_t* fingerprints;  // 0 in an empty slot.
  int32_t* counts;
  uint32_t* slot_of_item;
  int32_t* leaf_sizes;

  static Copies Take(Arena& scratch, int64_t rows, int leaves) {
    return {2 * rows, scratch.take<uint64_t>(2 * rows), scratch.take<int32_t>(2 * rows),
            scratch.take<uint32_t>(rows), scratch.take<int32_t>(leaves + 1)};
  }

  JAXOPS_HD uint32_t Add(uint64_t fingerprint) const {
    for (int64_t slot = (fingerprint >> 1) % slots;; slot = (slot + 1) % slots) {
      if (AtomicLoad(fingerprints[slot]) == 0)
        AtomicReplace<uint64_t>(fingerprints[slot], 0, fingerprint);
      if (AtomicLoad(fingerprints[slot]) == fingerprint) return AtomicAdd(counts[slot], 1), slot;
    }
  }
};

// Gives surplus copies the label `leaves`, which is that of the rows without a leaf. About `kept`
// copies of a row stay. Only the rows of large leaves are read.
template <class T>
void ThinCopies(const Device& device, Condition condition, Copies copies, FloatRows<T> rows,
                Shuffle row_of_item, int32_t* labels, int leaves, int kept) {
  const int64_t items = rows.points.count, large = 4 * CeilDiv(items, leaves);
  Clear(device, copies.fingerprints, copies.slots * sizeof(uint64_t));
  Clear(device, copies.counts, copies.slots * sizeof(int32_t));
  Clear(device, copies.leaf_sizes, leaves * sizeof(int32_t));
  ForEachIf(device, condition, items, [=] JAXOPS_HD(int64_t item) {
    if (labels[item] < leaves) AtomicAdd(copies.leaf_sizes[labels[item]], 1);
  });
  const auto is_suspect = [=] JAXOPS_HD(int64_t item) {
    return labels[item] < leaves && copies.leaf_sizes[labels[item]] > large;
  };
  ForEachIf(device, condition, items, [=] JAXOPS_HD(int64_t item) {
    if (!is_suspect(item)) return;
    const auto row = rows[row_of_item(item)];
    uint32_t low = 0, high = 0;
    for (uint32_t j = 0; j < rows.points.dims; ++j) {
      const uint32_t mixed = Scramble(BitCast<uint32_t>(rows.at(row, j)) + j * 0x9e3779b9u);
      low += mixed, high += Scramble(mixed + j);
    }
    copies.slot_of_item[item] = copies.Add(uint64_t{high} << 32 | low | 1);
  });
  ForEachIf(device, condition, items, [=] JAXOPS_HD(int64_t item) {
    if (!is_suspect(item)) return;
    if (uint64_t{Scramble(item)} * copies.counts[copies.slot_of_item[item]] >> 32 >= uint64_t(kept))
      labels[item] = leaves;
  });
}

}  // namespace jaxops::knn::approximate
