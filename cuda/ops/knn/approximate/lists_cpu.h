// Vector forms of Lists::Contains and Lists::Insert, for code inside WithSimd. No branch depends on
// the entries, so none is mispredicted.
#pragma once

#include <bit>
#include <cstddef>

#include "common/cpu/vector.h"
#include "ops/knn/approximate/lists.h"

namespace jaxops::knn::approximate {

template <int kMaxBytes>
class VectorList {
 public:
  // The length of the lists must be a multiple of four.
  VectorList(Lists lists, int64_t query) : entries_(lists[query]), length_(lists.length) {}

  bool Contains(int32_t row) const {
    Halves matches = {};
    for (int i = 0; i < length_; i += kEntries) matches |= reinterpret_cast<Halves>(at(i)) == row;
    return SumOfLanes<uint64_t, kBytes>(reinterpret_cast<Words>(matches) >> 32) != 0;
  }

  // Each slot that is farther than the entry takes it, or the slot before if that is farther too.
  void Insert(Entry entry) const {
    const Words repeated = BitCast<uint64_t>(entry) - Words{};
    const auto update = [&](int first, const Words& before) {
      Words incoming = repeated;
      TakeIfFarther(incoming, before, before, entry.distance);
      TakeIfFarther(at(first), incoming, at(first), entry.distance);
    };
    for (int i = length_ - kEntries; i > 0; i -= kEntries) update(i, at(i - 1));
    Words before = repeated;
    for (int i = 1; i < kEntries; ++i) before[i] = at(0)[i - 1];
    update(0, before);
  }

 private:
  static constexpr int kBytes = Min(kMaxBytes, 32), kEntries = kBytes / sizeof(Entry);
  // A word is an entry, with the distance in its low half and the row in its high half.
  using Words = Simd<uint64_t, kBytes>;
  using Halves = Simd<int32_t, kBytes>;
  using Floats = Simd<float, kBytes>;
  static_assert(std::endian::native == std::endian::little && offsetof(Entry, row) == 4);

  Words& at(int slot) const { return *reinterpret_cast<Words*>(entries_ + slot); }

  // Copies the words of `from` where those of `tested` are farther than `distance`.
  static void TakeIfFarther(Words& to, const Words& from, const Words& tested, float distance) {
    const Words high = reinterpret_cast<Words>(reinterpret_cast<Floats>(tested) > distance) << 32;
    to ^= (to ^ from) & (high | high >> 32);
  }

  Entry* entries_;
  int length_;
};

}  // namespace jaxops::knn::approximate
