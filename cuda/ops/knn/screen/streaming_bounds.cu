// Rounds the streaming screen's queries, and launches its pass over the rows, with mma.sync for the
// GPUs and the tiles that wgmma does not serve.
#include "common/gpu/architecture.cuh"
#include "ops/distances/stored_rows.cuh"
#include "ops/knn/screen/streaming_kernel.cuh"

namespace jaxops::knn {
namespace {

using namespace streaming;

// A tile of `width` queries is stored chunk by chunk. For mma.sync a chunk is (queries, lanes,
// words), and for wgmma it is (words, queries, lanes), which makes four core matrices.
struct QueryLayout {
  int width, depth, stored_bytes;
  bool is_for_wgmma;

  // The index of the word that holds an even dimension and the next.
  __device__ int64_t Word(int64_t query, int dim) const {
    const int per_lane = kLaneBytes / stored_bytes, line = dim / (kQuad * per_lane);
    const int chunk = line * (per_lane / 8) + dim % per_lane / 8;
    const int lane = dim / per_lane % kQuad, word = dim % 8 / 2, i = query % width;
    const int within =
        is_for_wgmma ? (word * width + i) * kQuad + lane : (i * kQuad + lane) * 4 + word;
    return (query - i) * depth / 2 + chunk * width * 16 + within;
  }
};

// A warp rounds a query. The padding queries are zeros.
__global__ void QueriesKernel(const __grid_constant__ Streaming pass, QueryLayout layout) {
  ReleaseNextKernel();
  const int64_t query = GlobalThread() / kWarp;
  const bool is_real = query < pass.job.queries.count;
  const StoredRows& queries = pass.job.queries;
  const char* const row[] = {queries[is_real ? query : 0].bytes};
  distances::RowLanes<false, kWarp>::Prefetch(queries, row[0]);
  const distances::QuartetReader<false> reader(queries);
  distances::Quartet values[1][1];
  double squares = 0, residual = 0;
  for (int j = 4 * Lane(); is_real && j < queries.dims; j += 4 * kWarp) {
    reader.Read(row, [&](int) { return j; }, values);
    for (const double value : values[0][0].at) squares += value * value;
  }
  squares = GroupSum(squares, kWarp);
  const float scale = Bounds::QueryScale(squares);
  const bool is_bf16 = pass.job.data.storage == Storage::kBFloat16;
  for (int j = 4 * Lane(); j < layout.depth; j += 4 * kWarp) {
    reader.Read(row, [&](int) { return j; }, values);
    Vector<uint16_t, 2> rounded[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = scale == 0 ? 0 : values[0][0].at[i] * scale;
      const Bf16 wide = RoundTo<Bf16>(value);
      const Fp16 fine = RoundTo<Fp16>(value);
      const double change = value - (is_bf16 ? Widen(wide) : Widen(fine));
      rounded[i / 2].at[i % 2] =
          is_bf16 ? static_cast<uint16_t>(wide) : static_cast<uint16_t>(fine);
      residual += change * change;
    }
    auto* const pairs = static_cast<Vector<uint16_t, 2>*>(pass.query_elements);
    pairs[layout.Word(query, j)] = rounded[0], pairs[layout.Word(query, j + 2)] = rounded[1];
  }
  residual = GroupSum(residual, kWarp);
  if (Lane() > 0) return;
  pass.query_terms[query] = pass.bounds.OfQuery(squares, residual);
  if (!is_real) return;
  pass.query_squares[query] = squares;
  pass.high_keys[query] = pass.counts[query] = 0;
  pass.job.search.candidates[pass.job.search.first_output + query] = 0;
}

template <class T, int kQueries, int kRowsPerQuad, int kLinesPerRead>
struct MmaProductsOf {
  using Element = T;
  static constexpr int kWidth = kQueries, kOwned = kRowsPerQuad, kLines = kLinesPerRead;
  static constexpr int kWarps = 8, kTeam = 1;

  Fragment<kWidth> sums[kOwned / 2];

  __device__ static void PublishQueries() { __syncthreads(); }

  template <class Meanwhile>
  __device__ void Add(const Words (&chunks)[2][kOwned], const Words* queries, Meanwhile meanwhile) {
    meanwhile();
    constexpr int kOctets = kWidth / kOctet;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const Words columns = queries[i * kWarp + Lane()];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int f = j % (kOwned / 2), half = j / (kOwned / 2);
        MultiplyAdd<T>(sums[f].at + 4 * (i % kOctets), FragmentOf(chunks[i / kOctets], f, half).at,
                       columns.at + 2 * half);
      }
    }
  }
};

template <class T, int kQueries>
using MmaProducts = MmaProductsOf<T, kQueries, 4, 1>;

// DRAM is faster if a warp reads more of fewer rows at a time.
template <class T, int kQueries>
using LongRowProducts = MmaProductsOf<T, kQueries, 2, 4>;

}  // namespace

void BoundGroups(const Gpu& gpu, const Streaming& pass) {
  constexpr int kStaticBytes = 2 << 10;
  const int count = pass.job.queries.count, depth = pass.plan.depth;
  const Storage storage = pass.job.data.storage;
  const auto fits = [&](int width) {
    return width * depth * 2 + kStaticBytes <=
           DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  };
  const bool is_aligned = pass.job.data.is_aligned(sizeof(Words));
  int width = !is_aligned ? 32 : UsesHopper(gpu) ? StreamingPlan::kMaxWidth : 64;
  while (width > 32 && (count <= width / 2 || !fits(width))) width /= 2;
  const bool uses_wgmma = UsesHopper(gpu) && width > 32;
  const int tiles = CeilDiv(count, width);
  Launch(gpu, {tiles * width / 4, 4 * kWarp}, QueriesKernel, pass,
         QueryLayout{width, depth, BytesOf(storage), uses_wgmma});
  const bool has_long_rows = pass.job.data.row_bytes() >= 8 * kLineBytes;
  const BoundLaunch launch = uses_wgmma      ? HopperLaunchFor(storage, width)
                             : !is_aligned   ? LaunchFor<MmaProducts, 32, false>(storage)
                             : width == 64   ? LaunchFor<MmaProducts, 64>(storage)
                             : has_long_rows ? LaunchFor<LongRowProducts, 32>(storage)
                                             : LaunchFor<MmaProducts, 32>(storage);
  // The blocks of a wave last equally long, so the last wave should be nearly full.
  const int processors = Multiprocessors();
  int waves = 1;
  while (waves < 8 && waves * processors % tiles * 64 > waves * processors) ++waves;
  const int64_t splits =
      Clamp<int64_t>(waves * processors / tiles, 1, CeilDiv(pass.plan.groups, launch.warps));
  Launch(gpu, {tiles * splits, launch.warps * kWarp, fits(width) ? width * depth * 2 : 0, true},
         launch.kernel, pass, tiles, fits(width));
}

}  // namespace jaxops::knn
