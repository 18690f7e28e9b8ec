// A float32 matrix of distances from a float64 GEMM. See docs/internals/pairwise-distances.md.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/distances/products/rounding.h"

namespace jaxops::distances {

static_assert(
    TraitImplies(&MetricTraits::fused_scan, {TermKind::kSquaredDifference, TermKind::kProduct},
                 {Epilogue::kIdentity, Epilogue::kSqrt, Epilogue::kCosine, Epilogue::kNegate}),
    "Rounding has no bounds for this metric");

// Whether products can compute `distances`, and are faster than direct differences.
inline bool UsesProducts(Platform platform, Metric metric, int64_t dims, const Array& distances) {
  if (!TraitsOf(metric).fused_scan || distances.dtype.bytes != sizeof(float)) return false;
  const int64_t side = Min(distances.dim(0), distances.dim(1));
  if (platform == Platform::kCpu) return dims >= 12 && side >= 16;
  // Fewer pairs would leave most of the GPU without a tile.
  return dims >= 8 && side >= 48 && distances.total() >= 1 << 19;
}

struct ProductScratch {
  double* centres;  // (batch, dims)
  RowTerms* terms;  // (batch, rows of x and then of y)

  ProductScratch(Arena& scratch, int64_t dims, const Array& distances)
      : centres(scratch.take<double>(distances.batch * dims)),
        terms(scratch.take<RowTerms>(distances.batch * (distances.dim(0) + distances.dim(1)))) {}
};

inline int64_t ProductBytes(Platform platform, Metric metric, int64_t dims,
                            const Array& distances) {
  Arena counter;
  if (UsesProducts(platform, metric, dims, distances)) ProductScratch(counter, dims, distances);
  return counter.used();
}

template <class T>
struct ProductMatrix {
  Rounding rounding;
  Points<T> x, y;
  int64_t batch;
  ProductScratch scratch;
  float* out;  // (batch, x.count, y.count)

  ProductMatrix(Rounding rounding, Points<T> x, Points<T> y, const Array& distances, Arena arena)
      : rounding(rounding),
        x(x),
        y(y),
        batch(distances.batch),
        scratch(arena, x.dims, distances),
        out(distances.as<float>()) {}

  // Under dot, the product is the distance, and the scratch is not used.
  JAXOPS_HD bool is_centred() const { return !SumsProducts(rounding.metric); }
  JAXOPS_HD const double* centre(int64_t element) const {
    return is_centred() ? scratch.centres + element * x.dims : nullptr;
  }
};

// A part of the matrix of at most kRows by kColumns, with the rows of x and y that it compares.
template <class T, int kRows, int kColumns>
struct ProductTile {
  Points<T> x, y;
  const double* centre;
  const RowTerms *x_terms, *y_terms;
  float* out;
  int64_t out_stride;
  // If x is y, the squares of kRows above the diagonal are also written, transposed, to `mirror`.
  // Such a tile has all its rows. The tiles below the diagonal are their copies.
  static_assert(kRows % kColumns == 0);
  float* mirror;
  bool is_copy;

  static int64_t Count(const ProductMatrix<T>& matrix) {
    return matrix.batch * CeilDiv(matrix.x.count, kRows) * CeilDiv(matrix.y.count, kColumns);
  }

  // Consecutive tiles run along the shorter side, whose rows then stay in the cache.
  JAXOPS_HD ProductTile(const ProductMatrix<T>& matrix, int64_t index) {
    const int64_t n = matrix.x.count, m = matrix.y.count;
    const int64_t down = CeilDiv(n, kRows), across = CeilDiv(m, kColumns);
    const int64_t inner = m <= n ? across : down, outer = m <= n ? down : across;
    const int64_t line = index / inner, along = index % inner, element = line / outer;
    const int64_t row = (m <= n ? line % outer : along) * kRows;
    const int64_t column = (m <= n ? along : line % outer) * kColumns;
    x = Slice(matrix.x.from(element), row, kRows);
    y = Slice(matrix.y.from(element), column, kColumns);
    centre = matrix.centre(element);
    x_terms = matrix.scratch.terms + element * (n + m) + row;
    y_terms = matrix.scratch.terms + element * (n + m) + n + column;
    out = matrix.out + (element * n + row) * m + column;
    out_stride = m;
    const bool is_symmetric =
        matrix.x.from(element).values == matrix.y.from(element).values && n == m;
    mirror = is_symmetric && column >= row + kRows ? matrix.out + (element * n + column) * m + row
                                                   : nullptr;
    is_copy = is_symmetric && column < row;
  }

 private:
  JAXOPS_HD static Points<T> Slice(Points<T> points, int64_t first, int64_t count) {
    points.values += first * points.dims;
    if (points.scales) points.scales += first;
    points.count = Min(count, points.count - first);
    return points;
  }
};

template <class T>
void ComputeByProducts(const Cpu&, const ProductMatrix<T>& matrix);
template <class T>
void ComputeByProducts(const Gpu&, const ProductMatrix<T>& matrix);

// The last step of ComputeByProducts, once the scratch is filled.
template <class T>
void ComputeTiles(const Cpu&, const ProductMatrix<T>& matrix);
template <class T>
void ComputeTiles(const Gpu&, const ProductMatrix<T>& matrix);

}  // namespace jaxops::distances
