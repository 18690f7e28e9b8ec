// Sums the pieces of the clusters on a GPU. A thread takes one column of one chunk.
#include "ops/kmeans/loops.h"
#include "ops/kmeans/means.h"

namespace jaxops::kmeans {
namespace {

template <class T>
struct SumColumn {
  static constexpr int kAtOnce = 8;  // Loads that overlap.

  Means<T> means;
  Divider columns;

  __device__ void operator()(int64_t element, int64_t i) const {
    const auto [chunk, j] = columns.Divide(i);
    const T* column = means.rows.at(element, 0) + j;
    const int64_t dims = means.rows.points.dims;
    means.ForEachPiece(element, chunk, [&](int32_t cluster, const int32_t* members, int count) {
      const double origin = means.origin(element, cluster)[j];
      double sum = 0, total_weight = 0;
      for (int first = 0; first < count; first += kAtOnce) {
        T values[kAtOnce], weights[kAtOnce];
#pragma unroll
        for (int m = 0; m < kAtOnce; ++m) {
          const int32_t row = __ldg(members + Min(first + m, count - 1));
          values[m] = __ldg(column + row * dims);
          if (means.rows.weights.data) weights[m] = __ldg(means.rows.weights[element] + row);
        }
#pragma unroll
        for (int m = 0; m < kAtOnce; ++m) {
          if (first + m >= count) break;
          if (!means.rows.weights.data) {
            sum += values[m] - origin;
          } else {
            sum += weights[m] * (values[m] - origin), total_weight += weights[m];
          }
        }
      }
      double* piece = means.piece(element, chunk, cluster);
      piece[j] = sum;
      if (j == 0) piece[dims] = means.rows.weights.data ? total_weight : count;
    });
  }
};

}  // namespace

template <class T>
void SumPieces(const Gpu& gpu, Condition condition, const Means<T>& means) {
  const int64_t dims = means.rows.points.dims, items = means.chunks() * dims;
  ForEachItem(gpu, condition, means.rows.batch, items, SumColumn<T>{means, Divider(dims)});
}

template void SumPieces(const Gpu&, Condition, const Means<float>&);
template void SumPieces(const Gpu&, Condition, const Means<double>&);

}  // namespace jaxops::kmeans
