#include "ops/knn/filter/centring.h"

#include "common/driver.h"

namespace jaxops::knn {
namespace {

// The median of those values that are finite, or `otherwise` if none is.
JAXOPS_HD double SampleMedian(double (&values)[kSampleRows], double otherwise) {
  int finite = 0;
  JAXOPS_UNROLL
  for (int i = 0; i < kSampleRows; ++i) {
    finite += IsFinite(values[i]);
    if (!IsFinite(values[i])) values[i] = kInfinity<double>;
  }
  double median = -kInfinity<double>;
  JAXOPS_UNROLL
  for (int i = 0; i < kSampleRows; ++i) {
    int below = 0;
    JAXOPS_UNROLL
    for (int j = 0; j < kSampleRows; ++j) below += values[j] < values[i];
    if (below <= finite / 2) median = Max(median, values[i]);
  }
  return finite > 0 ? median : otherwise;
}

}  // namespace

template <class Rows>
Centring ChooseCentring(const Device& device, Rows data, Mask mask, CentringScratch s) {
  constexpr int64_t kMaxProbes = 1024 * kSampleRows;
  constexpr int kTypicalExponent = 4;  // Balances float16's range above and below.
  const Shuffle shuffle(data.count);
  ForEach(device, s.batch * kSampleRows, [=] JAXOPS_HD(int64_t i) {
    const int64_t end = Min(data.count, kMaxProbes);
    int64_t probe = i % kSampleRows;
    while (probe < end && !mask.from(i / kSampleRows)[shuffle(probe)]) probe += kSampleRows;
    s.sample[i] = probe < end ? static_cast<int32_t>(shuffle(probe)) : -1;
  });
  ForEach(device, s.batch * data.dims, [=] JAXOPS_HD(int64_t i) {
    const Rows rows = data.from(i / data.dims);
    const int32_t* sample = s.sample + i / data.dims * kSampleRows;
    const int64_t j = i % data.dims;
    double values[kSampleRows];
    WithReader(rows, [&](auto read) {
      JAXOPS_UNROLL
      for (int slot = 0; slot < kSampleRows; ++slot) values[slot] = read(Max(sample[slot], 0), j);
    });
    JAXOPS_UNROLL
    for (int slot = 0; slot < kSampleRows; ++slot) {
      const double scale = rows[Max(sample[slot], 0)].scale;
      values[slot] = sample[slot] < 0 ? kNaN<double> : values[slot] * scale;
    }
    s.centre[i] = SampleMedian(values, 0.0);
  });
  ForEach(device, s.batch * kSampleRows * s.parts, [=] JAXOPS_HD(int64_t i) {
    const int64_t element = i / (kSampleRows * s.parts);
    const Rows rows = data.from(element);
    const int32_t row = s.sample[i / s.parts];
    const double scale = rows[Max(row, 0)].scale;
    double extent = 0;
    WithReader(rows, [&](auto read) {
      JAXOPS_UNROLL_BY(4)
      for (int64_t j = i % s.parts; row >= 0 && j < rows.dims; j += s.parts) {
        extent = Max(extent, std::abs(read(row, j) * scale - s.centre[element * rows.dims + j]));
      }
    });
    s.extent[i] = extent;
  });
  ForEach(device, s.batch * kSampleRows, [=] JAXOPS_HD(int64_t i) {
    double* parts = s.extent + i * s.parts;
    double extent = 0;
    JAXOPS_UNROLL_BY(8)
    for (int part = 0; part < s.parts; ++part) extent = Max(extent, parts[part]);
    parts[0] = extent > 0 ? extent : kNaN<double>;
  });
  ForEach(device, s.batch, [=] JAXOPS_HD(int64_t element) {
    double extents[kSampleRows];
    JAXOPS_UNROLL
    for (int slot = 0; slot < kSampleRows; ++slot) {
      extents[slot] = s.extent[(element * kSampleRows + slot) * s.parts];
    }
    s.scale[element] = ldexp(1.0, Min(kTypicalExponent - ilogb(SampleMedian(extents, 1.0)), 1000));
  });
  return {s.centre, s.scale};
}

template Centring ChooseCentring(const Device&, distances::StoredRows, Mask, CentringScratch);
template Centring ChooseCentring(const Device&, Points<double>, Mask, CentringScratch);

}  // namespace jaxops::knn
