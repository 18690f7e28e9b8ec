// The best rows that a thread has found for its query, sorted. Call it inside WithSimd.
//
// Rows that beat the worst are buffered until there are enough to be worth a merge. The merge ranks
// them by counting, since a branch on a comparison would be mispredicted half the time.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/knn/tree/traversal.h"

namespace jaxops::knn {

// Bit i says whether holds(i).
template <class Word, class Test>
uint32_t Ballot(Test holds) {
  Word ballot = 0;
#pragma omp simd reduction(| : ballot)
  for (Word i = 0; i < kFanOut; ++i) ballot |= Word{holds(i)} << i;
  return ballot;
}

template <class T>
class BestRowsOnCpu {
 public:
  explicit BestRowsOnCpu(int capacity)
      : capacity_(capacity), sorted_(capacity + kFanOut), taken_(capacity + kFanOut) {}

  // Only a row that ranks before this can enter.
  Rank<T> worst() const { return (*this)[capacity_ - 1]; }

  // Valid after Merge.
  Rank<T> operator[](int slot) const { return slot < size_ ? sorted_[slot] : Rank<T>::None(); }

  void Clear() { size_ = 0; }

  // Starts from a full list, sorted.
  void Load(const Rank<T>* ranks) {
    std::copy_n(ranks, capacity_, sorted_.begin());
    size_ = capacity_;
  }

  // Offers the rows of a leaf that have a bit in `entering`.
  void Offer(const top_k::KeyFor<T>* bits, const int32_t* rows, uint32_t entering) {
    if (count_ + CountBits(entering) > kFanOut) Merge();
    int count = count_;
    for (; entering; entering &= entering - 1, ++count) {
      bits_[count] = bits[LowestBit(entering)];
      rows_[count] = rows[LowestBit(entering)];
    }
    count_ = count;
    if (count >= MergeBatchSize(capacity_)) Merge();
  }

  void Merge() {
    const int count = count_;
    if (count == 0) return;
    Word slots[kFanOut];
    FindSlots(slots);
    int lowest = size_;
    for (int i = 0; i < count; ++i) taken_[slots[i]] = 1, lowest = Min<int>(lowest, slots[i]);
    // An entry shifts by the number of new rows that are inserted before it.
    Rank<T>* sorted = sorted_.data();
    int32_t* taken = taken_.data();
    for (int to = size_ + count - 1, below = count; to >= lowest; --to) {
      below -= std::exchange(taken[to], 0);
      sorted[to] = sorted[to - below];
    }
    for (int i = 0; i < count; ++i) sorted[slots[i]] = pending(i);
    size_ = Min(size_ + count, capacity_);
    count_ = 0;
  }

 private:
  using Word = std::make_signed_t<top_k::KeyFor<T>>;  // Vectors compare signed integers.

  Rank<T> pending(int i) const {
    return {static_cast<uint32_t>(rows_[i]), static_cast<top_k::KeyFor<T>>(bits_[i])};
  }

  // For each pending row, how many sorted and pending rows rank before it.
  void FindSlots(Word (&slots)[kFanOut]) const {
    constexpr int kBlock = 8;
    for (int first = 0; first < count_; first += kBlock) {
      Word before[kBlock] = {};
      for (int j = 0; j < count_; ++j) {
#pragma omp simd
        for (int i = 0; i < kBlock; ++i) {
          before[i] += bits_[j] < bits_[first + i] + (rows_[j] < rows_[first + i]);
        }
      }
#pragma omp simd
      for (int i = 0; i < kBlock; ++i) slots[first + i] = before[i];
    }
    for (int i = 0; i < count_; ++i) {
      const Rank<T> rank = pending(i);
      int before = 0;
      for (unsigned left = size_; left > 0; left /= 2) {
        const int step = (left + 1) / 2;
        before += step & -int{sorted_[before + step - 1] < rank};
      }
      slots[i] += before;
    }
  }

  const int capacity_;
  int size_ = 0, count_ = 0;  // Sorted rows, and pending rows.
  std::vector<Rank<T>> sorted_;
  std::vector<int32_t> taken_;                    // Zero between merges.
  Word bits_[kFanOut] = {}, rows_[kFanOut] = {};  // The pending rows.
};

}  // namespace jaxops::knn
