// The filter on the GPU: products are tested where they stand, in registers, and never stored.
//
// A block owns one query tile and a run of offsets. Each thread tests its 128 products into bit
// masks. The few that pass go to a queue of the warp in shared memory, and from there to the lists
// 32 at a time, so that the round trips of their atomics overlap.
#include "ops/knn/product.cuh"

namespace jaxops {
namespace {

// Blocks that run together share this many query tiles, which keeps their tiles in the L2 cache.
constexpr int kQueryTilesTogether = 16;
// A block runs for about this many stages, to pay for filling its ring.
constexpr int kStagesPerBlock = 128;
constexpr int kBusyBlocks = 2048;

struct Hit {
  int32_t query, row;
  float product;
  bool mirrored;
};

// Every lane of the warp must make every call.
struct HitQueue {
  static constexpr int kCapacity = 2 * kWarp;

  Hit* hits;
  int count = 0;

  __device__ void Push(const GpuFilter& filter, bool valid, Hit hit) {
    const unsigned ballot = __ballot_sync(kAllLanes, valid);
    if (valid) hits[count + RankInBallot(ballot)] = hit;
    count += __popc(ballot);
    if (count >= kWarp) Drain(filter, kWarp);
  }

  __device__ void Drain(const GpuFilter& filter, int some) {
    __syncwarp();
    count -= some;
    if (Lane() < some) {
      const Hit hit = hits[count + Lane()];
      filter.Offer(hit.query, hit.row, hit.product, hit.mirrored);
    }
    __syncwarp();
  }
};

// Registers cannot be indexed, so a tree of selects picks products.at(first + bit / 16, bit % 16).
template <int kCount>
__device__ float Pick(const Products& products, int first, int bit, int base = 0) {
  if constexpr (kCount == 1) {
    return products.at(first + base / Products::kRows, base % Products::kRows);
  } else {
    const float low = Pick<kCount / 2>(products, first, bit, base);
    const float high = Pick<kCount / 2>(products, first, bit, base + kCount / 2);
    return bit & (kCount / 2) ? high : low;
  }
}

__device__ void TestTile(const GpuFilter& filter, const Products& products, int first_query,
                         int first_row, bool mirrored, HitQueue& queue) {
  constexpr int kRows = Products::kRows, kQueriesPerMask = 32 / kRows;
  Gate rows[kRows], queries[Products::kQueries];
#pragma unroll
  for (int r = 0; r < kRows; r += 2) {
    const float4 two =
        __ldg(reinterpret_cast<const float4*>(filter.data.gates + first_row + Products::row(r)));
    rows[r] = {two.x, mirrored ? two.y : -kInfinity<float>};
    rows[r + 1] = {two.z, mirrored ? two.w : -kInfinity<float>};
  }
#pragma unroll
  for (int i = 0; i < Products::kQueries; ++i) {
    queries[i] = filter.queries.gates[first_query + Products::query(i)];
  }
#pragma unroll
  for (int first = 0; first < Products::kQueries; first += kQueriesPerMask) {
    unsigned mask = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const Gate q = queries[first + bit / kRows], x = rows[bit % kRows];
      const float product = products.at(first + bit / kRows, bit % kRows);
      if ((x.bias - product <= q.threshold) | (q.bias - product <= x.threshold)) mask |= 1u << bit;
    }
    for (; __any_sync(kAllLanes, mask != 0); mask &= mask - 1) {
      const int bit = LowestBit(mask);
      queue.Push(
          filter, mask != 0,
          {first_query + Products::query(first + bit / kRows),
           first_row + Products::row(bit % kRows), Pick<32>(products, first, bit), mirrored});
    }
  }
}

__global__ void __launch_bounds__(TileProduct::kThreads, 2)
    FilterKernel(const __grid_constant__ GpuFilter filter, Round round, int run_length,
                 int together) {
  extern __shared__ uint4 ring[];
  __shared__ Hit hits[TileProduct::kThreads / kWarp][HitQueue::kCapacity];
  const Schedule schedule = filter.schedule;
  const int runs = CeilDiv(round.end - round.begin, run_length);
  const int query_tile = blockIdx.x / together / runs * together + blockIdx.x % together;
  if (query_tile >= schedule.query_tiles) return;
  const int first_offset = round.begin + blockIdx.x / together % runs * run_length;
  const auto first_row = [&](int t) {
    return schedule.data_tile(query_tile, first_offset + t) * kTileRows;
  };

  HitQueue queue{hits[threadIdx.x / kWarp]};
  TileProduct::Run(
      ring, filter.queries.at(query_tile * kTileRows, 0),
      [&](int t) { return filter.data.at(first_row(t), 0); },
      Min(run_length, round.end - first_offset), filter.data.depth,
      [&](int t, const Products& products) {
        TestTile(filter, products, query_tile * kTileRows, first_row(t),
                 schedule.mirrored(first_offset + t), queue);
      });
  queue.Drain(filter, queue.count);
}

}  // namespace

void FilterRound(const Gpu& gpu, const GpuFilter& filter, Round round) {
  const int64_t query_tiles = filter.schedule.query_tiles, offsets = round.end - round.begin;
  const int64_t ample = CeilDiv(kStagesPerBlock * TileProduct::kStageDims, filter.data.depth);
  const int64_t wanted = Clamp(query_tiles * offsets / kBusyBlocks, 1, ample);
  // The second term keeps the grid of a search among a hundred million rows within its limit.
  const int run_length = Max(wanted, CeilDiv(query_tiles * offsets, 1 << 30));
  const int together = Min<int64_t>(query_tiles, kQueryTilesTogether);
  const int64_t blocks = RoundUp(query_tiles, together) * CeilDiv(offsets, run_length);
  Launch(gpu, {blocks, TileProduct::kThreads, TileProduct::kSharedBytes}, FilterKernel, filter,
         round, run_length, together);
}

}  // namespace jaxops
