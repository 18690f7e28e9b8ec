// The rows as float32 vectors whose Euclidean distances, or dot products, order the neighbours.
#pragma once

#include "ops/knn/filter/bounds.h"

namespace jaxops::knn::approximate {

template <class T>
JAXOPS_HD bool IsFiniteRow(const Points<T>& rows, int64_t row) {
  const T* values = rows.values + row * rows.dims;
  int others = 0;
  JAXOPS_UNROLL_BY(8)
  for (int64_t j = 0; j < rows.dims; ++j) others += !IsFinite(values[j]);
  return others == 0;
}

// Rows are scaled so that their squares stay in range. float64 rows are centred first, so that a
// large offset does not take all the bits of a float32.
template <class T>
struct FloatRows {
  Points<T> points;
  Centring centring{};  // Null for rows that are used as they are.

  struct Row {
    const T* values;
    T factor;
    float shift;
  };

  JAXOPS_HD T scale() const {
    if (!centring.scale) return 1;
    return sizeof(T) == 4 ? Clamp(*centring.scale, 0x1p-100, 0x1p100) : *centring.scale;
  }

  // Under cosine, a zero row is at distance 0 from its like and at distance 1 from all others. A
  // point well outside the unit sphere stands for it.
  JAXOPS_HD Row operator[](int64_t row) const {
    const Point<T> point = points[row];
    const bool is_moved = centring.scale && point.scale == 0;
    return {point.values, static_cast<T>(point.scale * (sizeof(T) == 4 ? scale() : 1)),
            is_moved ? static_cast<float>(4 * scale()) / std::sqrt(static_cast<float>(points.dims))
                     : 0};
  }

  // `value` is element j of the row.
  JAXOPS_HD float Convert(const Row& row, T value, int64_t j) const {
    if (sizeof(T) == 4 || !centring.scale) return value * row.factor + row.shift;
    return (value * row.factor - centring.centre[j]) * *centring.scale + row.shift;
  }

  JAXOPS_HD float at(const Row& row, int64_t j) const { return Convert(row, row.values[j], j); }

  // The median of the rows.
  JAXOPS_HD float origin(int64_t j) const {
    return sizeof(T) == 4 ? centring.centre[j] * scale() : 0;
  }
};

}  // namespace jaxops::knn::approximate
