// Helpers that need no standard library, for the headers that NVRTC compiles.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <cstdint>
#endif

#ifdef __CUDACC__
#define JAXOPS_HD __host__ __device__
#else
#define JAXOPS_HD
#endif

#ifdef __CUDA_ARCH__
#define JAXOPS_PRAGMA(text) _Pragma(#text)
#define JAXOPS_UNROLL JAXOPS_PRAGMA(unroll)
#define JAXOPS_UNROLL_BY(count) JAXOPS_PRAGMA(unroll count)
#else
#define JAXOPS_UNROLL
#define JAXOPS_UNROLL_BY(count)
#endif

namespace jaxops {

// Like std::type_identity: an argument of type TypeIdentity<T>::Type is not used to deduce T.
template <class T>
struct TypeIdentity {
  using Type = T;
};

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class T>
inline constexpr bool kIsSame<T, T> = true;

template <bool kCondition, class Then, class Else>
struct Conditional : TypeIdentity<Then> {};
template <class Then, class Else>
struct Conditional<false, Then, Else> : TypeIdentity<Else> {};

JAXOPS_HD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXOPS_HD constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <class T>
JAXOPS_HD constexpr T Min(T a, typename TypeIdentity<T>::Type b) {
  return b < a ? b : a;
}

template <class T>
JAXOPS_HD constexpr T Max(T a, typename TypeIdentity<T>::Type b) {
  return a < b ? b : a;
}

template <class T>
JAXOPS_HD constexpr T Clamp(T value, typename TypeIdentity<T>::Type low,
                            typename TypeIdentity<T>::Type high) {
  return Min(Max(value, low), high);
}

JAXOPS_HD inline bool IsAligned(const void* address, uint64_t bytes) {
  return reinterpret_cast<uint64_t>(address) % bytes == 0;
}

// An array that is aligned so that vectorized loads can fill it.
template <class T, int kCount>
struct alignas(Min<uint64_t>(kCount * sizeof(T), 16)) Vector {
  T at[kCount];

  JAXOPS_HD static bool IsAt(const void* address) { return IsAligned(address, alignof(Vector)); }
};

// The index of the lowest set bit. `bits` must not be 0.
JAXOPS_HD inline int LowestBit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// The index of the highest set bit. `bits` must not be 0.
JAXOPS_HD inline int HighestBit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  // One instruction, where counting leading zeros takes two.
  int bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(bits));
  return bit;
#else
  return 31 - __builtin_clz(bits);
#endif
}

JAXOPS_HD inline int CountBits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// A mask of the `count` lowest bits. `count` is clamped to [0, 32].
JAXOPS_HD constexpr uint32_t LowBits(int count) {
  return count >= 32 ? ~0u : (1u << Max(count, 0)) - 1;
}

// MurmurHash3's finalizer: a cheap bijection in which every output bit depends on every input bit.
JAXOPS_HD constexpr uint32_t Scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

}  // namespace jaxops
