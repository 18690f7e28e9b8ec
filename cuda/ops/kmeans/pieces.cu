// Sums the pieces of the clusters on a GPU. A warp takes up to 128 columns of one chunk.
#include "common/gpu/launch.cuh"
#include "ops/kmeans/means.h"

namespace jaxops::kmeans {
namespace {

constexpr int kLaneColumns = 4, kWarpColumns = kLaneColumns * kWarp;
constexpr int kRowsAtOnce = 4;  // Their loads overlap.

template <class T>
__device__ void SumPiece(const Means<T>& means, int64_t element, int64_t first_column,
                         const T* origin, const int32_t* members, int count, double* piece) {
  const int64_t dims = means.rows.points.dims;
  // A lane past the last column repeats it, so that the loads need no branch.
  int64_t columns[kLaneColumns];
  double origins[kLaneColumns], sums[kLaneColumns] = {}, total_weight = 0;
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c)
    columns[c] = Min(first_column + c * kWarp + Lane(), dims - 1), origins[c] = origin[columns[c]];
  const T* rows = means.rows.at(element, 0);
  for (int first = 0; first < count; first += kWarp) {
    const int32_t own_row = members[Min(first + Lane(), count - 1)];
    const double own_weight = first + Lane() < count ? means.rows.weight(element, own_row) : 0;
    total_weight += own_weight;
    for (int lane = 0; lane < Min(count - first, kWarp); lane += kRowsAtOnce) {
      T values[kRowsAtOnce][kLaneColumns];
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const T* row = rows + __shfl_sync(kAllLanes, own_row, lane + r) * dims;
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) values[r][c] = __ldg(row + columns[c]);
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const double weight = __shfl_sync(kAllLanes, own_weight, lane + r);
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) sums[c] += weight * (values[r][c] - origins[c]);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    if (first_column + c * kWarp + Lane() < dims) piece[columns[c]] = sums[c];
  }
  total_weight = GroupSum(total_weight, kWarp);
  if (first_column + Lane() == 0) piece[dims] = total_weight;
}

template <class T>
__global__ void __launch_bounds__(4 * kWarp, 6)
    SumPiecesKernel(Condition condition, const __grid_constant__ Means<T> means, int64_t warps,
                    Divider slabs, Divider chunks) {
  if (!condition.holds()) return;
  for (int64_t i = GlobalThread() / kWarp; i < warps; i += GlobalThreads() / kWarp) {
    const auto [chunk_in_batch, slab] = slabs.Divide(i);
    const auto [element, chunk] = chunks.Divide(chunk_in_batch);
    means.ForEachPiece(element, chunk, [&](int32_t cluster, const int32_t* members, int count) {
      SumPiece(means, element, slab * kWarpColumns, means.origin(element, cluster), members, count,
               means.piece(element, chunk, cluster));
    });
  }
}

}  // namespace

template <class T>
void SumPieces(const Gpu& gpu, Condition condition, const Means<T>& means) {
  const int64_t slabs = CeilDiv(means.rows.points.dims, kWarpColumns);
  const int64_t warps = means.rows.batch * means.chunks() * slabs;
  Launch(gpu, GridIf(condition, WarpGrid(warps, 0)), SumPiecesKernel<T>, condition, means, warps,
         Divider(slabs), Divider(means.chunks()));
}

template void SumPieces(const Gpu&, Condition, const Means<float>&);
template void SumPieces(const Gpu&, Condition, const Means<double>&);

}  // namespace jaxops::kmeans
