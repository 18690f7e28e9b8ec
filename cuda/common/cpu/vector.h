// SIMD vector types, for code inside WithSimd.
#pragma once

#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

namespace jaxops {

inline constexpr int kLineBytes = 64;  // A cache line. No vector is wider.

template <class T, int kBytes>
struct SimdOf {
  typedef T Type __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
};

// Needs only the alignment of T. Type deduction drops that attribute, so never declare one `auto`.
template <class T, int kBytes>
using Simd = typename SimdOf<T, kBytes>::Type;

static_assert(alignof(Simd<float, 16>) == alignof(float));

template <class T>
struct LineAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t{kLineBytes}));
  }
  void deallocate(T* memory, size_t) { ::operator delete(memory, std::align_val_t{kLineBytes}); }
  bool operator==(const LineAllocator&) const = default;
};

// It starts at a cache line, so that no SIMD vector in it spans two.
template <class T>
using LineVector = std::vector<T, LineAllocator<T>>;

inline void Transpose(Simd<int32_t, 16> (&rows)[4]) {
  for (int pass = 0; pass < 2; ++pass) {
    const Simd<int32_t, 16> a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Simd<int32_t, 16>{a[0], c[0], a[1], c[1]},
    rows[1] = Simd<int32_t, 16>{a[2], c[2], a[3], c[3]};
    rows[2] = Simd<int32_t, 16>{b[0], d[0], b[1], d[1]},
    rows[3] = Simd<int32_t, 16>{b[2], d[2], b[3], d[3]};
  }
}

// A horizontal sum, which repeatedly adds the upper half of the lanes to the lower half.
template <class T, int kBytes>
T SumOfLanes(const Simd<T, kBytes>& vector) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    Simd<T, kBytes / 2> halves[2];
    std::memcpy(halves, &vector, kBytes);
    return SumOfLanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

}  // namespace jaxops
