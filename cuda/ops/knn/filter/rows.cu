// Rounds (rows, dims) to float16 on the GPU. Four lanes take a row, so a warp writes four 8 x 8
// matrices at each step.
#include <cuda_fp16.h>

#include "ops/distances/stored_rows.cuh"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {
namespace {

constexpr int kLanesPerRow = 4, kGroupDims = Format<Platform::kGpu>::kGroupDims;
constexpr int kStepDims = kLanesPerRow * kGroupDims, kThreads = 128;

using Values = Vector<double, kGroupDims>;

// The values from `j` on, with zeros from `dims` on.
__device__ Values Read(const double* from, int64_t j, int64_t dims) {
  if (Values::IsAt(from) && j + kGroupDims <= dims) return LoadAligned<Values>(from + j);
  Values values;
#pragma unroll
  for (int i = 0; i < kGroupDims; ++i) values.at[i] = j + i < dims ? from[j + i] : 0;
  return values;
}

// A lane's values of several steps. The rows are scattered, so many loads must be in flight.
template <class T, bool kPlain>
struct Steps {
  static constexpr int kCount = 1;

  Values values;

  __device__ void Load(const Points<T>& rows, Point<T> row, int64_t j) {
    values = Read(row.values, j, rows.dims);
  }
  __device__ double at(int, int i) const { return values.at[i]; }
};

template <bool kPlain>
struct Steps<float, kPlain> {
  static constexpr int kCount = 4;

  distances::Quartet quartets[2 * kCount][1];

  __device__ void Load(const distances::StoredRows& rows, distances::StoredRow row, int j) {
    const auto dim_of = [&](int i) { return j + i / 2 * kStepDims + i % 2 * 4; };
    distances::QuartetReader<kPlain>(rows).Read({row.bytes}, dim_of, quartets);
  }
  __device__ double at(int step, int i) const { return quartets[2 * step + i / 4][0].at[i % 4]; }
};

template <class T, bool kPlain>
__global__ void __launch_bounds__(kThreads, 5)
    RoundKernel(const __grid_constant__ Rounding<T, Platform::kGpu> rounding) {
  if (rounding.is_idle()) return;
  const int64_t position = GlobalThread() / kLanesPerRow, depth = rounding.out.depth;
  const auto source = rounding.source(position);
  const int64_t dims = source.is_active ? rounding.points.dims : 0;
  const auto round = [](double x) { return __half2float(__float2half(static_cast<float>(x))); };
  constexpr int kSteps = Steps<T, kPlain>::kCount;
  RowSums sums;
  for (int64_t first = Lane() % kLanesPerRow * kGroupDims; first < depth;
       first += kSteps * kStepDims) {
    Steps<T, kPlain> steps{};
    if (source.is_active) steps.Load(rounding.points, source.point, first);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int64_t j = first + step * kStepDims;
      if (j >= depth) break;
      const Values centre = Read(rounding.centring.centre, j, dims);
      Vector<__half, kGroupDims> rounded;
#pragma unroll
      for (int i = 0; i < kGroupDims; ++i) {
        const double raw = __dmul_rn(steps.at(step, i), source.point.scale);
        rounded.at[i] = rounding.Element(source, raw, centre.at[i], sums, round);
      }
      *reinterpret_cast<decltype(rounded)*>(rounding.out.at(position, j)) = rounded;
    }
  }
  sums = {GroupSum(sums.rounded, kLanesPerRow), GroupSum(sums.residual, kLanesPerRow),
          GroupSum(sums.clipped, kLanesPerRow), GroupSum(sums.offset, kLanesPerRow)};
  if (Lane() % kLanesPerRow == 0) rounding.Finish(position, source, sums);
}

}  // namespace

template <class T>
void RoundRows(const Gpu& gpu, const Rounding<T, Platform::kGpu>& rounding) {
  static_assert(kTileRows * kLanesPerRow % kThreads == 0);
  auto kernel = RoundKernel<T, true>;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (!distances::IsPlain(rounding.points)) kernel = RoundKernel<T, false>;
  }
  Launch(gpu, {rounding.out.positions * kLanesPerRow / kThreads, kThreads}, kernel, rounding);
}

template void RoundRows(const Gpu&, const Rounding<float, Platform::kGpu>&);
template void RoundRows(const Gpu&, const Rounding<double, Platform::kGpu>&);

}  // namespace jaxops::knn
