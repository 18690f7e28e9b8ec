// Rows that are read in the type in which they are stored, of which float32 holds every value.
#pragma once

#include "common/device.h"
#include "common/storage.h"
#include "ops/distances/metric.h"

namespace jaxops::distances {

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
