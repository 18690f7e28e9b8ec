// A team's hold on a row. NVRTC can compile this header.
#pragma once

#include "ops/transformer/pieces.cuh"
#include "ops/transformer/team.cuh"

namespace jaxops::transformer {

// The threads take a row's pieces by turns, and each has room for kHeld. A row that is longer than
// all of that is taken a span at a time.
template <int kSize, int kHeld>
class Spans {
 public:
  __device__ Spans(int64_t width, const RowTeam& team)
      : width_(width), first_(team.rank() * kSize), step_(team.size() * kSize) {}

  // Calls visit(i, column) for each piece i that this thread has of the present span.
  template <class Visit>
  __device__ void ForOwn(Visit visit) const {
    const int count = Min<int64_t>(width_ - start_, length()) - first_;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * step_ < count) visit(i, start_ + first_ + i * step_);
    }
  }

  template <class T>
  __device__ void Load(Piece<T, kSize> (&pieces)[kHeld], const T* row) const {
    for (auto& piece : pieces) piece = {};
    ForOwn([&](int i, int64_t column) { pieces[i] = Piece<T, kSize>::Load(row + column); });
  }

  // Calls load() and use() for each span.
  template <class Load, class Use>
  __device__ void GoForward(Load load, Use use) {
#pragma unroll 1
    for (start_ = 0;; start_ += length()) {
      load(), use();
      if (start_ + length() >= width_) return;
    }
  }

  // The same backward, from the span that is still loaded. So a short row is read once, and a long
  // one where the caches last had it.
  template <class Load, class Use>
  __device__ void GoBack(Load load, Use use) {
#pragma unroll 1
    for (; use(), start_ > 0; load()) start_ -= length();
  }

 private:
  __device__ int length() const { return kHeld * step_; }

  int64_t width_, start_ = 0;
  int first_, step_;
};

}  // namespace jaxops::transformer
