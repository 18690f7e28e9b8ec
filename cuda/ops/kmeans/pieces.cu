// Sums the pieces of the clusters on a GPU. A warp takes 32 or 128 columns of one chunk.
#include "common/gpu/launch.cuh"
#include "ops/kmeans/means.h"

namespace jaxops::kmeans {
namespace {

template <int kLaneColumns, class T>
__device__ void SumPiece(const Means<T>& means, int64_t element, int64_t first_column,
                         const T* origin, const int32_t* members, int count, double* piece) {
  constexpr int kRowsAtOnce = 16 / kLaneColumns;  // Their loads overlap.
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

template <int kLaneColumns, class T>
__global__ void __launch_bounds__(4 * kWarp, 6)
    SumPiecesKernel(Condition condition, const __grid_constant__ Means<T> means, int64_t warps,
                    Divider slabs, Divider chunks) {
  if (!condition.holds()) return;
  for (int64_t i = GlobalThread() / kWarp; i < warps; i += GlobalThreads() / kWarp) {
    const auto [chunk_in_batch, slab] = slabs.Divide(i);
    const auto [element, chunk] = chunks.Divide(chunk_in_batch);
    means.ForEachPiece(element, chunk, [&](int32_t cluster, const int32_t* members, int count) {
      SumPiece<kLaneColumns>(means, element, slab * kLaneColumns * kWarp,
                             means.origin(element, cluster), members, count,
                             means.piece(element, chunk, cluster));
    });
  }
}

}  // namespace

template <class T>
void SumPieces(const Gpu& gpu, Condition condition, const Means<T>& means) {
  const bool is_wide = means.rows.points.dims > 3 * kWarp;
  const int64_t slabs = CeilDiv(means.rows.points.dims, (is_wide ? 4 : 1) * kWarp);
  const int64_t warps = means.rows.batch * means.chunks() * slabs;
  Launch(gpu, GridIf(condition, WarpGrid(warps, 0)),
         is_wide ? SumPiecesKernel<4, T> : SumPiecesKernel<1, T>, condition, means, warps,
         Divider(slabs), Divider(means.chunks()));
}

template void SumPieces(const Gpu&, Condition, const Means<float>&);
template void SumPieces(const Gpu&, Condition, const Means<double>&);

}  // namespace jaxops::kmeans
