// A float16 GEMM with wgmma, for one query tile and a series of data tiles:
// (128, depth) x (128, depth)^T, minus the bias of each row and of each query.
//
// One thread copies slabs (64 dimensions of a tile) into a ring buffer by TMA, and one warpgroup
// multiplies them. A slab has wgmma's layout in global memory too, so a copy is contiguous. A query
// tile whose slabs all fit the ring is copied only once. A deeper one would be bound by the L2
// cache, so it is multicast to the kBlocks of a cluster.
//
// Subtracting the biases would take as long as multiplying 64 dimensions. Instead, one more wgmma
// step does it in bfloat16, with each float32 bias split exactly into three parts.
#pragma once

#include "common/gpu/hopper.cuh"
#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

// In shared memory.
template <int kBlocks>
class HopperGemm {
 public:
  using Rows = RoundedRows<Platform::kGpu>;
  // The scores of a data tile's first or last 64 rows, with a column for each query.
  using Half = Fragment<kTileRows>;

  static constexpr int kStages = 3, kSlabDims = 64;

  JAXOPS_HD static bool KeepsQueries(int depth) {
    return kBlocks == 1 && depth <= kStages * kSlabDims;
  }

  // The first row of this warp's fragment.
  __device__ static int FirstRow(int half) {
    return half * kWarpgroupRows + threadIdx.x / kWarp % kWarpgroupWarps * kFragmentRows;
  }

  // One thread calls this once, before a barrier of the cluster.
  __device__ void InitRing() { ring_.Init(kWarpgroupThreads + (kBlocks - 1) * kWarpgroupWarps); }

  // Call this for each query of the tile, and then a barrier.
  __device__ void SetBias(int query, float bias) {
    const auto pair = [&](int i) { return Bf16Part(i)(bias) | kMinusOne; };
    query_biases_[query] = {pair(0), pair(1), pair(2), 0};
    FenceProxyAsync();
  }

  // One thread calls this, while no stage is in use. data_tile(t) gives the number of each of the
  // `tiles`. Here and in Multiply, `at` carries the place in the ring from one call to the next.
  template <class DataTile>
  __device__ void Fetch(const Rows& queries, int query_tile, const Rows& data, int tiles,
                        Cursor<kStages>& at, DataTile data_tile) {
    const int depth = data.depth;
    const auto tile_of = [&](const Rows& rows, int64_t tile) {
      return rows.elements + tile * kTileRows * depth;
    };
#pragma unroll 1
    for (int t = 0; t < tiles; ++t) {
      const int64_t tile = data_tile(t);
      const bool with_queries = t == 0 || !KeepsQueries(depth);
#pragma unroll 1
      for (int dim = 0; dim < depth; dim += kSlabDims, at = at.Next()) {
        const int count = Min(kSlabDims, depth - dim) * kTileRows, bytes = count * sizeof(Element);
        Stage& stage = stages_[at.index];
        ring_.AwaitEmpty(at);
        Barrier& full =
            ring_.Fill(at, bytes * (1 + with_queries) + (dim == 0) * sizeof stage.states);
        CopyBulk(stage.rows, tile_of(data, tile) + dim * kTileRows, bytes, full);
        if (const int first = blockIdx.x % kBlocks * count / kBlocks; with_queries) {
          CopyBulk<kBlocks>(
              stages_[KeepsQueries(depth) ? dim / kSlabDims : at.index].queries + first,
              tile_of(queries, query_tile) + dim * kTileRows + first, bytes / kBlocks, full);
        }
        if (dim == 0)
          CopyBulk(stage.states, data.states + tile * kTileRows, sizeof stage.states, full);
      }
    }
  }

  // The warpgroup calls this. For each half of each of the `tiles` it calls
  // visit(scores, states, t, half), with the states of the thread's two rows, while the next half
  // is being multiplied.
  template <class Visit>
  __device__ void Multiply(int tiles, int depth, Cursor<kStages>& at, Visit visit) {
    Half halves[2];
    RowState states[2][2];
    uint32_t biases[2][4] = {};
    const Bf16Part part(Lane() % kQuad);
    uint32_t lane_state = SharedAddress(&stages_[0].states[FirstRow(0) + FragmentRow(0)]);
    asm volatile("" : "+r"(lane_state));
    const auto begin = [&](int half, int stage) {
#pragma unroll
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        states[half][thread_row] =
            LoadShared<RowState>(lane_state + stage * sizeof(Stage) +
                                 (half * kWarpgroupRows + thread_row * 8) * sizeof(RowState));
        biases[half][thread_row] = part(states[half][thread_row].bias) >> 16 | kMinusOne << 16;
      }
      halves[half].ForEach([](float& x, int, int) { asm volatile("" : "=f"(x)); });
      Start(halves[half], half, stage, KeepsQueries(depth) ? 0 : stage, depth, [&] {
        // The second 8 columns of the left factor are zeros, so the right one may repeat its first.
        IssueFirstFromRegisters<Bf16, kTileRows>(halves[half].at, biases[half],
                                                 CoreMatrices(query_biases_, 0));
      });
    };

    ring_.AwaitFull(at);
    begin(0, at.index);
    AwaitMatmuls<0>(halves[0]);
    for (int t = 0; t < tiles; ++t) {
      begin(1, at.index);
      for (int slab = 1; slab * kSlabDims < depth; ++slab) {
        const Cursor<kStages> before = at;
        at = at.Next();
        ring_.AwaitFull(at);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Start(halves[half], half, at.index, KeepsQueries(depth) ? slab : at.index,
                depth - slab * kSlabDims, [] {});
        }
        AwaitMatmuls<2>();
        Release(before);
      }
      // After the last tile, the wgmma that starts here reads an old slab and is discarded.
      const Cursor<kStages> next = t + 1 < tiles ? at.Next() : at;
      AwaitMatmuls<1>(halves[0]);
      visit(halves[0], states[0], t, 0);
      ring_.AwaitFull(next);
      begin(0, next.index);
      AwaitMatmuls<1>(halves[1]);
      Release(at);
      visit(halves[1], states[1], t, 1);
      // The compiler would serialize every wgmma if one were in flight across iterations.
      AwaitMatmuls<0>(halves[0]);
      at = next;
    }
    at = at.Next();
  }

 private:
  using Element = Rows::F::Element;

  static constexpr uint32_t kMinusOne = 0xbf80;  // In bfloat16.

  struct Stage {
    Element queries[kTileRows * kSlabDims], rows[kTileRows * kSlabDims];
    RowState states[kTileRows];
  };

  // Gives the i-th 8 bits of a significand, as a bfloat16 in the upper half of a word. The parts of
  // an infinity add up to NaN, which passes no test.
  class Bf16Part {
   public:
    __device__ explicit Bf16Part(int i)
        : before_(i == 0 ? 0 : ~LowBits(24 - 8 * i)), through_(~LowBits(16 - 8 * i)) {
      // Keeps the compiler from recomputing these for each tile.
      asm volatile("" : "+r"(before_), "+r"(through_));
    }

    __device__ uint32_t operator()(float x) const {
      const auto masked = [&](uint32_t mask) { return __uint_as_float(__float_as_uint(x) & mask); };
      return __float_as_uint(masked(through_) - masked(before_)) & 0xffff0000;
    }

   private:
    uint32_t before_, through_;
  };

  // Issues the wgmmas of one slab, after first(). `dims` dimensions remain, and the last slab may
  // be half as deep.
  template <class First>
  __device__ void Start(Half& sum, int half, int row_stage, int query_stage, int dims,
                        First first) const {
    const uint64_t rows = CoreMatrices(stages_[row_stage].rows, kTileRows);
    const uint64_t queries = CoreMatrices(stages_[query_stage].queries, kTileRows);
    const auto from = [](uint64_t slab, int row, int dim) {
      return slab >> 32 << 32 | (static_cast<uint32_t>(slab) + dim / 8 * kTileRows + row);
    };
    const auto steps = [&]<int kDims>() {
      FenceWgmma();
      first();
#pragma unroll
      for (int dim = 0; dim < kDims; dim += 16) {
        IssueFromShared<Fp16, kTileRows, true>(sum.at, from(rows, half * kWarpgroupRows, dim),
                                               from(queries, 0, dim));
      }
      CommitWgmma();
    };
    static_assert(2 * Rows::F::kDepthStep == kSlabDims);
    dims < kSlabDims ? steps.template operator()<kSlabDims / 2>()
                     : steps.template operator()<kSlabDims>();
  }

  __device__ void Release(Cursor<kStages> at) {
    ring_.Release(at);
    if (kBlocks > 1 && Lane() < kBlocks && Lane() != blockIdx.x % kBlocks)
      ring_.ReleaseIn(Lane(), at);
  }

  alignas(128) Stage stages_[kStages];
  uint4 query_biases_[kTileRows];  // Pairs (-1, part), to match a row's (part, -1).
  Ring<kStages> ring_;
};

}  // namespace jaxops::knn
