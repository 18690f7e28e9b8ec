// The neighbours that a thread has found for its query. Call it inside WithSimd.
//
// A search within a radius does not need its list until the end, so a short list is sorted just
// once. Any other goes through the merges of BestRowsOnCpu.
#pragma once

#include "ops/knn/tree/list_cpu.h"

namespace jaxops::knn {

template <class T>
class NeighborList {
 public:
  using Bits = top_k::KeyFor<T>;

  NeighborList(int capacity, bool may_defer) : merged_(capacity), may_defer_(may_defer) {}

  void Clear() {
    merged_.Clear();
    defers_ = may_defer_, count_ = 0;
  }

  // Only a row that ranks before this can enter.
  Rank<T> worst() const { return merged_.worst(); }

  // Valid after Finish, for the rows that were offered and fit.
  Rank<T> operator[](int slot) const { return defers_ ? sorted_[slot] : merged_[slot]; }

  // Offers those of 32 rows that have a bit in `entering`.
  void Offer(const Bits* bits, const int32_t* rows, uint32_t entering) {
    if (defers_ && count_ + kFanOut > kMaxDeferred) {
      defers_ = false;
      for (int i = 0; i < count_; i += kFanOut) Merge(bits_ + i, rows_ + i, LowBits(count_ - i));
    }
    if (!defers_) return Merge(bits, rows, entering);
    int count = count_;
    for (; entering; entering &= entering - 1, ++count) {
      bits_[count] = bits[LowestBit(entering)], rows_[count] = rows[LowestBit(entering)];
    }
    count_ = count;
  }

  // Ranks the rows by counting, with no branch on a comparison. For that, a key holds the leading
  // bits of a distance and is made unique by its position. An insertion sort settles the near ties.
  void Finish() {
    if (!defers_) return;
    const int count = count_;
    int32_t keys[kMaxDeferred];
    for (int i = 0; i < RoundUp(count, kFanOut); ++i) {
      keys[i] = (bits_[i] >> (8 * sizeof(T) - 32) & -kMaxDeferred) | i;
    }
    for (int first = 0; first < count; first += kFanOut) {
      int32_t before[kFanOut] = {};
      for (int j = 0; j < count; ++j) {
#pragma omp simd simdlen(kFanOut)
        for (int i = 0; i < kFanOut; ++i) before[i] += keys[j] < keys[first + i];
      }
      for (int i = first; i < Min(first + kFanOut, count); ++i) {
        sorted_[before[i - first]] = {static_cast<uint32_t>(rows_[i]), bits_[i]};
      }
    }
    for (int i = 1; i < count; ++i) {
      const Rank<T> rank = sorted_[i];
      if (sorted_[i - 1] < rank) continue;
      int slot = i;
      for (; slot > 0 && rank < sorted_[slot - 1]; --slot) sorted_[slot] = sorted_[slot - 1];
      sorted_[slot] = rank;
    }
  }

 private:
  static constexpr int kMaxDeferred = 256;

  void Merge(const Bits* bits, const int32_t* rows, uint32_t entering) {
    const Bits worst = merged_.worst().bits;
    merged_.Offer(bits, rows, entering & Ballot<Bits>([&](int i) { return bits[i] <= worst; }));
    merged_.Merge();
  }

  BestRowsOnCpu<T> merged_;
  const bool may_defer_;
  bool defers_ = false;
  int count_ = 0;
  Bits bits_[kMaxDeferred] = {};
  int32_t rows_[kMaxDeferred] = {};
  Rank<T> sorted_[kMaxDeferred];
};

}  // namespace jaxops::knn
