// A sample of the rows goes into a hash table. Only if a row occurs twice in it are all rows read.
// Each is then compared with the table's example, so a collision of hashes cannot lose a row.
#include "ops/knn/copies.h"

#include "common/atomics.h"
#include "ops/distances/row_loops.h"

namespace jaxops::knn {
namespace {

using distances::RowGroup;

// Orders rows so that an atomic maximum finds the first one, and zero means none. It is its own
// inverse.
JAXOPS_HD int32_t Precedence(int32_t row) { return kLargest<int32_t> - row; }

// One table for each element of the batch, with open addressing.
struct CopyTable {
  int64_t rows;
  int kept, stride;  // One row of every `stride` is sampled.
  int64_t samples, slots;
  uint64_t* fingerprints;
  int32_t *counts, *examples;
  int32_t* firsts;  // (slots, kept), in order.
  int32_t* found;   // Whether any row was sampled twice.

  CopyTable(Arena& scratch, const SearchShape& shape)
      : rows(shape.rows),
        kept(shape.k + 1),
        stride(Max(kept, 16)),
        samples(CeilDiv(rows, stride)),
        slots(samples + samples / 2 + 1),
        fingerprints(scratch.take<uint64_t>(shape.batch * slots)),
        counts(scratch.take<int32_t>(shape.batch * slots)),
        examples(scratch.take<int32_t>(shape.batch * slots)),
        firsts(scratch.take<int32_t>(shape.batch * slots * kept)),
        found(scratch.take<int32_t>(1)) {}

  // The slot with this fingerprint, or else an empty one, which is claimed if it `inserts`.
  JAXOPS_HD int64_t Find(int64_t element, uint64_t fingerprint, bool inserts) const {
    for (int64_t i = (fingerprint >> 32) * slots >> 32;; i = i + 1 < slots ? i + 1 : 0) {
      uint64_t& slot = fingerprints[element * slots + i];
      if (inserts && AtomicLoad(slot) == 0) AtomicReplace<uint64_t>(slot, 0, fingerprint);
      if (const uint64_t held = AtomicLoad(slot); held == fingerprint || held == 0) {
        return element * slots + i;
      }
    }
  }

  // Each place keeps the better of two rows and passes the other on, so the outcome does not depend
  // on the order of the calls.
  JAXOPS_HD void Offer(int64_t slot, int32_t row) const {
    int32_t* const places = firsts + slot * kept;
    int32_t moving = Precedence(row);
    if (moving < AtomicLoad(places[kept - 1])) return;
    for (int i = 0; i < kept && moving != 0; ++i)
      moving = Min(AtomicMax(places[i], moving), moving);
  }
};

template <class Word>
struct WordRows {
  RawRows rows;
  int64_t count = rows.row_bytes / sizeof(Word);

  JAXOPS_HD const char* at(int64_t element, int64_t row) const {
    return rows.bytes + element * rows.batch_stride + row * rows.row_bytes;
  }

  JAXOPS_HD static uint32_t Read(const char* row, int64_t j) {
    return LoadAligned<Word>(row + j * sizeof(Word));
  }

  JAXOPS_ON_DEVICE uint64_t Fingerprint(RowGroup group, const char* row) const {
    uint32_t low = 0, high = 0;
    JAXOPS_UNROLL_BY(8)
    for (int64_t j = group.rank(); j < count; j += group.kSize) {
      const uint32_t mixed = Scramble(Read(row, j) + static_cast<uint32_t>(j) * 0x9e3779b9u);
      low += mixed, high += mixed * (mixed >> 7 | 1);
    }
    return uint64_t{Scramble(group.Sum(high))} << 32 | group.Sum(low) | 1;
  }

  JAXOPS_ON_DEVICE bool AreEqual(RowGroup group, const char* a, const char* b) const {
    uint32_t differing = 0;
    JAXOPS_UNROLL_BY(8)
    for (int64_t j = group.rank(); j < count; j += group.kSize)
      differing |= Read(a, j) ^ Read(b, j);
    return group.Sum(int{differing != 0}) == 0;
  }
};

// Leaves the slot of each popular row in `sources`, and -1 for the other rows.
template <class Word>
void FindPopularRows(const Device& device, int64_t batch, WordRows<Word> rows, Mask mask,
                     CopyTable table, SurplusCopies copies) {
  using distances::ForEachRow, distances::ForEachRowIf;
  ForEachRow(device, batch * table.samples, rows.count, [=] JAXOPS_ON_DEVICE(int64_t i, RowGroup group) {
    const int64_t element = i / table.samples, sample = i % table.samples;
    const int64_t row = sample * table.stride + Scramble(sample) % table.stride;
    if (row >= table.rows || !mask.from(element)[row]) return;
    const uint64_t fingerprint = rows.Fingerprint(group, rows.at(element, row));
    if (group.rank() > 0) return;
    const int64_t slot = table.Find(element, fingerprint, true);
    AtomicMax(table.examples[slot], Precedence(row));
    if (AtomicAdd(table.counts[slot], 1) == 1) AtomicStore(*table.found, 1);
  });
  const auto label = [=] JAXOPS_ON_DEVICE(int64_t i, RowGroup group) {
    const int64_t element = i / table.rows, row = i % table.rows;
    const char* const bytes = rows.at(element, row);
    const int64_t slot = table.Find(element, rows.Fingerprint(group, bytes), false);
    const bool is_popular =
        mask.from(element)[row] && table.counts[slot] > 1 &&
        rows.AreEqual(group, bytes, rows.at(element, Precedence(table.examples[slot])));
    if (group.rank() > 0) return;
    copies.sources[i] = is_popular ? slot - element * table.slots : -1;
    if (is_popular) table.Offer(slot, row);
  };
  ForEachRowIf(device, table.found, batch * table.rows, rows.count, label);
}

}  // namespace

int64_t CopyTableBytes(const Device&, const SearchShape& shape) {
  Arena counter;
  CopyTable(counter, shape);
  return counter.used();
}

Mask MaskSurplusCopies(const Device& device, const SearchShape& shape, RawRows rows, Mask mask,
                       SurplusCopies copies, Arena scratch) {
  const int64_t start = scratch.used();
  const CopyTable table(scratch, shape);
  Clear(device, table.fingerprints, scratch.used() - start);
  if (IsAligned(rows.bytes, 4) && rows.row_bytes % 4 == 0) {
    FindPopularRows(device, shape.batch, WordRows<uint32_t>{rows}, mask, table, copies);
  } else {
    FindPopularRows(device, shape.batch, WordRows<uint8_t>{rows}, mask, table, copies);
  }
  ForEach(device, shape.batch * shape.rows, [=] JAXOPS_HD(int64_t i) {
    const int64_t element = i / table.rows, row = i % table.rows;
    if (i == 0) *copies.found = *table.found;
    const int32_t slot = *table.found ? copies.sources[i] : -1;
    const int32_t last =
        slot < 0 ? 0 : table.firsts[(element * table.slots + slot + 1) * table.kept - 1];
    const bool is_surplus = last > Precedence(row);
    if (*table.found) copies.sources[i] = is_surplus ? Precedence(last) : -1;
    copies.kept[i] = !is_surplus && mask.from(element)[row];
  });
  return {{copies.kept, shape.rows}};
}

template <class T>
void AnswerSurplusCopies(const Device& device, const Search<T>& search, Integers indices,
                         SurplusCopies copies) {
  const int64_t rows = search.data.count, k = search.k;
  ForEachIf(device, {copies.found}, search.batch * rows * k, [=] JAXOPS_HD(int64_t i) {
    const int64_t query = i / k, slot = i % k, row = query % rows;
    if (copies.sources[query] < 0) return;
    const int64_t source = query - row + copies.sources[query];
    const bool is_self = search.self == Self::kFirst && slot == 0;
    search.write(query, slot, search.distances[source * k + slot],
                 is_self ? row : indices.get(0, source * k + slot));
    if (slot == 0) search.candidates[query] = search.candidates[source];
  });
}

template void AnswerSurplusCopies(const Device&, const Search<float>&, Integers, SurplusCopies);
template void AnswerSurplusCopies(const Device&, const Search<double>&, Integers, SurplusCopies);

}  // namespace jaxops::knn
