// Rounds rows or centres to float16, in the layout that the GEMMs read.
#include <cuda_fp16.h>

#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"
#include "ops/kmeans/assignment.h"

namespace jaxops::kmeans {
namespace {

constexpr int kGroupDims = knn::Format<Platform::kGpu>::kGroupDims;

// A quad takes a row, so a warp's stores of one group of dimensions fill a cache line.
template <class T>
__global__ void RoundKernel(const __grid_constant__ Rounding<T> job, Divider positions) {
  if (!job.condition.holds()) return;
  const int64_t dims = job.rows.points.dims;
  for (int64_t i = GlobalThread() / kQuad; i < job.rows.batch * job.out.positions;
       i += GlobalThreads() / kQuad) {
    const auto [element, position] = positions.Divide(i);
    const bool is_offered = job.is_offered(element, position);
    const T* row = job.rows.at(element, is_offered ? position : 0);
    const double* origin = job.centring.centre + element * dims;
    const T scale = job.scale(element);
    uint16_t* to =
        job.out.elements + (i - i % kTileRows) * job.out.depth + i % kTileRows * kGroupDims;
    float squares = 0, residual = is_offered ? 0 : kNaN<float>;
#pragma unroll 2
    for (int64_t first = Lane() % kQuad * kGroupDims; first < job.out.depth;
         first += kQuad * kGroupDims) {
      Vector<__half, kGroupDims> rounded;
#pragma unroll
      for (int j = 0; j < kGroupDims; ++j) {
        const bool exists = first + j < dims;
        const T raw = exists ? __ldg(row + first + j) : 0;
        const float value =
            IsFinite(raw) ? job.Value(raw, exists ? __ldg(origin + first + j) : 0, scale) : 0;
        rounded.at[j] = __float2half_rn(value);
        const float kept = __half2float(rounded.at[j]);
        squares += kept * kept;
        residual += IsFinite(raw) ? (value - kept) * (value - kept) : kNaN<float>;
      }
      *reinterpret_cast<uint4*>(to + first * kTileRows) = BitCast<uint4>(rounded);
    }
    squares = GroupSum(squares, kQuad), residual = GroupSum(residual, kQuad);
    if (Lane() % kQuad == 0) job.Record(element, position, squares, residual);
  }
}

}  // namespace

template <class T>
void Round(const Gpu& gpu, const Rounding<T>& job) {
  constexpr int kThreads = 128;
  const Grid grid{StridingBlocks(job.rows.batch * job.out.positions, kThreads / kQuad), kThreads};
  Launch(gpu, GridIf(job.condition, grid), RoundKernel<T>, job, Divider(job.out.positions));
}

template void Round(const Gpu&, const Rounding<float>&);
template void Round(const Gpu&, const Rounding<double>&);

}  // namespace jaxops::kmeans
