// float16 and the 8-bit floats go through the processor's own conversion where it has one.
#include "common/cpu/widen.h"

#include "common/cpu/simd.h"
#include "common/cpu/vector.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace jaxops {
namespace {

#ifdef __x86_64__
// Every processor with AVX2 has F16C. Both return how many values they converted.
[[gnu::target("avx,f16c")]] int64_t WidenFloat16(const char* from, int64_t count, float* to) {
  for (int64_t j = 0; j + 8 <= count; j += 8) {
    _mm256_storeu_ps(to + j, _mm256_cvtph_ps(LoadAligned<__m128i>(from + 2 * j)));
  }
  return count / 8 * 8;
}

template <Storage kStorage>
[[gnu::target("avx2,f16c")]] int64_t WidenFloat8(const char* from, int64_t count, float* to,
                                                 float scale) {
  constexpr bool kIsE4M3 = kStorage == Storage::kFloat8E4M3;
  for (int64_t j = 0; j + 16 <= count; j += 16) {
    const __m256i bytes = _mm256_cvtepu8_epi16(LoadAligned<__m128i>(from + j));
    Simd<uint32_t, 32> pairs = reinterpret_cast<Simd<uint32_t, 32>>(bytes);
    if constexpr (kIsE4M3) {
      for (int i = 0; i < 8; ++i) pairs[i] = ShrunkE4M3(pairs[i]);
    } else {
      pairs <<= 8;
    }
    const __m256i halves = reinterpret_cast<__m256i>(pairs);
    const __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    const __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    // 256 * scale alone could overflow.
    _mm256_storeu_ps(to + j, (kIsE4M3 ? low * 256 : low) * scale);
    _mm256_storeu_ps(to + j + 8, (kIsE4M3 ? high * 256 : high) * scale);
  }
  return count / 16 * 16;
}
#endif

}  // namespace

void WidenStored(Storage storage, const char* from, int64_t count, float* __restrict to,
                 float byte_scale) {
  int64_t done = 0;
#ifdef __x86_64__
  if (ActiveInstructionSet().vector_bytes > 16) {
    using enum Storage;
    if (storage == kFloat16) done = WidenFloat16(from, count, to);
    if (storage == kFloat8E4M3) done = WidenFloat8<kFloat8E4M3>(from, count, to, byte_scale);
    if (storage == kFloat8E5M2) done = WidenFloat8<kFloat8E5M2>(from, count, to, byte_scale);
  }
#endif
  if (done == count) return;
  WithSimd([=](auto) {
    WithStorage(storage, [=](auto as) {
#pragma omp simd
      for (int64_t j = done; j < count; ++j) {
        to[j] = BytesOf(as.kValue) == 1 ? as.Read(from, j) * byte_scale : as.Read(from, j);
      }
    });
  });
}

}  // namespace jaxops
