// A few coordinates, which move between memory and registers together.
#pragma once

#include "common/portable.h"

namespace jaxops::umap {

template <class T, int kWidth>
struct alignas(Min<size_t>(kWidth * sizeof(T), 16)) Point {
  T at[kWidth];

  // `points` must be aligned as a Point is, as scratch is.
  JAXOPS_HD static Point Load(const T* points, int64_t index) {
    return LoadAligned<Point>(points + index * kWidth);
  }

  JAXOPS_HD void Store(T* points, int64_t index) const {
#ifdef __CUDA_ARCH__
    reinterpret_cast<Point*>(points)[index] = *this;
#else
    memcpy(points + index * kWidth, at, sizeof at);
#endif
  }
};

}  // namespace jaxops::umap
