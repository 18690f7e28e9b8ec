// Prefetches scattered rows a cache line at a time, from the inner loop of other work. A burst of
// prefetches would stall the core, which can wait for only a few lines at once.
#pragma once

#include <utility>
#include <vector>

#include "common/basics.h"
#include "common/cpu/vector.h"

namespace jaxops {

class Lookahead {
 public:
  // Notes values that will be needed next. There must be at least one.
  template <class T>
  void Add(const T* values, int64_t count) {
    // A prefetch waits for the translation of a new page. Here those of all the rows overlap.
    __builtin_prefetch(values);
    __builtin_prefetch(values + count - 1);
    const uintptr_t first = reinterpret_cast<uintptr_t>(values);
    const size_t added = CeilDiv(first % kLineBytes + count * sizeof(T), kLineBytes);
    if (noted_ + added > lines_.size()) lines_.resize(2 * (noted_ + added));
    uintptr_t* const lines = &lines_[noted_];
    for (size_t i = 0; i < added; ++i) lines[i] = first + i * kLineBytes;
    noted_ += added;
  }

  // Spreads the lines that were noted evenly over the next calls of Step, at most `steps`.
  void SpreadOver(int64_t steps) {
    stride_ = (std::exchange(noted_, 0) << kFractionBits) / Max(steps, 1);
    at_ = 0;
  }

  // It has no branch, so it may fetch the same line again.
  void Step() {
    constexpr int kRead = 0, kIntoL2 = 2;
    __builtin_prefetch(reinterpret_cast<const void*>(lines_[at_ >> kFractionBits]), kRead, kIntoL2);
    at_ += stride_;
  }

 private:
  static constexpr int kFractionBits = 24;

  // Never empty, so that Step always has a line.
  std::vector<uintptr_t> lines_{reinterpret_cast<uintptr_t>(this)};
  uint64_t noted_ = 0, stride_ = 0, at_ = 0;
};

}  // namespace jaxops
