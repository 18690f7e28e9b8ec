#include "ops/knn/farthest/codes.h"

#include "ops/distances/products/centre.h"
#include "ops/distances/row_loops.h"

namespace jaxops::knn {
namespace {

using distances::SumOver;

JAXOPS_HD double Square(double x) { return x * x; }

template <class T>
struct EncodeRow {
  Points<T> data;
  RowCodes codes;

  template <class Group>
  JAXOPS_HD void operator()(int64_t row, Group group) const {
    constexpr double kMaxCode = 127;
    const int64_t dims = data.dims, stride = codes.stride;
    const T* values = data.values + row * dims;
    const double* centre = codes.centres + row / data.count * dims;
    int8_t* own = codes.of(row);
    const auto centred = [=](int64_t j) { return values[j] - centre[j]; };
    // The 8-norm is a little above the largest magnitude, and unlike that it is a sum.
    const double powers =
        SumOver(group, dims, [&](int64_t j) { return Square(Square(Square(centred(j)))); });
    const float scale = std::sqrt(std::sqrt(std::sqrt(powers))) / kMaxCode;
    const double inverse = 1.0 / scale;
    for (int64_t j = group.rank(); j < dims; j += Group::kSize) {
      const double code = centred(j) * inverse;
      const double away = code + std::copysign(0.5, code);
      own[j] = static_cast<int>(std::abs(away) < kMaxCode + 1 ? away : 0);
    }
    for (int64_t j = dims + group.rank(); j < stride; j += Group::kSize) own[j] = 0;
    // Each thread reads back the codes that it wrote.
    const auto copy = [=](int64_t j) { return double{scale} * own[j]; };
    const double squares = SumOver(group, dims, [&](int64_t j) { return Square(copy(j)); });
    const double missed =
        SumOver(group, dims, [&](int64_t j) { return Square(centred(j) - copy(j)); });
    // The second term covers the rounding of the centred values.
    const float radius = std::sqrt(missed) * (1 + 0x1p-20) + std::sqrt(squares) * 0x1p-40 + 0x1p-60;
    if (group.rank() == 0)
      codes.terms[row] = {scale, radius, squares < 0x1p120 ? float(squares) : kNaN<float>};
  }
};

}  // namespace

void Encode(const Device& device, const Array& data, const RowCodes& codes) {
  WithReal(data.dtype, [&]<class T>(T) {
    const Points<T> points = Points<T>::Of(data);
    distances::ChooseCentres(device, points, data.batch, codes.centres);
    distances::ForEachRow(device, data.batch * points.count, 4 * points.dims,
                          EncodeRow<T>{points, codes});
  });
}

}  // namespace jaxops::knn
