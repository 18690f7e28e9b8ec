#include "ops/distances/products/centre.h"

#include "common/driver.h"

namespace jaxops::distances {
namespace {

JAXOPS_HD double Median(double a, double b, double c) { return Clamp(c, Min(a, b), Max(a, b)); }

}  // namespace

// Tukey's ninther, the median of three medians, which a few outliers cannot move.
template <class T>
void ChooseCentres(const Device& device, Points<T> points, int64_t batch, double* centres) {
  ForEach(device, batch * points.dims, [=] JAXOPS_HD(int64_t i) {
    const Points<T> rows = points.from(i / points.dims);
    const auto sample = [&](int ninth) {
      const double value = rows[rows.count * ninth / 9][i % rows.dims];
      return IsFinite(value) ? value : 0.0;
    };
    const auto median = [&](int k) { return Median(sample(k), sample(k + 3), sample(k + 6)); };
    centres[i] = Median(median(0), median(1), median(2));
  });
}

template void ChooseCentres(const Device&, Points<float>, int64_t, double*);
template void ChooseCentres(const Device&, Points<double>, int64_t, double*);

}  // namespace jaxops::distances
