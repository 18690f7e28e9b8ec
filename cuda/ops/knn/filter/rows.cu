// Rounds (rows, dims) to float16 on the GPU. Four lanes take a row, so a warp writes four 8 x 8
// matrices at each step.
#include <cuda_fp16.h>

#include "ops/distances/stored_rows.cuh"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {
namespace {

constexpr int kLanesPerRow = 4, kGroupDims = Format<Platform::kGpu>::kGroupDims;

using Values = Vector<double, kGroupDims>;

// The values from `j` on, with zeros from `dims` on.
__device__ Values Read(const double* from, int64_t j, int64_t dims) {
  if (Values::IsAt(from) && j + kGroupDims <= dims) return LoadAligned<Values>(from + j);
  Values values;
#pragma unroll
  for (int i = 0; i < kGroupDims; ++i) values.at[i] = j + i < dims ? from[j + i] : 0;
  return values;
}

template <bool>
__device__ Values ReadRow(const Points<double>& rows, Point<double> row, int64_t j) {
  return Read(row.values, j, rows.dims);
}

template <bool kPlain>
__device__ Values ReadRow(const distances::StoredRows& rows, distances::StoredRow row, int64_t j) {
  const distances::QuartetReader<kPlain> reader(rows);
  distances::Quartet quartets[2][1];
  reader.Read({row.bytes}, [&](int i) { return j + 4 * i; }, quartets);
  Values values;
#pragma unroll
  for (int i = 0; i < kGroupDims; ++i) values.at[i] = quartets[i / 4][0].at[i % 4];
  return values;
}

template <class T, bool kPlain>
__global__ void RoundKernel(const __grid_constant__ Rounding<T, Platform::kGpu> rounding) {
  if (rounding.is_idle()) return;
  const int64_t position = GlobalThread() / kLanesPerRow;
  const auto source = rounding.source(position);
  const auto round = [](double x) { return __half2float(__float2half(static_cast<float>(x))); };
  RowSums sums;
  for (int64_t j = Lane() % kLanesPerRow * kGroupDims; j < rounding.out.depth;
       j += kLanesPerRow * kGroupDims) {
    Values values{}, centre{};
    if (source.is_active) {
      values = ReadRow<kPlain>(rounding.points, source.point, j);
      centre = Read(rounding.centring.centre, j, rounding.points.dims);
    }
    const Point<double> point{values.at, source.point.scale};
    Vector<__half, kGroupDims> rounded;
#pragma unroll
    for (int i = 0; i < kGroupDims; ++i) {
      rounded.at[i] = rounding.Element(source, point[i], centre.at[i], sums, round);
    }
    *reinterpret_cast<decltype(rounded)*>(rounding.out.at(position, j)) = rounded;
  }
  sums = {GroupSum(sums.rounded, kLanesPerRow), GroupSum(sums.residual, kLanesPerRow),
          GroupSum(sums.clipped, kLanesPerRow), GroupSum(sums.offset, kLanesPerRow)};
  if (Lane() % kLanesPerRow == 0) rounding.Finish(position, source, sums);
}

}  // namespace

template <class T>
void RoundRows(const Gpu& gpu, const Rounding<T, Platform::kGpu>& rounding) {
  constexpr int kThreads = 128;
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
