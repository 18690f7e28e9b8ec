#include "ops/distances/products/forward.h"

#include "ops/distances/products/centre.h"
#include "ops/distances/row_loops.h"

namespace jaxops::distances {
namespace {

template <class T>
struct MeasureRow {
  ProductMatrix<T> matrix;

  template <class Group>
  JAXOPS_HD void operator()(int64_t i, Group group) const {
    const int64_t n = matrix.x.count, rows = n + matrix.y.count, dims = matrix.x.dims;
    const int64_t element = i / rows, row = i % rows;
    const Point<T> point = row < n ? matrix.x.from(element)[row] : matrix.y.from(element)[row - n];
    const double* centre = matrix.centre(element);
    const double squares =
        SumOver(group, dims, [&](int64_t j) { return SquaredDifference{}(point[j], centre[j]); });
    if (group.rank() == 0)
      matrix.scratch.terms[i] = matrix.rounding.TermsOf(squares, point.scale, dims);
  }
};

}  // namespace

template <class T>
void ComputeByProducts(const Device& device, const ProductMatrix<T>& matrix) {
  if (matrix.is_centred()) {
    ChooseCentres(device, matrix.y, matrix.batch, matrix.scratch.centres);
    ForEachRow(device, matrix.batch * (matrix.x.count + matrix.y.count), matrix.x.dims,
               MeasureRow<T>{matrix});
  }
  ComputeTiles(device, matrix);
}

template void ComputeByProducts(const Device&, const ProductMatrix<float>&);
template void ComputeByProducts(const Device&, const ProductMatrix<double>&);

}  // namespace jaxops::distances
