#include "ops/knn/filter/centring.h"

#include "common/driver.h"

namespace jaxops::knn {
namespace {

// The median of those value(slot) that are finite, or `otherwise` if none is.
template <class Value>
JAXOPS_HD double SampleMedian(Value value, double otherwise) {
  double values[kSampleRows];
  int finite = 0;
  JAXOPS_UNROLL
  for (int i = 0; i < kSampleRows; ++i) {
    values[i] = value(i);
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

template <class T>
Centring ChooseCentring(const Device& device, Points<T> data, Mask mask, CentringScratch s) {
  constexpr int kParts = CentringScratch::kParts;
  constexpr int64_t kMaxProbes = 1024 * kSampleRows;
  constexpr int kTypicalExponent = 4;  // Balances float16's range above and below.
  const Shuffle shuffle(data.count);
  ForEach(device, kSampleRows, [=] JAXOPS_HD(int64_t slot) {
    const int64_t end = Min(data.count, kMaxProbes);
    int64_t probe = slot;
    while (probe < end && !mask[shuffle(probe)]) probe += kSampleRows;
    s.sample[slot] = probe < end ? static_cast<int32_t>(shuffle(probe)) : -1;
  });
  ForEach(device, data.dims, [=] JAXOPS_HD(int64_t j) {
    const auto value = [&](int slot) {
      const double element = data[Max(s.sample[slot], 0)][j];
      return s.sample[slot] < 0 ? kNaN<double> : element;
    };
    s.centre[j] = SampleMedian(value, 0.0);
  });
  ForEach(device, kSampleRows * kParts, [=] JAXOPS_HD(int64_t i) {
    const int32_t row = s.sample[i / kParts];
    double extent = 0;
    for (int64_t j = i % kParts; row >= 0 && j < data.dims; j += kParts) {
      extent = Max(extent, std::abs(data[row][j] - s.centre[j]));
    }
    s.extent[kSampleRows + i] = extent;
  });
  ForEach(device, kSampleRows, [=] JAXOPS_HD(int64_t slot) {
    const double* parts = s.extent + kSampleRows + slot * kParts;
    double extent = 0;
    for (int part = 0; part < kParts; ++part) extent = Max(extent, parts[part]);
    s.extent[slot] = extent > 0 ? extent : kNaN<double>;
  });
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) {
    const double typical = SampleMedian([&](int slot) { return s.extent[slot]; }, 1.0);
    *s.scale = ldexp(1.0, Min(kTypicalExponent - ilogb(typical), 1000));
  });
  return {s.centre, s.scale};
}

template Centring ChooseCentring(const Device&, Points<float>, Mask, CentringScratch);
template Centring ChooseCentring(const Device&, Points<double>, Mask, CentringScratch);

}  // namespace jaxops::knn
