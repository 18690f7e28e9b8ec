// A thread multiplies a tile, settles its distances, and sums the differences of the other pairs.
#include "common/cpu/matrix.h"
#include "common/cpu/pages.h"
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/products/forward.h"
#include "ops/distances/sums_cpu.h"

namespace jaxops::distances {
namespace {

constexpr int kRows = 240, kColumns = 240, kDepth = 128;
constexpr int kPairsAtOnce = 4;

template <class T>
using Tile = ProductTile<T, kRows, kColumns>;

// The sums of squared differences between a scaled row and some others. Each is added in an order
// that depends on the number of dimensions alone, so the matrix stays symmetric.
template <int kBytes, bool kScaled, class T>
void SumDifferences(const double* row, const Point<T> (&others)[kPairsAtOnce], int64_t dims,
                    double (&sums)[kPairsAtOnce]) {
  constexpr int kLanes = kBytes / sizeof(double), kParts = kPartials / kLanes;
  using Vector = Simd<double, kBytes>;
  Vector partials[kPairsAtOnce][kParts] = {};
  const int64_t whole = dims / kPartials * kPartials;
  for (int64_t j = 0; j < whole; j += kPartials) {
#pragma GCC unroll 16
    for (int i = 0; i < kPairsAtOnce * kParts; ++i) {
      const Point<T>& other = others[i / kParts];
      const int64_t at = j + i % kParts * kLanes;
      Vector difference;
      Summation<kBytes>::Widen(difference, other.values + at, std::make_index_sequence<kLanes>{});
      if (kScaled) difference *= other.scale;
      difference -= *reinterpret_cast<const Vector*>(row + at);
      partials[i / kParts][i % kParts] += difference * difference;
    }
  }
#pragma GCC unroll 4
  for (int p = 0; p < kPairsAtOnce; ++p) {
    for (int half = kParts / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) partials[p][i] += partials[p][i + half];
    }
    sums[p] = SumOfLanes<double, kBytes>(partials[p][0]);
    for (int64_t j = whole; j < dims; ++j) sums[p] += SquaredDifference{}(row[j], others[p][j]);
  }
}

template <class T>
class Worker {
 public:
  explicit Worker(const ProductMatrix<T>& matrix)
      : rounding_(matrix.rounding),
        dims_(matrix.x.dims),
        left_(Min<int64_t>(matrix.x.count, kRows), Min<int64_t>(dims_, kDepth)),
        right_(Min<int64_t>(dims_, kDepth), Min<int64_t>(matrix.y.count, kColumns)),
        products_(Min<int64_t>(matrix.x.count, kRows), Min<int64_t>(matrix.y.count, kColumns)),
        row_(dims_) {}

  template <int kBytes>
  void Run(const Tile<T>& tile) {
    if (tile.is_copy) return;
    Compute<kBytes>(tile);
    if (tile.mirror) Mirror(tile);
  }

 private:
  template <int kBytes>
  void Compute(const Tile<T>& tile) {
    Multiply(tile);
    if (!tile.centre) return Negate(tile);
    for (int c = 0; c < tile.y.count; ++c)
      squares_[c] = tile.y_terms[c].squares, errors_[c] = tile.y_terms[c].error;
    for (int r = 0; r < tile.x.count; ++r) {
      const bool is_settled = rounding_.takes_root ? Settle<true>(tile, r) : Settle<false>(tile, r);
      if (!is_settled) Recompute<kBytes>(tile, r);
    }
  }

  // In strips of a cache line, since the rows of a whole tile may share a few cache sets.
  static void Mirror(const Tile<T>& tile) {
    constexpr int kStrip = kLineBytes / sizeof(float);
    float strip[kRows][kStrip];
    for (int first = 0; first < tile.y.count; first += kStrip) {
      const int count = Min<int64_t>(kStrip, tile.y.count - first);
      for (int r = 0; r < kRows; ++r)
        std::copy_n(tile.out + r * tile.out_stride + first, count, strip[r]);
      for (int c = 0; c < count; ++c) {
        float* to = tile.mirror + (first + c) * tile.out_stride;
        for (int r = 0; r < kRows; ++r) to[r] = strip[r][c];
      }
    }
  }

  void Multiply(const Tile<T>& tile) {
    static constexpr double kOrigin[kDepth] = {};
    const int rows = tile.x.count, columns = tile.y.count;
    for (int64_t first = 0; first < dims_; first += kDepth) {
      const int depth = Min<int64_t>(kDepth, dims_ - first);
      const double* centre = tile.centre ? tile.centre + first : kOrigin;
      const auto pack = [&](Point<T> point, double* to, int64_t stride) {
#pragma omp simd
        for (int j = 0; j < depth; ++j) to[j * stride] = point[first + j] - centre[j];
      };
      for (int r = 0; r < rows; ++r) pack(tile.x[r], left_[r], 1);
      for (int c = 0; c < columns; ++c) pack(tile.y[c], right_[0] + c, right_.stride());
      const MatrixProduct<double> product{left_.view(), right_.view(), rows, depth, columns};
      first == 0 ? product.WriteTo(products_.view()) : product.AddTo(products_.view());
    }
  }

  void Negate(const Tile<T>& tile) const {
    for (int r = 0; r < tile.x.count; ++r) {
      float* out = tile.out + r * tile.out_stride;
      for (int c = 0; c < tile.y.count; ++c) out[c] = Finish(Metric::kDot, products_[r][c], 1, 1);
    }
  }

  // Returns whether it settled the whole row.
  template <bool kTakesRoot>
  bool Settle(const Tile<T>& tile, int r) const {
    const Rounding rounding = rounding_;
    const RowTerms own = tile.x_terms[r];
    const double* products = products_[r];
    float* out = tile.out + r * tile.out_stride;
    int unsettled = 0;
    for (int c = 0, columns = tile.y.count; c < columns; ++c) {
      const float distance =
          rounding.Settle<kTakesRoot>(products[c], own, {squares_[c], errors_[c]});
      out[c] = distance;
      unsettled += distance != distance;
    }
    return unsettled == 0;
  }

  template <int kBytes>
  void Recompute(const Tile<T>& tile, int r) {
    const Point<T> own = tile.x[r];
    for (int64_t j = 0; j < dims_; ++j) row_[j] = own[j];
    float* out = tile.out + r * tile.out_stride;
    int listed[kColumns], count = 0;
    for (int c = 0; c < tile.y.count; ++c) listed[count] = c, count += std::isnan(out[c]);
    for (int first = 0; first < count; first += kPairsAtOnce) {
      Point<T> others[kPairsAtOnce];
      double sums[kPairsAtOnce];
      for (int p = 0; p < kPairsAtOnce; ++p) others[p] = tile.y[listed[Min(first + p, count - 1)]];
      tile.y.scales ? SumDifferences<kBytes, true>(row_.data(), others, dims_, sums)
                    : SumDifferences<kBytes, false>(row_.data(), others, dims_, sums);
      for (int p = 0; p < kPairsAtOnce && first + p < count; ++p)
        out[listed[first + p]] = rounding_.Finished(sums[p], own.scale, others[p].scale);
    }
  }

  const Rounding rounding_;
  const int64_t dims_;
  Matrix<double> left_, right_, products_;
  LineVector<double> row_;
  double squares_[kColumns];
  float errors_[kColumns];
};

}  // namespace

template <class T>
void ComputeTiles(const Cpu& cpu, const ProductMatrix<T>& matrix) {
  const int64_t tiles = Tile<T>::Count(matrix);
  PreferHugePages({reinterpret_cast<char*>(matrix.out),
                   matrix.batch * matrix.x.count * matrix.y.count * sizeof(float)});
  // Each chunk of tiles allocates its matrices.
  const int64_t grain = CeilDiv(tiles, 8 * Max<int64_t>(cpu.threads, 1));
  ParallelFor(cpu, tiles, grain, [&](int64_t begin, int64_t end) {
    Worker<T> worker(matrix);
    WithSimd([&](auto bytes) {
      for (int64_t i = begin; i < end; ++i) worker.template Run<bytes>({matrix, i});
    });
  });
}

template void ComputeTiles(const Cpu&, const ProductMatrix<float>&);
template void ComputeTiles(const Cpu&, const ProductMatrix<double>&);

}  // namespace jaxops::distances
