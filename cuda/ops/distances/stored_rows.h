// Rows that are read in the type in which they are stored, of which float32 holds every value.
#pragma once

#include "common/cpu/halves.h"
#include "common/device.h"
#include "ops/distances/metric.h"

#ifdef __CUDACC__
#include "common/gpu/floats.cuh"
#endif

namespace jaxops::distances {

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
    if constexpr (kStorage == Storage::kFloat8E4M3) return FromFloat16(E4M3AsFloat16(bits)) * 256;
    if constexpr (kStorage == Storage::kFloat8E5M2) return FromFloat16(bits << 8);
  }

  JAXOPS_HD static float Read(const char* row, int64_t j) {
    return Decode(LoadAligned<Bits>(row + j * sizeof(Bits)));
  }

  // A 256th of the float8 in the low byte of each half of the word. The carry out of a NaN's bits
  // completes the wider exponent.
  JAXOPS_HD static uint32_t E4M3AsFloat16(uint32_t pair) {
    const uint32_t magnitudes = pair & 0x007f007f;
    return (pair & 0x00800080) << 8 | (magnitudes | ((magnitudes + 0x00010001) & 0x00800080)) << 7;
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

// As a Point. Loops that must be fast use stored_rows.cuh or stored_rows_cpu.h instead of [].
struct StoredRow {
  const char* bytes;
  Storage storage;
  double scale;

  JAXOPS_HD float value(int64_t j) const {
    return WithStorage(storage, [&](auto as) { return as.Read(bytes, j); });
  }
  JAXOPS_HD double operator[](int64_t j) const { return value(j) * scale; }
};

// As Points.
struct StoredRows {
  const char* bytes;
  Storage storage;
  int64_t count, dims;
  int64_t batch_stride;
  const double* scales = nullptr;

  static StoredRows Of(const Array& array, Storage storage) {
    if (array.dtype.bytes != BytesOf(storage)) {
      throw std::invalid_argument(std::string("expected rows of ") +
                                  kStorageNames[static_cast<int>(storage)] + ", got dtype " +
                                  array.dtype.name());
    }
    return {static_cast<const char*>(array.data), storage, array.dim(0), array.dim(1),
            array.batch > 1 ? array.dim(0) : 0};
  }

  JAXOPS_HD int64_t row_bytes() const { return dims * BytesOf(storage); }

  // Whether every row starts at a multiple of `alignment` bytes, which is a power of two.
  JAXOPS_HD bool is_aligned(int alignment) const {
    return ((reinterpret_cast<uintptr_t>(bytes) | row_bytes()) & (alignment - 1)) == 0;
  }

  JAXOPS_HD StoredRow operator[](int64_t row) const {
    return {bytes + row * row_bytes(), storage, scales ? scales[row] : 1.0};
  }

  JAXOPS_HD StoredRows from(int64_t element) const {
    const int64_t row = element * batch_stride;
    return {bytes + row * row_bytes(),      storage, count, dims, batch_stride,
            scales ? scales + row : nullptr};
  }
};

// The rows from which distances of type T are computed.
template <class T>
using RowsFor = std::conditional_t<sizeof(T) == sizeof(float), StoredRows, Points<T>>;

inline Points<double> AsRows(const Points<double>& points) { return points; }
inline StoredRows AsRows(const Points<float>& points) {
  return {reinterpret_cast<const char*>(points.values),
          Storage::kFloat32,
          points.count,
          points.dims,
          points.batch_stride,
          points.scales};
}

// Calls f(read), where read(row, j) gives a value without its row's scale and has no branch.
template <class F>
JAXOPS_HD void WithReader(const StoredRows& rows, F f) {
  WithStorage(rows.storage, [&](auto as) {
    f([&](int64_t row, int64_t j) -> double { return as.Read(rows.bytes, row * rows.dims + j); });
  });
}

template <class F>
JAXOPS_HD void WithReader(const Points<double>& rows, F f) {
  f([&](int64_t row, int64_t j) { return rows.values[row * rows.dims + j]; });
}

// Copies `count` values to float32, unless `*wanted` is 0.
void WidenValues(const Cpu&, StoredRow from, int64_t count, float* to,
                 const int32_t* wanted = nullptr);
void WidenValues(const Gpu&, StoredRow from, int64_t count, float* to,
                 const int32_t* wanted = nullptr);

// Of the first `count` rows, which may span the elements of a batch.
void ComputeInverseNorms(const Cpu&, const StoredRows& rows, int64_t count, double* out,
                         Condition condition = {});
void ComputeInverseNorms(const Gpu&, const StoredRows& rows, int64_t count, double* out,
                         Condition condition = {});

}  // namespace jaxops::distances
