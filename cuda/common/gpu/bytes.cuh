// Widens 8-bit numbers to float16, which is exact. NVRTC can compile this header.
#pragma once

#include "common/byte_type.h"
#include "common/gpu/floats.cuh"

namespace jaxops {

// An element of some ByteType.
enum class Byte : uint8_t {};

template <ByteType kType>
struct BytesAs {
  // Gives the pair of bytes 0 and 2 of a word, and that of bytes 1 and 3.
  __device__ static Vector<uint32_t, 2> EvenAndOdd(uint32_t word) {
    if constexpr (kType == ByteType::kFloat8E5M2) {
      return {__byte_perm(word, 0, 0x2404), word & 0xff00ff00};
    } else if constexpr (kType == ByteType::kFloat8E4M3) {
#if __CUDA_ARCH__ >= 890
      Vector<uint32_t, 2> pairs;
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
          "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
          : "=r"(pairs.at[0]), "=r"(pairs.at[1])
          : "r"(__byte_perm(word, 0, 0x3120)));
      return pairs;
#else
      constexpr uint32_t k256 = 0x5c005c00, kMinusZero = 0x80008000;
      return {Fma(ShrunkE4M3(word), k256, kMinusZero),
              Fma(ShrunkE4M3(word >> 8), k256, kMinusZero)};
#endif
    } else {
      // Below the byte 0x64, a byte b makes the number 1024 + b.
      constexpr uint32_t kOne = 0x3c003c00, kMinus1152 = 0xe480e480;
      const uint32_t biased = word ^ 0x80808080;
      return {Fma(__byte_perm(biased, 0x64, 0x4240), kOne, kMinus1152),
              Fma(__byte_perm(biased, 0x64, 0x4341), kOne, kMinus1152)};
    }
  }

  // Byte i of a word.
  __device__ static float Decode(uint32_t word, int i) {
    return WidenFromPair<Fp16>(EvenAndOdd(word).at[i % 2], i / 2);
  }

 private:
  __device__ static uint32_t Fma(uint32_t pair, uint32_t factors, uint32_t terms) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(terms));
    return pair;
  }
};

// Calls f(BytesAs<type>{}).
template <class F>
__device__ void WithByteType(ByteType type, F f) {
  type == ByteType::kInt8         ? f(BytesAs<ByteType::kInt8>{})
  : type == ByteType::kFloat8E4M3 ? f(BytesAs<ByteType::kFloat8E4M3>{})
                                  : f(BytesAs<ByteType::kFloat8E5M2>{});
}

// Eight bytes times `scale`, rounded to T.
template <class T, class As>
__device__ Vector<uint32_t, 2 * sizeof(T)> Dequantize(As, uint2 bytes, float scale) {
  const auto at = [&](int i) { return As::Decode(i < 4 ? bytes.x : bytes.y, i % 4) * scale; };
  Vector<uint32_t, 2 * sizeof(T)> words;
#pragma unroll
  for (int i = 0; i < 2 * sizeof(T); ++i) {
    if constexpr (kIsHalf<T>) {
      words.at[i] = RoundToPair<T>(at(2 * i), at(2 * i + 1));
    } else {
      words.at[i] = __float_as_uint(at(i));
    }
  }
  return words;
}

}  // namespace jaxops
