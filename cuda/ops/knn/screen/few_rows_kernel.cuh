// The screen for few rows on the GPU. A block rounds a tile of queries, multiplies it by all rows
// to find thresholds, and again to mark the pairs that pass with a bit each. At k = 1 the first
// GEMM does both.
//
// `Gemm` gives queries(), the memory for the rounded tile. Its Begin(rows) may start to copy the
// rows. Its Run(visit) follows, and calls visit(t, sums) for each of their tiles.
#pragma once

#include "ops/knn/screen/few_rows_rounding.cuh"

namespace jaxops::knn::few_rows {

// A thread holds the products with this many rows of a tile.
inline constexpr int kColumns = FewRowsPlan::kThreadRows;

// Where a row's bit is among the four words of its tile.
__device__ inline int BitOfColumn(int column) {
  return column % 8 / 2 * kColumns + column / 8 * 2 + column % 2;
}

__device__ inline float QuadMin(float x) {
  return GroupReduce(x, kQuad, [](float a, float b) { return fminf(a, b); });
}

// One tile of queries, from the view of a thread.
template <class Gemm>
class QueryTile {
 public:
  static constexpr int kOwned = Gemm::kOwned;
  using Quad = QuadRows<kOwned>;
  using Sums = Fragment<kTileRows>[kOwned / 2];

  __device__ QueryTile(const Screen& screen, Gemm& gemm, int64_t element, int64_t first_query)
      : screen_(screen),
        gemm_(gemm),
        first_position_(screen.first_position(element)),
        first_query_(element * screen.job.queries.count + first_query),
        count_(Min<int64_t>(kTileRows, screen.job.queries.count - first_query)) {
    Begin();
    const auto row_at = [&](int i) { return first_query + i; };
    const RowBounds bounds =
        distances::IsPlain(screen.job.queries)
            ? RoundTile<kOwned, true>(screen, element, kQueries, gemm.queries(), row_at)
            : RoundTile<kOwned, false>(screen, element, kQueries, gemm.queries(), row_at);
    margin_ = bounds.margin * (1 + 0x1p-22), is_active_ = bounds.bias < kInfinity<double>;
  }

  __device__ void MarkNearest() const {
    float lowest = kInfinity<float>, lowest_high = kInfinity<float>;
    int first_tile = 0;
    gemm_.Run([&](int t, const Sums& products) {
      const int64_t first = first_position_ + t * kTileRows;
      lowest_high = fminf(lowest_high, OwnLowest(screen_.high_biases + first, products));
      const float threshold = Threshold(lowest_high);
      if (lowest > threshold) first_tile = t;
      lowest = fminf(lowest, OwnLowest(screen_.low_biases + first, products));
      Mark(t, products, threshold);
    });
    const int own = Quad::Row(Quad::own());
    if (own < count_ && Lane() % kQuad < kOwned)
      screen_.first_tiles[first_query_ + own] = first_tile;
  }

  __device__ void MarkNeighbors() const {
    constexpr int kMax = FewRowsPlan::kMaxSubsets;
    StoreMinima();
    Begin();
    const float threshold =
        Threshold(screen_.plan.folds_widely() ? KthMinimum<kMax>() : KthMinimum<kMax / 2>());
    gemm_.Run([&](int t, const Sums& products) { Mark(t, products, threshold); });
  }

 private:
  __device__ void Begin() const { gemm_.Begin(screen_.elements + first_position_ * screen_.depth); }

  // Of the thread's row r and column c.
  __device__ static float Bound(const float* biases, const Sums& products, int r, int c) {
    const float2 pair =
        __ldg(reinterpret_cast<const float2*>(biases + c / 2 * 8 + FirstFragmentColumn()));
    return (c % 2 ? pair.y : pair.x) - products[r / 2].at[c / 2 * 4 + r % 2 * 2 + c % 2];
  }

  __device__ static float OwnLowest(const float* biases, const Sums& products) {
    float lowest[2][kOwned], own;
#pragma unroll
    for (int i = 0; i < kOwned * kColumns; ++i) {
      const int r = i % kOwned, c = i / kOwned;
      const float bound = Bound(biases, products, r, c);
      lowest[c % 2][r] = c < 2 ? bound : fminf(lowest[c % 2][r], bound);
    }
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const float of_quad = QuadMin(fminf(lowest[0][r], lowest[1][r]));
      if (r == 0 || r == Quad::own()) own = of_quad;
    }
    return own;
  }

  __device__ float Threshold(float kth_high) const {
    return is_active_ ? screen_.Threshold(kth_high, margin_) : -kInfinity<float>;
  }

  __device__ void Mark(int t, const Sums& products, float own_threshold) const {
    const float* biases = screen_.low_biases + first_position_ + t * kTileRows;
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const float threshold = __shfl_sync(kAllLanes, own_threshold, r, kQuad);
      uint32_t failing = 0;  // Collects the signs of the differences.
#pragma unroll
      for (int c = kColumns - 1; c >= 0; --c) {
        failing =
            __funnelshift_l(__float_as_uint(threshold - Bound(biases, products, r, c)), failing, 1);
      }
      const int64_t tile = (first_query_ + Quad::Row(r)) * screen_.plan.data_tiles + t;
      if (Quad::Row(r) < count_) screen_.passing[tile * kQuad + Lane() % kQuad] = ~failing;
    }
  }

  __device__ Vector<float, kOwned>* minima(int subset) const {
    return reinterpret_cast<Vector<float, kOwned>*>(screen_.minima) +
           (int64_t{blockIdx.x} * screen_.plan.subsets() + subset) * Quad::kThreads + threadIdx.x;
  }

  __device__ void StoreMinima() const {
    gemm_.Run([&](int t, const Sums& products) {
      constexpr int kMax = FewRowsPlan::kMaxSubsetsPerTile;
      const float* biases = screen_.high_biases + first_position_ + t * kTileRows;
      Vector<float, kOwned> lowest[kMax];
#pragma unroll
      for (int i = 0; i < kOwned * kColumns; ++i) {
        const int r = i % kOwned, c = i / kOwned;
        const float high = Bound(biases, products, r, c);
        lowest[c % kMax].at[r] = c < kMax ? high : fminf(lowest[c % kMax].at[r], high);
      }
      const int count = screen_.plan.subsets_per_tile;
#pragma unroll
      for (int half = kMax / 2; half > 0; half /= 2) {
        if (half < count) break;
#pragma unroll
        for (int i = 0; i < half * kOwned; ++i) {
          float& kept = lowest[i / kOwned].at[i % kOwned];
          kept = fminf(kept, lowest[i / kOwned + half].at[i % kOwned]);
        }
      }
#pragma unroll
      for (int i = 0; i < kMax; ++i) {
        if (i < count) *minima(t * count + i) = lowest[i];
      }
    });
  }

  // For the lane's own row, a number that at least k minima do not exceed, and few more.
  template <int kCount>
  __device__ float KthMinimum() const {
    const int k = screen_.plan.k, subsets = screen_.plan.subsets();
    float result;
#pragma unroll 1
    for (int r = 0; r < kOwned; ++r) {
      float values[kCount];
#pragma unroll
      for (float& value : values) value = kInfinity<float>;
      for (int first = 0; first < subsets; first += kCount) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (first + i < subsets) values[i] = fminf(values[i], minima(first + i)->at[r]);
        }
      }
      float low = kInfinity<float>, high = -kInfinity<float>, found = kInfinity<float>;
#pragma unroll
      for (const float value : values) {
        low = fminf(low, value), high = fmaxf(high, value < kInfinity<float> ? value : high);
      }
      low = QuadMin(low), high = GroupMax(high, kQuad);
      // Bisecting the values is quickest, unless outliers spread them. Then their keys take over.
      constexpr int kValueSteps = 10, kSteps = kValueSteps + 32;
      float pivot = high;
      for (int step = 0, is_open = true; step <= kSteps && __any_sync(kAllLanes, is_open); ++step) {
        float counts[2] = {};
#pragma unroll
        for (int i = 0; i < kCount; ++i) counts[i % 2] += values[i] <= pivot ? 1.f : 0.f;
        const int within = GroupSum(counts[0] + counts[1], kQuad);
        within >= k ? found = high = pivot : low = pivot;
        const uint32_t low_key = top_k::RealKey(low), gap = top_k::RealKey(high) - low_key;
        is_open = low < high && gap > 1 && (within < k || within > k + k / 16);
        if (!is_open) continue;
        pivot =
            step < kValueSteps ? low / 2 + high / 2 : top_k::RealOfKey<float>(low_key + gap / 2);
      }
      if (r == Quad::own()) result = found;
    }
    return result;
  }

  const Screen& screen_;
  Gemm& gemm_;
  const int64_t first_position_, first_query_;
  const int count_;
  float margin_;
  bool is_active_;
};

// The block's next queries come from DRAM while it multiplies. Long rows would crowd the L2 cache.
__device__ inline void PrefetchTile(const Screen& screen, int item) {
  constexpr int kLineBytes = 128, kMaxRowBytes = 1024;
  const int tiles = screen.plan.query_tiles, element = item / tiles;
  const int query = item % tiles * kTileRows + threadIdx.x % kTileRows;
  const StoredRows queries = screen.job.queries.from(element);
  if (element >= screen.job.search.batch || query >= queries.count) return;
  const int end = Min<int64_t>(queries.row_bytes(), kMaxRowBytes),
            step = blockDim.x / kTileRows * kLineBytes;
  for (int at = threadIdx.x / kTileRows * kLineBytes; at < end; at += step)
    PrefetchToL2(queries[query].bytes + at);
}

template <class Gemm, bool kNearest>
__global__ void __launch_bounds__(QuadRows<Gemm::kOwned>::kThreads, 2)
    ScreenKernel(const __grid_constant__ Screen screen) {
  const int tiles = screen.plan.query_tiles;
  Gemm gemm(screen);
  for (int item = blockIdx.x; item < screen.job.search.batch * tiles; item += gridDim.x) {
    const QueryTile<Gemm> tile(screen, gemm, item / tiles, item % tiles * kTileRows);
    PrefetchTile(screen, item + gridDim.x);
    kNearest ? tile.MarkNearest() : tile.MarkNeighbors();
  }
}

template <class Gemm>
void LaunchScreen(const Gpu& gpu, const Screen& screen, int shared_bytes,
                  int blocks_per_processor) {
  const int64_t blocks =
      Min<int64_t>(screen.job.search.batch * screen.plan.query_tiles,
                   Min(blocks_per_processor * Multiprocessors(), FewRowsPlan::kMaxBlocks));
  Launch(gpu, {blocks, QuadRows<Gemm::kOwned>::kThreads, shared_bytes},
         screen.plan.k == 1 ? ScreenKernel<Gemm, true> : ScreenKernel<Gemm, false>, screen);
}

// On sm_90a. Returns false if a tile of queries does not fit shared memory.
bool TryHopperScreen(const Gpu&, const Screen& screen);

}  // namespace jaxops::knn::few_rows
