// The instructions of an int16 GEMM, which the compiler's generic vectors do not reach.
#pragma once

#include <cstdint>

#include "common/cpu/simd.h"
#include "common/cpu/vector.h"

namespace jaxops {

// In AddPairProducts, each lane of the two `columns` holds two int16, and so does `pair`. It adds
// the sum of their two products to the lane. LanesBelow gives a bit for each lane in which a < b.
#ifdef __x86_64__

inline void AddPairProducts(Simd<int32_t, 16> (&sums)[2], const Simd<int32_t, 16> (&columns)[2],
                            int32_t pair) {
  using Shorts = Simd<int16_t, 16>;
  const Simd<int32_t, 16> repeated = pair - Simd<int32_t, 16>{};
  for (int i = 0; i < 2; ++i) {
    sums[i] += __builtin_ia32_pmaddwd128(reinterpret_cast<Shorts>(columns[i]),
                                         reinterpret_cast<Shorts>(repeated));
  }
}

// GCC spills the sums if it may order these instructions itself.
[[gnu::target("avx2")]] inline void AddPairProducts(Simd<int32_t, 32> (&sums)[2],
                                                    const Simd<int32_t, 32> (&columns)[2],
                                                    int32_t pair) {
  Simd<int32_t, 32> repeated = pair - Simd<int32_t, 32>{}, products;
  asm("vpmaddwd %4, %2, %3\n\tvpaddd %3, %0, %0\n\tvpmaddwd %5, %2, %2\n\tvpaddd %2, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "+&x"(repeated), "=&x"(products)
      : "x"(columns[0]), "x"(columns[1]));
}

[[gnu::target("avx512f")]] inline void AddPairProducts(Simd<int32_t, 64> (&sums)[2],
                                                       const Simd<int32_t, 64> (&columns)[2],
                                                       int32_t pair) {
  const Simd<int32_t, 64> repeated = pair - Simd<int32_t, 64>{};
  asm("vpdpwssd %1, %2, %0" : "+v"(sums[0]) : "v"(columns[0]), "v"(repeated));
  asm("vpdpwssd %1, %2, %0" : "+v"(sums[1]) : "v"(columns[1]), "v"(repeated));
}

inline uint32_t LanesBelow(const Simd<float, 16>& a, const Simd<float, 16>& b) {
  return __builtin_ia32_movmskps(reinterpret_cast<Simd<float, 16>>(a < b));
}

[[gnu::target("avx2")]] inline uint32_t LanesBelow(const Simd<float, 32>& a,
                                                   const Simd<float, 32>& b) {
  return __builtin_ia32_movmskps256(reinterpret_cast<Simd<float, 32>>(a < b));
}

[[gnu::target("avx512f")]] inline uint32_t LanesBelow(const Simd<float, 64>& a,
                                                      const Simd<float, 64>& b) {
  constexpr int kLess = 17, kCurrentRounding = 4;
  return __builtin_ia32_cmpps512_mask(a, b, kLess, -1, kCurrentRounding);
}

#else

inline void AddPairProducts(Simd<int32_t, 16> (&sums)[2], const Simd<int32_t, 16> (&columns)[2],
                            int32_t pair) {
  for (int i = 0; i < 2; ++i) {
    sums[i] +=
        (columns[i] << 16 >> 16) * static_cast<int16_t>(pair) + (columns[i] >> 16) * (pair >> 16);
  }
}

inline uint32_t LanesBelow(const Simd<float, 16>& a, const Simd<float, 16>& b) {
  return SumOfLanes<int32_t, 16>((a < b) & Simd<int32_t, 16>{1, 2, 4, 8});
}

#endif

// WithSimd for code that calls AddPairProducts. AVX-512 gains nothing for it without VNNI.
template <class Body>
void WithPairProducts(Body body) {
#ifdef __x86_64__
  if (ActiveInstructionSet().vector_bytes == 64 && !__builtin_cpu_supports("avx512vnni"))
    return RunAvx2(body);
#endif
  WithSimd(body);
}

}  // namespace jaxops
