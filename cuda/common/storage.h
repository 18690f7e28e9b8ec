// The types in which kernels read numbers as they are stored. float32 holds all their values.
#pragma once

#include <type_traits>

#include "common/byte_type.h"
#include "common/cpu/halves.h"
#include "common/portable.h"

#ifdef __CUDACC__
#include "common/gpu/floats.cuh"
#endif

namespace jaxops {

enum class Storage { kFloat32, kFloat16, kBFloat16, kInt8, kUint8, kFloat8E4M3, kFloat8E5M2 };

// The dtypes' names in JAX, in the same order.
inline constexpr const char* kStorageNames[] = {"float32", "float16",       "bfloat16",   "int8",
                                                "uint8",   "float8_e4m3fn", "float8_e5m2"};

JAXOPS_HD constexpr int BytesOf(Storage storage) {
  return storage == Storage::kFloat32 ? 4 : storage <= Storage::kBFloat16 ? 2 : 1;
}

template <Storage kStorage>
struct StoredAs {
  static constexpr Storage kValue = kStorage;
  using Bits = std::conditional_t<BytesOf(kStorage) == 4, uint32_t,
                                  std::conditional_t<BytesOf(kStorage) == 2, uint16_t, uint8_t>>;

  JAXOPS_HD static float Decode(Bits bits) {
    if constexpr (kStorage == Storage::kFloat32) return BitCast<float>(bits);
    if constexpr (kStorage == Storage::kFloat16) return FromFloat16(bits);
    if constexpr (kStorage == Storage::kBFloat16) return BitCast<float>(uint32_t{bits} << 16);
    if constexpr (kStorage == Storage::kInt8) return static_cast<int8_t>(bits);
    if constexpr (kStorage == Storage::kUint8) return bits;
    if constexpr (kStorage == Storage::kFloat8E4M3) return FromFloat16(ShrunkE4M3(bits)) * 256;
    if constexpr (kStorage == Storage::kFloat8E5M2) return FromFloat16(bits << 8);
  }

  JAXOPS_HD static float Read(const char* row, int64_t j) {
    return Decode(LoadAligned<Bits>(row + j * sizeof(Bits)));
  }

 private:
  JAXOPS_HD static float FromFloat16(uint16_t bits) {
#ifdef __CUDA_ARCH__
    return Widen(static_cast<Fp16>(bits));
#else
    return std::bit_cast<Half>(bits);
#endif
  }
};

// Calls f(StoredAs<storage>{}).
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
JAXOPS_HD auto WithStorage(Storage storage, F f) {
  switch (storage) {
    case Storage::kFloat16:
      return f(StoredAs<Storage::kFloat16>{});
    case Storage::kBFloat16:
      return f(StoredAs<Storage::kBFloat16>{});
    case Storage::kInt8:
      return f(StoredAs<Storage::kInt8>{});
    case Storage::kUint8:
      return f(StoredAs<Storage::kUint8>{});
    case Storage::kFloat8E4M3:
      return f(StoredAs<Storage::kFloat8E4M3>{});
    case Storage::kFloat8E5M2:
      return f(StoredAs<Storage::kFloat8E5M2>{});
    case Storage::kFloat32:
      break;
  }
  return f(StoredAs<Storage::kFloat32>{});
}

}  // namespace jaxops
