// Rounds (rows, dims) to float16 on the GPU. Four lanes take a row, so a warp writes four 8 x 8
// matrices at each step.
#include <cuda_fp16.h>

#include "common/gpu/launch.cuh"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {
namespace {

constexpr int kLanesPerRow = 4, kGroupDims = Format<Platform::kGpu>::kGroupDims;

template <class T>
__global__ void RoundKernel(const __grid_constant__ Rounding<T, Platform::kGpu> rounding) {
  if (rounding.is_idle()) return;
  const int64_t position = GlobalThread() / kLanesPerRow;
  const auto source = rounding.source(position);
  const int64_t dims = source.is_active ? rounding.points.dims : 0;
  const auto round = [](double x) { return __half2float(__float2half(static_cast<float>(x))); };
  using Values = Vector<T, kGroupDims>;
  using Centre = Vector<double, kGroupDims>;
  const bool is_aligned = Values::IsAt(source.point.values);
  RowSums sums;
  for (int64_t j = Lane() % kLanesPerRow * kGroupDims; j < rounding.out.depth;
       j += kLanesPerRow * kGroupDims) {
    Values values;
    Centre centre;
    if (is_aligned && j + kGroupDims <= dims) {
      values = LoadAligned<Values>(source.point.values + j);
      centre = LoadAligned<Centre>(rounding.centring.centre + j);
    } else {
#pragma unroll
      for (int i = 0; i < kGroupDims; ++i) {
        values.at[i] = j + i < dims ? source.point.values[j + i] : 0;
        centre.at[i] = j + i < dims ? rounding.centring.centre[j + i] : 0;
      }
    }
    const Point<T> point{values.at, source.point.scale};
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
  Launch(gpu, {rounding.out.positions * kLanesPerRow / kThreads, kThreads}, RoundKernel<T>,
         rounding);
}

template void RoundRows(const Gpu&, const Rounding<float, Platform::kGpu>&);
template void RoundRows(const Gpu&, const Rounding<double, Platform::kGpu>&);

}  // namespace jaxops::knn
