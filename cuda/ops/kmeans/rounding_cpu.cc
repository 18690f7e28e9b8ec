// Quantizes rows or centres to int16, each with a unit of its own.
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/kmeans/panel_cpu.h"

namespace jaxops::kmeans {
namespace {

// `values` is (depth, kPanelRows), and NaN where a row takes no part.
template <class T>
void Quantize(const Rounding<T>& job, int64_t element, int64_t first, const float* values) {
  // At this length, no dot product overflows an int32.
  constexpr float kLength = 32000;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the lowest bits.
  const Rounded out = job.out.of(element);
  float squares[kPanelRows] = {}, residuals[kPanelRows] = {}, scales[kPanelRows], units[kPanelRows];
  for (int64_t j = 0; j < out.depth; ++j) {
#pragma omp simd
    for (int i = 0; i < kPanelRows; ++i)
      squares[i] += values[j * kPanelRows + i] * values[j * kPanelRows + i];
  }
  for (int i = 0; i < kPanelRows; ++i) {
    const float length = std::sqrt(squares[i]);
    const bool is_kept = length > 0x1p-30f;
    scales[i] = is_kept ? kLength / length : 0, units[i] = is_kept ? length / kLength : 0;
    out.units[first + i] = units[i], squares[i] = 0;
  }
  Pair* pairs = FirstPair(out, first);
  for (int64_t j = 0; j < out.depth; j += 2, pairs += kPanelRows) {
#pragma omp simd
    for (int i = 0; i < kPanelRows; ++i) {
      const auto round = [&](float value) {
        const float shifted = value * scales[i] + kRounder, kept = (shifted - kRounder) * units[i];
        squares[i] += kept * kept, residuals[i] += (value - kept) * (value - kept);
        return BitCast<uint32_t>(shifted) & (scales[i] > 0 ? 0xffff : 0);
      };
      const uint32_t low = round(values[j * kPanelRows + i]);
      pairs[i] = low | round(values[(j + 1) * kPanelRows + i]) << 16;
    }
  }
  for (int i = 0; i < kPanelRows; ++i) job.Record(element, first + i, squares[i], residuals[i]);
}

template <class T>
void RoundPanels(const Rounding<T>& job, int64_t begin, int64_t end) {
  const int64_t dims = job.rows.points.dims, panels = job.out.positions / kPanelRows;
  LineVector<float> row(dims), values(job.out.depth * kPanelRows);
  for (int64_t panel = begin; panel < end; ++panel) {
    const int64_t element = panel / panels, first = panel % panels * kPanelRows;
    const double* origin = job.centring.centre + element * dims;
    const T scale = job.scale(element);
    for (int i = 0; i < kPanelRows; ++i) {
      if (!job.is_offered(element, first + i)) {
        values[i] = kNaN<float>;
        continue;
      }
      const T* raw = job.rows.at(element, first + i);
#pragma omp simd
      for (int64_t j = 0; j < dims; ++j)
        row[j] = job.Value(raw[j], origin[j], scale) + static_cast<float>(raw[j] * 0);
      for (int64_t j = 0; j < dims; ++j) values[j * kPanelRows + i] = row[j];
    }
    Quantize(job, element, first, values.data());
  }
}

}  // namespace

template <class T>
void Round(const Cpu& cpu, const Rounding<T>& job) {
  if (!job.condition.holds()) return;
  ParallelFor(
      cpu, job.rows.batch * job.out.positions / kPanelRows, GrainFor(kPanelRows * job.out.depth),
      [&](int64_t begin, int64_t end) { WithSimd([&](auto) { RoundPanels(job, begin, end); }); });
}

template void Round(const Cpu&, const Rounding<float>&);
template void Round(const Cpu&, const Rounding<double>&);

}  // namespace jaxops::kmeans
