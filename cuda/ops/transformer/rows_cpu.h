// The CPU kernels on rows compute in Wide, which is float or double. Narrower arrays pass through a
// buffer in the cache, so a number is converted once, and a kernel is compiled for two types only.
#pragma once

#include <vector>

#include "common/array.h"

namespace jaxops::transformer {

// A strip of this many numbers is worth a call to convert it, and a few fit the nearest cache.
inline constexpr int64_t kStrip = 512;

// These convert the items [first, first + count) of an array of any floating type.
template <class Wide>
void Widen(const Array& array, int64_t first, int64_t count, Wide* to);
void Round(const float* from, const Array& array, int64_t first, int64_t count);

// One thread's view of an operand. An absent one is all `neutral`, and a shared one is widened
// once.
template <class Wide>
class Reader {
 public:
  explicit Reader(const Array& array, Wide neutral = 0)
      : array_(array), stride_(array.stride()), total_(array.total()), neutral_(neutral) {}

  // Items from `index` on, of an element of the batch. They may run on through whole elements, and
  // they last until the next call.
  const Wide* Read(int64_t element, int64_t index, int64_t count) {
    const int64_t first = element * stride_ + index;
    if (array_.present && array_.dtype.bytes == sizeof(Wide) && first + count <= total_) {
      return static_cast<const Wide*>(array_.data) + first;
    }
    if (first != first_ || count > std::ssize(buffer_)) Load(first, count);
    return buffer_.data();
  }

 private:
  [[gnu::noinline]] void Load(int64_t first, int64_t count) {
    buffer_.resize(count, neutral_), first_ = first;
    if (!array_.present) return;
    const int64_t stored = Min(count, total_ - first);
    Widen(array_, first, stored, buffer_.data());
    // What the batch shares repeats.
    for (int64_t i = stored; i < count; ++i) buffer_[i] = buffer_[i - stored];
  }

  const Array& array_;
  int64_t stride_, total_, first_ = 0;
  Wide neutral_;
  std::vector<Wide> buffer_;
};

// One thread's view of a result. Only floats are ever rounded.
template <class Wide>
class Writer {
 public:
  explicit Writer(const Array& array) : array_(array) {}

  // Calls fill(items) to set the items [first, first + count).
  void Fill(int64_t first, int64_t count, auto fill) {
    const bool rounds = array_.dtype.bytes != sizeof(Wide);
    if (rounds) buffer_.resize(count);
    fill(rounds ? buffer_.data() : static_cast<Wide*>(array_.data) + first);
    if constexpr (std::is_same_v<Wide, float>) {
      if (rounds) Round(buffer_.data(), array_, first, count);
    }
  }

  // Sets item first + i to value(i).
  void Write(int64_t first, int64_t count, auto value) {
    Fill(first, count, [&](Wide* items) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) items[i] = value(i);
    });
  }

 private:
  const Array& array_;
  std::vector<Wide> buffer_;
};

}  // namespace jaxops::transformer
