// Products of float16 tiles by wgmma: (128, depth) x (128, depth)^T, for one query tile and a
// series of data tiles.
//
// One thread copies slabs of 64 dimensions into a ring by TMA, and one warpgroup multiplies them. A
// slab lies in global memory as wgmma wants it in shared memory, so a copy is one run of bytes. A
// query tile whose slabs all fit the ring is copied only once.
#pragma once

#include "common/hopper.cuh"
#include "ops/knn/filter.h"

namespace jaxops {

// In shared memory.
class HopperProduct {
 public:
  using Rows = RoundedRows<Platform::kGpu>;
  // A data tile's first or last 64 rows go down, and the queries across.
  using Half = Fragment<kTileRows>;

  static constexpr int kStages = 3, kSlabDims = 64;

  __device__ void Init() { ring_.Init(kGroupThreads); }

  // One thread calls this. data_tile(t) gives the number of each of the `tiles`.
  template <class DataTile>
  __device__ void Fetch(const Rows& queries, int query_tile, const Rows& data, int tiles,
                        DataTile data_tile) {
    const int depth = data.depth;
    const auto tile_of = [&](const Rows& rows, int64_t tile) {
      return rows.elements + tile * kTileRows * depth;
    };
    Cursor<kStages> at;
    for (int t = 0; t < tiles; ++t) {
      const int64_t tile = data_tile(t);
      const bool with_queries = t == 0 || !KeepsQueries(depth);
      for (int dim = 0; dim < depth; dim += kSlabDims, at = at.Next()) {
        const int bytes = Min(kSlabDims, depth - dim) * kTileRows * sizeof(Element);
        Stage& stage = stages_[at.index];
        ring_.AwaitEmpty(at);
        Barrier& full =
            ring_.Fill(at, bytes * (1 + with_queries) + (dim == 0) * sizeof stage.gates);
        CopyBulk(stage.rows, tile_of(data, tile) + dim * kTileRows, bytes, full);
        if (with_queries) {
          CopyBulk(stage.queries, tile_of(queries, query_tile) + dim * kTileRows, bytes, full);
        }
        if (dim == 0)
          CopyBulk(stage.gates, data.gates + tile * kTileRows, sizeof stage.gates, full);
      }
    }
  }

  // The warpgroup calls this for each tile in turn. It calls read(gates) with the data tile's, and
  // visit(half, 0) while the second half is still being multiplied, and then visit(half, 1).
  template <class Read, class Visit>
  __device__ void Multiply(Cursor<kStages>& at, int depth, Read read, Visit visit) {
    Half halves[2];
    ring_.AwaitFull(at);
    const auto gates = read(stages_[at.index].gates);
    for (Half& half : halves) half.ForEach([](float& x, int, int) { asm volatile("" : "=f"(x)); });
    Start<false>(halves, at.index, KeepsQueries(depth) ? 0 : at.index, depth);
    for (int slab = 1; slab * kSlabDims < depth; ++slab) {
      const Cursor<kStages> before = at;
      at = at.Next();
      ring_.AwaitFull(at);
      Start<true>(halves, at.index, KeepsQueries(depth) ? slab : at.index,
                  depth - slab * kSlabDims);
      AwaitProducts<2>();
      ring_.Release(before);
    }
    AwaitProducts<1>(halves[0]);
    visit(halves[0], 0, gates);
    AwaitProducts<0>(halves[1]);
    ring_.Release(at);
    at = at.Next();
    visit(halves[1], 1, gates);
  }

 private:
  using Element = Rows::F::Element;

  struct Stage {
    Element queries[kTileRows * kSlabDims], rows[kTileRows * kSlabDims];
    Gate gates[kTileRows];
  };

  __device__ static bool KeepsQueries(int depth) { return depth <= kStages * kSlabDims; }

  __device__ static void CopyBulk(void* to, const void* from, int bytes, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(barrier.address())
        : "memory");
  }

  // Unswizzled: matrices of 8 rows of 16 bytes, with the steps to the next along and the next down.
  __device__ static uint64_t Describe(uint32_t slab, int row, int dim) {
    constexpr uint32_t kAlong = kTileRows, kDown = 8;  // In units of 16 bytes.
    return uint64_t{kDown} << 32 | (slab + (kAlong << 16) + dim / 8 * kAlong + row);
  }

  // Each half is a product of its own. `dims` are left, and the last slab may be half as deep.
  template <bool kAdds>
  __device__ void Start(Half (&halves)[2], int row_stage, int query_stage, int dims) const {
    const uint32_t rows = SharedAddress(stages_[row_stage].rows) % (1 << 18) / 16;
    const uint32_t queries = SharedAddress(stages_[query_stage].queries) % (1 << 18) / 16;
    const auto start = [&]<int kDims>() {
      BeginProduct();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto step = [&]<bool kAddsHere>(int dim) {
          IssueFromShared<Fp16, kTileRows, kAddsHere>(
              halves[half].at, Describe(rows, half * kGroupRows, dim), Describe(queries, 0, dim));
        };
        step.template operator()<kAdds>(0);
#pragma unroll
        for (int dim = 16; dim < kDims; dim += 16) step.template operator()<true>(dim);
        EndProduct();
      }
    };
    static_assert(2 * Rows::F::kDepthStep == kSlabDims);
    dims < kSlabDims ? start.template operator()<kSlabDims / 2>()
                     : start.template operator()<kSlabDims>();
  }

  alignas(128) Stage stages_[kStages];
  Ring<kStages> ring_;
};

}  // namespace jaxops
