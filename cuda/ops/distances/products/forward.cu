// A block multiplies a tile and settles its distances. If any are left, it passes over the rows
// again and sums direct differences: of a list of pairs, or of all if the list would be long. Both
// add the terms in order, as distances.cu does, so the matrix stays symmetric.
#include "ops/distances/products/forward.h"
#include "ops/distances/products/gemm.cuh"

namespace jaxops::distances {
namespace {

// A listed pair costs about ten times as much as one of a whole tile.
constexpr int kListedPerThread = 6, kMaxListed = kListedPerThread * kGemmThreads;
constexpr int kSide = GemmSums::kSide;

// In each array, the rows of y follow those of x.
constexpr int kStaged = kGemmRows + kGemmColumns;

struct Shared {
  DepthMinor<kStaged> rows;
  double scales[kStaged];
  RowTerms terms[kStaged];
  uint16_t listed[kMaxListed];  // row * kGemmColumns + column
  int unsettled;
};

template <class T>
class TileWorker {
 public:
  using Tile = ProductTile<T, kGemmRows, kGemmColumns>;

  __device__ TileWorker(const Rounding& rounding, const Tile& tile, Shared& shared)
      : rounding_(rounding),
        tile_(tile),
        shared_(shared),
        rows_(tile.x.count),
        columns_(tile.y.count) {}

  __device__ void Run() {
    Compute();
    if (tile_.mirror) Mirror();
  }

 private:
  __device__ void Compute() {
    ReadRowTerms();
    GemmSums products;
    const auto y = [&](int column, int k) { return shared_.rows(kGemmRows + column, k); };
    PassOverRows(tile_.centre, [&] { products.Accumulate(shared_.rows, y, kGemmRows); });
    if (!tile_.centre) {
      return Write([&](int r, int c) { return Finish(Metric::kDot, products.at[r][c], 1, 1); });
    }
    const uint64_t unsettled =
        rounding_.takes_root ? Settle<true>(products) : Settle<false>(products);
    int slot = unsettled ? atomicAdd(&shared_.unsettled, __popcll(unsettled)) : 0;
    __syncthreads();
    const int count = shared_.unsettled;
    if (count == 0) return;
    if (count > kMaxListed) return RecomputeAll();
    for (uint64_t left = unsettled; left; left &= left - 1) {
      const int bit = __ffsll(left) - 1;
      shared_.listed[slot++] =
          GemmSums::Row(bit / kSide) * kGemmColumns + GemmSums::Column(bit % kSide);
    }
    RecomputeListed(count);
  }

  // Copies the finished tile across the diagonal. A warp takes 8 x 8 at a time, so that both its
  // loads and its stores cover whole sectors.
  __device__ void Mirror() const {
    constexpr int kSquare = 8, kSquares = kGemmColumns / kSquare;
    __syncthreads();
    const int first_column = Lane() / kSquare * 2;
#pragma unroll 2
    for (int row = threadIdx.x / kWarp * kSquare + Lane() % kSquare; row < kGemmRows;
         row += kGemmThreads / kWarp * kSquare) {
      const auto column = [&](int i) { return first_column + i / 2 * kSquare + i % 2; };
      float values[2 * kSquares];
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i)
        values[i] = column(i) < columns_ ? tile_.out[row * tile_.out_stride + column(i)] : 0;
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i) {
        if (column(i) < columns_) tile_.mirror[column(i) * tile_.out_stride + row] = values[i];
      }
    }
  }

  __device__ void ReadRowTerms() {
#pragma unroll
    for (int first = 0; first < kStaged; first += kGemmThreads) {
      const int i = first + threadIdx.x;
      if (i >= kStaged) break;
      const bool is_x = first < kGemmRows;
      const int row = is_x ? Min(i, rows_ - 1) : Min(i - kGemmRows, columns_ - 1);
      shared_.scales[i] = is_x ? tile_.x[row].scale : tile_.y[row].scale;
      if (tile_.centre) shared_.terms[i] = (is_x ? tile_.x_terms : tile_.y_terms)[row];
    }
    if (threadIdx.x == 0) shared_.unsettled = 0;
    __syncthreads();
  }

  // Stages the scaled rows, minus `centre` if there is one. Beyond the last dimension they are 0.
  template <class Use>
  __device__ void PassOverRows(const double* centre, Use use) {
    constexpr int kCount = kStaged / kApart, kOfX = kGemmRows / kApart;
    const int k = threadIdx.x % kGemmDepth, first_row = threadIdx.x / kGemmDepth;
    const int64_t dims = tile_.x.dims;
    T loaded[kCount];
    double shift;
    const auto load = [&](int64_t first) {
      const bool is_inside = first + k < dims;
      shift = centre && is_inside ? centre[first + k] : 0;
      const int64_t start = first_row * dims + first + k;
      LoadStrided<kOfX>(loaded, tile_.x.values + start, kApart * dims,
                        is_inside ? CountApart(first_row, rows_) : 0);
      LoadStrided<kCount - kOfX>(loaded + kOfX, tile_.y.values + start, kApart * dims,
                                 is_inside ? CountApart(first_row, columns_) : 0);
    };
    const auto store = [&](int64_t) {
      double values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = loaded[i];
      if (tile_.x.scales) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          values[i] = __dmul_rn(values[i], shared_.scales[first_row + i * kApart]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) shared_.rows(first_row + i * kApart, k) = values[i] - shift;
    };
    ForEachStep(0, dims, load, store, use);
  }

  // Writes distance(r, c) for each of the thread's pairs that is in the matrix.
  template <class Distance>
  __device__ void Write(Distance distance) const {
    const bool is_vectorized = columns_ == kGemmColumns && tile_.out_stride % 2 == 0 &&
                               IsAligned(tile_.out, sizeof(float2));
#pragma unroll
    for (int r = 0; r < kSide; ++r) {
      if (GemmSums::Row(r) >= rows_) break;
      float* out = Opaque(tile_.out + GemmSums::Row(r) * tile_.out_stride + GemmSums::Column(0));
      float values[kSide];
#pragma unroll
      for (int c = 0; c < kSide; ++c) values[c] = distance(r, c);
      if (is_vectorized) {
#pragma unroll
        for (int c = 0; c < kSide; c += 2)
          __stcg(reinterpret_cast<float2*>(out + GemmSums::Offset(c)), {values[c], values[c + 1]});
      } else {
#pragma unroll
        for (int c = 0; c < kSide; ++c) {
          if (GemmSums::Column(c) < columns_) __stcg(out + GemmSums::Offset(c), values[c]);
        }
      }
    }
  }

  // Returns a mask with bit r * kSide + c set for each pair that is unsettled.
  template <bool kTakesRoot>
  __device__ uint64_t Settle(const GemmSums& products) const {
    RowTerms y_terms[kSide];
    uint64_t unsettled = 0, inside = 0;
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      y_terms[c] = shared_.terms[kGemmRows + GemmSums::Column(c)];
      if (GemmSums::Column(c) < columns_) inside |= 0x0101010101010101ull << c;
    }
    Write([&](int r, int c) {
      const float distance = rounding_.Settle<kTakesRoot>(
          products.at[r][c], shared_.terms[GemmSums::Row(r)], y_terms[c]);
      if (distance != distance) unsettled |= 1ull << (r * kSide + c);
      return distance;
    });
    return unsettled & inside;
  }

  __device__ double AddTerm(double sum, int row, int column, int k) const {
    const double difference = shared_.rows(row, k) - shared_.rows(kGemmRows + column, k);
    return fma(difference, difference, sum);
  }

  __device__ float Finished(double sum, int row, int column) const {
    return rounding_.Finished(sum, shared_.scales[row], shared_.scales[kGemmRows + column]);
  }

  __device__ void RecomputeAll() {
    GemmSums sums;
    PassOverRows(nullptr, [&] {
#pragma unroll 1
      for (int k = 0; k < kGemmDepth; ++k) {
#pragma unroll
        for (int i = 0; i < kSide * kSide; ++i) {
          double& sum = sums.at[i / kSide][i % kSide];
          sum = AddTerm(sum, GemmSums::Row(i / kSide), GemmSums::Column(i % kSide), k);
        }
      }
    });
    Write([&](int r, int c) {
      return Finished(sums.at[r][c], GemmSums::Row(r), GemmSums::Column(c));
    });
  }

  // The order of the list depends on timing, and no result depends on that order.
  __device__ void RecomputeListed(int count) {
    double sums[kListedPerThread] = {};
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kListedPerThread; ++i) {
        const int slot = threadIdx.x + i * kGemmThreads;
        if (slot >= count) break;
        visit(sums[i], shared_.listed[slot] / kGemmColumns, shared_.listed[slot] % kGemmColumns);
      }
    };
    PassOverRows(nullptr, [&] {
      for_each_pair([&](double& sum, int row, int column) {
#pragma unroll
        for (int k = 0; k < kGemmDepth; ++k) sum = AddTerm(sum, row, column, k);
      });
    });
    for_each_pair([&](double sum, int row, int column) {
      tile_.out[row * tile_.out_stride + column] = Finished(sum, row, column);
    });
  }

  const Rounding rounding_;
  const Tile tile_;
  Shared& shared_;
  const int rows_, columns_;
};

template <class T>
__global__ void __launch_bounds__(kGemmThreads, 2) ProductTilesKernel(ProductMatrix<T> matrix) {
  __shared__ Shared shared;
  const typename TileWorker<T>::Tile tile(matrix, blockIdx.x);
  if (!tile.is_copy) TileWorker<T>(matrix.rounding, tile, shared).Run();
}

}  // namespace

template <class T>
void ComputeTiles(const Gpu& gpu, const ProductMatrix<T>& matrix) {
  Launch(gpu, {TileWorker<T>::Tile::Count(matrix), kGemmThreads}, ProductTilesKernel<T>, matrix);
}

template void ComputeTiles(const Gpu&, const ProductMatrix<float>&);
template void ComputeTiles(const Gpu&, const ProductMatrix<double>&);

}  // namespace jaxops::distances
