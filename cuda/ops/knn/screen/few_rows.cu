// The screen for few rows on the GPU: (batch, queries, dims) and (batch, rows, dims) to (batch,
// queries, k).
//
// RoundKernel: a block rounds a tile of rows to float16.
// ScreenKernel: a block rounds a tile of queries, multiplies it by all rows to find thresholds, and
// again to mark the pairs that pass with a bit each. At k = 1 the first GEMM does both.
// RankKernel, NearestKernel: a warp, or at k = 1 a lane, ranks the marked rows of a
// query.
#include <cuda_fp16.h>

#include "common/divider.h"
#include "ops/knn/screen/few_rows.h"
#include "ops/knn/screen/ranking.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::knn {
namespace {

using Screen = FewRows<Platform::kGpu>;
using Gemm = TileGemm<RowsAre::kQueries>;
using Products = Gemm::Products;
using Element = Gemm::Element;

// A quad holds the products of this many rows of a tile.
constexpr int kOwned = 4, kColumns = FewRowsPlan::kThreadRows;

__device__ int OwnedRow(int r) { return threadIdx.x / kWarp * kWarp + FragmentRow(r); }
__device__ int QuadRank() { return Lane() % kQuad; }
__device__ float QuadMin(float x) {
  return GroupReduce(x, kQuad, [](float a, float b) { return fminf(a, b); });
}

// The thread's products of an owned row. The one numbered c is with row Column(c) of the tile.
__device__ float ProductAt(const Products& products, int r, int c) {
  return products.fragments[r / 2].at[c / 2 * 4 + r % 2 * 2 + c % 2];
}
__device__ int Column(int c) { return c / 2 * 8 + FirstFragmentColumn() + c % 2; }

// The inverse: where a row's bit is among the four words of its tile.
__device__ int BitOfColumn(int column) {
  return column % 8 / 2 * kColumns + column / 8 * 2 + column % 2;
}

__device__ void LoadColumns(const float* tile, float (&to)[kColumns]) {
#pragma unroll
  for (int c = 0; c < kColumns; c += 2) {
    const float2 pair = __ldg(reinterpret_cast<const float2*>(tile + Column(c)));
    to[c] = pair.x, to[c + 1] = pair.y;
  }
}

// The block rounds a tile, whose i-th row is row_at(i). Returns the bounds of OwnedRow(QuadRank()).
template <bool kPlain, class RowAt>
__device__ RowBounds RoundTile(const Screen& screen, int64_t element, Role role, Element* tile,
                               RowAt row_at) {
  const QuickRounding<Platform::kGpu> rounding(screen, element, role);
  const distances::QuartetReader<kPlain> reader(rounding.rows());
  QuickRounding<Platform::kGpu>::Source sources[kOwned];
  const char* rows[kOwned];
#pragma unroll
  for (int r = 0; r < kOwned; ++r) {
    sources[r] = rounding.source(row_at(OwnedRow(r))), rows[r] = sources[r].bytes;
  }
  QuickSums sums[kOwned];
  float offset = 0;
#pragma unroll(kPlain ? 2 : 1)
  for (int j = 8 * QuadRank(); j < screen.depth; j += 8 * kQuad) {
    distances::Quartet raw[2][kOwned];
    reader.Load(rows, j, raw[0]), reader.Load(rows, j + 4, raw[1]);
    float centre[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) offset += rounding.Offset(centre[i] = rounding.centre(j + i));
    reader.Decode(raw[0]), reader.Decode(raw[1]);
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const auto raw_at = [&](int i) { return raw[i / 4][r].at[i % 4]; };
      const auto value = [&](int i) {
        return rounding.Value(sources[r].factor, raw_at(i), centre[i]);
      };
      Vector<uint32_t, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __half2 limit = __float2half2_rn(Format<Platform::kGpu>::kLimit);
        const __half2 rounded = __hmax2(
            __hmin2(__floats2half2_rn(value(2 * i), value(2 * i + 1)), limit), __hneg2(limit));
        sums[r].Add(raw_at(2 * i), value(2 * i), __low2float(rounded)),
            sums[r].Add(raw_at(2 * i + 1), value(2 * i + 1), __high2float(rounded));
        pairs.at[i] = BitCast<uint32_t>(rounded);
      }
      *reinterpret_cast<decltype(pairs)*>(screen.tiles_at(tile).at(OwnedRow(r), j)) = pairs;
    }
  }
  auto source = sources[0];
  QuickSums total;
#pragma unroll
  for (int r = 0; r < kOwned; ++r) {
    const QuickSums row{GroupSum(sums[r].rounded, kQuad), GroupSum(sums[r].residual, kQuad)};
    if (r == QuadRank()) source = sources[r], total = row;
  }
  return rounding.Finish(source, total, GroupSum(offset, kQuad));
}

template <bool kPlain>
__global__ void __launch_bounds__(Gemm::kThreads)
    RoundKernel(const __grid_constant__ Screen screen) {
  const int64_t element = blockIdx.x / screen.plan.data_tiles,
                first = int64_t{blockIdx.x} * kTileRows;
  const auto row_at = [&](int i) {
    return screen.shuffle(blockIdx.x % screen.plan.data_tiles * kTileRows + i);
  };
  const RowBounds bounds =
      RoundTile<kPlain>(screen, element, kData, screen.elements + first * screen.depth, row_at);
  const int own = OwnedRow(QuadRank());
  RecordRow(screen, first + own, first + BitOfColumn(own), row_at(own), bounds);
}

// One tile of queries, from the view of a thread.
class QueryTile {
 public:
  // `bounds` are those of OwnedRow(QuadRank()).
  __device__ QueryTile(const Screen& screen, int64_t element, int64_t first_query,
                       const Element* queries, RowBounds bounds)
      : screen_(screen),
        queries_(queries),
        first_position_(screen.first_position(element)),
        first_query_(element * screen.job.queries.count + first_query),
        count_(Min<int64_t>(kTileRows, screen.job.queries.count - first_query)),
        margin_(bounds.margin * (1 + 0x1p-22)),
        is_active_(bounds.bias < kInfinity<double>) {}

  __device__ void MarkNearest() const {
    float lowest = kInfinity<float>, lowest_high = kInfinity<float>;
    int first_tile = 0;
    Multiply([&](int t, Products& products) {
      float biases[kColumns], highs[kColumns], widest = 0;
      LoadColumns(screen_.high_biases + first_position_ + t * kTileRows, highs);
      LoadColumns(screen_.low_biases + first_position_ + t * kTileRows, biases);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) widest = fmaxf(widest, __fsub_ru(highs[c], biases[c]));
      float tile_low, tile_high;
#pragma unroll
      for (int r = 0; r < kOwned; ++r) {
        float low = kInfinity<float>;
#pragma unroll
        for (int c = 0; c < kColumns; ++c) low = fminf(low, biases[c] - ProductAt(products, r, c));
        const float quad_low = QuadMin(low), quad_high = QuadMin(low + widest);
        if (r == 0 || r == QuadRank()) tile_low = quad_low, tile_high = quad_high;
      }
      lowest_high = fminf(lowest_high, tile_high);
      const float threshold = Threshold(lowest_high);
      if (lowest > threshold) first_tile = t;
      lowest = fminf(lowest, tile_low);
      Mark(t, products, biases, threshold);
    });
    const int own = OwnedRow(QuadRank());
    if (own < count_) screen_.first_tiles[first_query_ + own] = first_tile;
  }

  __device__ void MarkNeighbors() const {
    StoreMinima();
    constexpr int kMax = FewRowsPlan::kMaxSubsets;
    const float threshold = Threshold(screen_.plan.subsets() <= kMax / 2 || screen_.plan.k <= 40
                                          ? KthMinimum<kMax / 2>()
                                          : KthMinimum<kMax>());
    Multiply([&](int t, Products& products) {
      float biases[kColumns];
      LoadColumns(screen_.low_biases + first_position_ + t * kTileRows, biases);
      Mark(t, products, biases, threshold);
    });
  }

 private:
  template <class Visit>
  __device__ void Multiply(Visit visit) const {
    constexpr int kGroupDims = Format<Platform::kGpu>::kGroupDims;
    const Element* rows = screen_.elements + first_position_ * screen_.depth;
    __syncthreads();
    Gemm::Run(
        AlignedShared(), queries_ + threadIdx.x * kGroupDims,
        [&](int t) { return rows + t * kTileRows * screen_.depth + threadIdx.x * kGroupDims; },
        screen_.plan.data_tiles, screen_.depth, visit);
  }

  __device__ float Threshold(float kth_high) const {
    return is_active_ ? screen_.Threshold(kth_high, margin_) : -kInfinity<float>;
  }

  // Each lane of the quad brings the threshold of one row.
  __device__ void Mark(int t, const Products& products, const float (&biases)[kColumns],
                       float own_threshold) const {
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const float threshold = __shfl_sync(kAllLanes, own_threshold, r, kQuad);
      uint32_t bits = 0;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (biases[c] - ProductAt(products, r, c) <= threshold) bits |= 1u << c;
      }
      const int64_t tile = (first_query_ + OwnedRow(r)) * screen_.plan.data_tiles + t;
      if (OwnedRow(r) < count_) screen_.passing[tile * kQuad + QuadRank()] = bits;
    }
  }

  __device__ Vector<float, kOwned>* minima(int subset) const {
    return screen_.minima +
           (int64_t{blockIdx.x} * screen_.plan.subsets() + subset) * Gemm::kThreads + threadIdx.x;
  }

  __device__ void StoreMinima() const {
    Multiply([&](int t, Products& products) {
      constexpr int kMax = FewRowsPlan::kMaxSubsetsPerTile;
      float biases[kColumns];
      LoadColumns(screen_.high_biases + first_position_ + t * kTileRows, biases);
      Vector<float, kOwned> lowest[kMax];
#pragma unroll
      for (int i = 0; i < kOwned * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns;
        const float high = biases[c] - ProductAt(products, r, c);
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

  // For OwnedRow(QuadRank()), a number that at least k minima do not exceed, and few more.
  template <int kCount>
  __device__ __noinline__ float KthMinimum() const {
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
      if (r == QuadRank()) result = found;
    }
    return result;
  }

  const Screen& screen_;
  const Element* const queries_;
  const int64_t first_position_, first_query_;
  const int count_;
  const float margin_;
  const bool is_active_;
};

// The block's next queries come from DRAM while it multiplies. Long rows would crowd the L2 cache.
__device__ void PrefetchTile(const Screen& screen, int64_t item) {
  constexpr int kLineBytes = 128, kMaxRowBytes = 512;
  const int64_t element = item / screen.plan.query_tiles;
  const int64_t query = item % screen.plan.query_tiles * kTileRows + threadIdx.x;
  const StoredRows queries = screen.job.queries.from(element);
  if (element >= screen.job.search.batch || query >= queries.count) return;
  for (int at = 0; at < Min<int64_t>(queries.row_bytes(), kMaxRowBytes); at += kLineBytes) {
    PrefetchToL2(queries[query].bytes + at);
  }
}

template <bool kNearest>
__global__ void __launch_bounds__(Gemm::kThreads, 2)
    ScreenKernel(const __grid_constant__ Screen screen) {
  const int64_t query_tiles = screen.plan.query_tiles;
  Element* const queries = screen.query_elements + blockIdx.x * kTileRows * screen.depth;
  for (int64_t item = blockIdx.x; item < screen.job.search.batch * query_tiles; item += gridDim.x) {
    const int64_t element = item / query_tiles, first = item % query_tiles * kTileRows;
    const auto row_at = [&](int i) { return first + i; };
    const RowBounds bounds = distances::IsPlain(screen.job.queries)
                                 ? RoundTile<true>(screen, element, kQueries, queries, row_at)
                                 : RoundTile<false>(screen, element, kQueries, queries, row_at);
    PrefetchTile(screen, item + gridDim.x);
    const QueryTile tile(screen, element, first, queries, bounds);
    kNearest ? tile.MarkNearest() : tile.MarkNeighbors();
  }
}

template <bool kPlain>
__global__ void __launch_bounds__(128, kPlain ? 5 : 4)
    RankKernel(const __grid_constant__ Screen screen, Divider per_element) {
  using Ranking = WarpRanking<kPlain>;
  const int words = screen.plan.positions() / 32;
  const int64_t queries = screen.job.search.batch * screen.job.queries.count;
  for (int64_t item = GlobalThread() / kWarp; item < queries; item += GlobalThreads() / kWarp) {
    const auto [element, query] = per_element.Divide(item);
    const ScreenedSearch job = screen.job.from(element);
    const uint32_t* passing = screen.passing + item * words;
    const int32_t* rows = screen.row_indices + screen.first_position(element);
    Ranking ranking(job, query);
    int word = Lane() - kWarp;
    uint32_t bits = 0;
    ranking.AddAll([&] {
      while (bits == 0 && word + kWarp < words) bits = passing[word += kWarp];
      if (bits == 0) return Ranking::kDone;
      const int bit = LowestBit(bits);
      bits &= bits - 1;
      return rows[word * 32 + bit];
    });
    WriteBest(job, query, ranking.best());
    if (Lane() == 0) job.search.candidates[item] = ranking.ranked();
  }
}

// The lanes walk through the bits of their own queries, and take turns to have a distance computed
// by the warp's groups. It also writes the slot in which a query comes first.
template <bool kPlain>
__global__ void __launch_bounds__(128, 6)
    NearestKernel(const __grid_constant__ Screen screen, Divider per_element) {
  using Lanes = distances::RowLanes<kPlain>;
  constexpr int kGroups = kWarp / Lanes::kLanes;
  const ScreenedSearch& job = screen.job;
  const int64_t queries = job.search.batch * job.queries.count;
  const int64_t item = Min(GlobalThread(), queries - 1);
  const bool is_real = GlobalThread() < queries;
  const auto [element, query] = per_element.Divide(item);
  const uint32_t* passing = screen.passing + item * screen.plan.data_tiles * kQuad;
  const int32_t* rows = screen.row_indices + screen.first_position(element);
  const int end = is_real && !job.fixed_slots() ? screen.plan.data_tiles * kQuad : 0;
  int word = (end > 0 ? screen.first_tiles[item] * kQuad : 0) - 1, ranked = 0;
  uint32_t bits = 0;
  const auto next_row = [&] {
    while (bits == 0 && word + 1 < end) bits = passing[++word];
    const int32_t row = bits == 0 ? -1 : rows[word * 32 + LowestBit(bits)];
    bits &= bits - 1;
    return row;
  };
  const bool takes_self =
      is_real && job.fixed_slots() && job.search.query_mask.from(element)[query];
  uint64_t best = RankedEntry::kNone;
  for (int32_t row = takes_self ? query : next_row(); __any_sync(kAllLanes, row >= 0);
       row = next_row()) {
    const unsigned pending = __ballot_sync(kAllLanes, row >= 0);
    const int turn = RankInBallot(pending), count = __popc(pending);
    for (int first = 0; first < count; first += kGroups) {
      const int wanted = Min(first + Lane() / Lanes::kLanes, count - 1);
      const int served = pending == kAllLanes ? wanted : __fns(pending, 0, wanted + 1);
      const int64_t query_row =
          __shfl_sync(kAllLanes, element * job.queries.batch_stride + query, served);
      const int64_t data_row[] = {
          __shfl_sync(kAllLanes, element * job.data.batch_stride + row, served)};
      const float distance = __shfl_sync(
          kAllLanes, Lanes::Distance(job.search.metric, job.queries, query_row, job.data, data_row),
          turn % kGroups * Lanes::kLanes);
      if (row >= 0 && turn / kGroups == first / kGroups)
        best = Min(best, RankedEntry::Of(distance, row));
    }
    ranked += row >= 0;
  }
  if (!is_real) return;
  job.write(item, 0, best);
  job.search.candidates[item] = ranked;
}

}  // namespace

void ScreenFewRows(const Gpu& gpu, const Screen& screen) {
  const FewRowsPlan plan = screen.plan;
  const int64_t batch = screen.job.search.batch, queries = batch * screen.job.queries.count;
  Launch(gpu, {batch * plan.data_tiles, Gemm::kThreads},
         distances::IsPlain(screen.job.data) ? RoundKernel<true> : RoundKernel<false>, screen);
  const int64_t blocks =
      Min<int64_t>(batch * plan.query_tiles, Min(2 * Multiprocessors(), FewRowsPlan::kMaxBlocks));
  Launch(gpu, {blocks, Gemm::kThreads, Gemm::kSharedBytes},
         plan.k == 1 ? ScreenKernel<true> : ScreenKernel<false>, screen);
  const bool is_plain = IsPlain(screen.job);
  const Divider per_element(screen.job.queries.count);
  if (plan.k == 1 || screen.job.fixed_slots()) {
    Launch(gpu, {CeilDiv(queries, 128), 128}, is_plain ? NearestKernel<true> : NearestKernel<false>,
           screen, per_element);
  }
  if (plan.k == 1) return;
  Launch(gpu, WarpGrid(queries, RankingMemory::Bytes(screen.job.ranked_slots())),
         is_plain ? RankKernel<true> : RankKernel<false>, screen, per_element);
}

}  // namespace jaxops::knn
