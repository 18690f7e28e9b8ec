// The filter's steps that go row by row, on the CPU: rounding and tightening.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/stored_rows_cpu.h"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {

namespace {

const void* StartOf(Point<double> row) { return row.values; }
const void* StartOf(distances::StoredRow row) { return row.bytes; }

Point<double> AsPoint(Point<double> row, int64_t, float*) { return row; }
Point<float> AsPoint(distances::StoredRow row, int64_t dims, float* buffer) {
  return {distances::AsFloats(row, dims, buffer), row.scale};
}

// `out` may also serve as a buffer for the row.
template <class T>
RowSums RoundRow(const Rounding<T, Platform::kCpu> rounding,
                 const typename Rounding<T, Platform::kCpu>::Source source, float* out) {
  const auto round = [](double x) { return static_cast<float>(x); };
  const Point<T> point = AsPoint(source.point, rounding.points.dims, out);
  // Separate sums let the compiler use vectors without reordering additions.
  constexpr int kLanes = 8;
  double rounded[kLanes] = {}, residual[kLanes] = {}, clipped[kLanes] = {}, offset[kLanes] = {};
  const auto add = [&](int64_t j, int lane) {
    RowSums terms{rounded[lane], residual[lane], clipped[lane], offset[lane]};
    out[j] = rounding.Element(source, point[j], rounding.centring.centre[j], terms, round);
    rounded[lane] = terms.rounded, residual[lane] = terms.residual;
    clipped[lane] = terms.clipped, offset[lane] = terms.offset;
  };
  int64_t j = 0;
  for (; j + kLanes <= rounding.points.dims; j += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) add(j + lane, lane);
  }
  for (; j < rounding.points.dims; ++j) add(j, 0);
  const auto total = [](const double* lanes) {
    return std::accumulate(lanes, lanes + kLanes, 0.0);
  };
  return {total(rounded), total(residual), total(clipped), total(offset)};
}

}  // namespace

template <class T>
void RoundRows(const Cpu& cpu, const Rounding<T, Platform::kCpu>& rounding) {
  constexpr int kPanelRows = Format<Platform::kCpu>::kPanelRows;
  if (rounding.is_idle()) return;
  const int64_t depth = rounding.out.depth;
  ParallelFor(cpu, rounding.out.positions, kTileRows, [&](int64_t begin, int64_t end) {
    std::vector<float> rows(kPanelRows * depth);
    for (int64_t first = begin; first < end; first += kPanelRows) {
      typename Rounding<T, Platform::kCpu>::Source sources[kPanelRows];
      for (int r = 0; r < kPanelRows; ++r) {
        sources[r] = rounding.source(first + r);
        __builtin_prefetch(StartOf(sources[r].point));
      }
      std::ranges::fill(rows, 0);
      WithSimd([&](auto) {
        for (int r = 0; r < kPanelRows; ++r) {
          rounding.Finish(
              first + r, sources[r],
              sources[r].is_active ? RoundRow(rounding, sources[r], &rows[r * depth]) : RowSums{});
        }
        float* panel = rounding.out.at(first, 0);
        for (int64_t j = 0; j < depth; ++j) {
          for (int r = 0; r < kPanelRows; ++r) panel[j * kPanelRows + r] = rows[r * depth + j];
        }
      });
    }
  });
}

void Tighten(const Cpu& cpu, const CpuFilter& filter) {
  if (!filter.condition.holds()) return;
  ParallelFor(cpu, filter.end() - filter.begin(), kTileRows, [&](int64_t begin, int64_t end) {
    std::vector<float> highs(filter.capacity);
    for (int64_t query = filter.begin() + begin; query < filter.begin() + end; ++query) {
      const int count = filter.counts[query];
      if (count > filter.capacity) filter.MarkForScan(query);
      if (!filter.CanTighten(query, count)) continue;
      Candidate* list = filter.list(query);
      for (int i = 0; i < count; ++i) highs[i] = filter.High(list[i]);
      std::nth_element(highs.begin(), highs.begin() + filter.k - 1, highs.begin() + count);
      const float threshold = filter.Threshold(query, highs[filter.k - 1]);
      const auto too_far = [&](Candidate candidate) { return candidate.low > threshold; };
      filter.Update(query, std::remove_if(list, list + count, too_far) - list, threshold);
    }
  });
}

template void RoundRows(const Cpu&, const Rounding<float, Platform::kCpu>&);
template void RoundRows(const Cpu&, const Rounding<double, Platform::kCpu>&);

}  // namespace jaxops::knn
