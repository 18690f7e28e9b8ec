// The instructions of an int16 GEMM, which the compiler's generic vectors do not reach.
#pragma once

#include <cstdint>

#include "common/cpu/simd.h"
#include "common/cpu/vector.h"

namespace jaxops {

// In AddPairProducts, each lane of `a` and `b` holds two int16. It adds their two products to the
// lane of `sums`. LanesBelow gives a bit for each lane in which a < b.
#ifdef __x86_64__

inline void AddPairProducts(Simd<int32_t, 16>& sums, const Simd<int32_t, 16>& a,
                            const Simd<int32_t, 16>& b) {
  using Shorts = Simd<int16_t, 16>;
  sums += __builtin_ia32_pmaddwd128(reinterpret_cast<Shorts>(a), reinterpret_cast<Shorts>(b));
}

// GCC spills the sums if it may order these instructions itself, or if an operand is a reference.
[[gnu::target("avx2")]] inline void AddPairProducts(Simd<int32_t, 32>& sums,
                                                    const Simd<int32_t, 32>& a,
                                                    const Simd<int32_t, 32>& b) {
  Simd<int32_t, 32> copy = sums, products;
  asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(copy), "=&x"(products) : "x"(a), "x"(b));
  sums = copy;
}

[[gnu::target("avx512f")]] inline void AddPairProducts(Simd<int32_t, 64>& sums,
                                                       const Simd<int32_t, 64>& a,
                                                       const Simd<int32_t, 64>& b) {
  Simd<int32_t, 64> copy = sums;
  asm("vpdpwssd %1, %2, %0" : "+v"(copy) : "v"(a), "v"(b));
  sums = copy;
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

inline void AddPairProducts(Simd<int32_t, 16>& sums, const Simd<int32_t, 16>& a,
                            const Simd<int32_t, 16>& b) {
  sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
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
