// A float16 GEMM of tiles with mma.sync: (128, depth) x (128, depth)^T.
//
// A block of four warps multiplies one query tile by a series of data tiles. Each warp accumulates
// a quarter in registers. The tiles stream through a ring buffer in shared memory, one slab
// of 32 dimensions to a stage, and the pipeline keeps running from one data tile into the next. The
// caller supplies the epilogue.
#pragma once

#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"
#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

// What the rows of the accumulators stand for. With kData a warp has 64 x 64 of them, which reads
// the least shared memory. With kQueries it has 32 x 128, so a quad holds all of a query's
// products.
enum class RowsAre { kData, kQueries };

// A warp's dot products.
template <RowsAre kRows>
struct Accumulators {
  static constexpr int kWarpsAcross = kRows == RowsAre::kData ? 2 : 1;
  static constexpr int kColumns = kTileRows / kWarpsAcross, kFragments = 2 * kWarpsAcross;

  Fragment<kColumns> fragments[kFragments];

  __device__ static int first_row(int fragment) {
    return (threadIdx.x / kWarp / kWarpsAcross * kFragments + fragment) * kFragmentRows;
  }
  __device__ static int first_column() { return threadIdx.x / kWarp % kWarpsAcross * kColumns; }

  // Calls visit(product, row, column) for those of this thread.
  template <class Visit>
  __device__ void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      fragments[i].ForEach([&](float product, int thread_row, int column) {
        visit(product, first_row(i) + FragmentRow(thread_row),
              first_column() + FirstFragmentColumn() + column);
      });
    }
  }
};

template <RowsAre kRows>
class TileGemm {
 public:
  using Products = Accumulators<kRows>;
  using Element = Format<Platform::kGpu>::Element;

  static constexpr int kThreads = 4 * kWarp;
  static constexpr int kStages = 4;
  static constexpr int kStageDims = Format<Platform::kGpu>::kDepthStep;
  static constexpr int kSlabBytes = kTileRows * kStageDims * sizeof(Element);
  static constexpr int kStageBytes = 2 * kSlabBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  // Calls visit(t, products) for t in [0, tiles). Each thread copies one row of each operand.
  // `query` points to its query, and data_row(t) to its row of data tile t.
  template <class DataRow, class Visit>
  __device__ static void Run(void* shared, const Element* query, DataRow data_row, int tiles,
                             int depth, Visit visit) {
    const uint32_t ring = SharedAddress(shared);
    const int steps = depth / kStageDims;
    // If a stage always gets the same dimensions, it keeps its slab of the queries.
    const int query_copies = kStages % steps == 0 ? kStages / steps : tiles;

    int fetch_tile = 0, fetch_step = 0, fetch_stage = 0;
    const Element* fetch_data = data_row(0);
    const auto fetch = [&] {
      if (fetch_tile < tiles) {
        const uint32_t stage = ring + fetch_stage * kStageBytes;
        if (fetch_tile < query_copies) CopySlab(stage, query, fetch_step);
        CopySlab(stage + kSlabBytes, fetch_data, fetch_step);
        if (++fetch_step == steps) {
          fetch_step = 0;
          if (++fetch_tile < tiles) fetch_data = data_row(fetch_tile);
        }
      }
      CommitCopies();
      fetch_stage = (fetch_stage + 1) % kStages;
    };

    for (int i = 0; i < kStages - 1; ++i) fetch();
    AwaitStage();
    int stage = 0;
    Operands first, second;
    first.Load(ring, 0);
    for (int tile = 0; tile < tiles; ++tile) {
      Products products = {};
      for (int step = 0; step < steps; ++step) {
        // Each half of a stage is loaded while the half before it is multiplied.
        second.Load(ring + stage * kStageBytes, 1);
        fetch();
        first.MultiplyInto(products);
        AwaitStage();
        stage = (stage + 1) % kStages;
        first.Load(ring + stage * kStageBytes, 0);
        second.MultiplyInto(products);
      }
      visit(tile, products);
    }
  }

 private:
  static constexpr int kRowBytes = 16, kGroupBytes = kTileRows * kRowBytes;

  // A warp's rows and columns, for 16 dimensions.
  struct Operands {
    static constexpr int kRowSlab = kRows == RowsAre::kData ? kSlabBytes : 0;

    uint32_t rows[Products::kFragments][4], columns[Products::kColumns / 16][4];

    __device__ void Load(uint32_t stage, int half) {
      // The four 8 x 8 matrices of an ldmatrix advance first by row for the rows, and first by
      // dimension for the columns.
      const int lane = Lane();
      const uint32_t groups = stage + 2 * half * kGroupBytes;
      const uint32_t row =
          kRowSlab + lane / 16 * kGroupBytes + (Products::first_row(0) + lane % 16) * kRowBytes;
      const uint32_t column = kSlabBytes - kRowSlab + lane / 8 % 2 * kGroupBytes +
                              (Products::first_column() + lane / 16 * 8 + lane % 8) * kRowBytes;
#pragma unroll
      for (int i = 0; i < Products::kColumns / 16; ++i) {
        LoadMatrices(columns[i], groups + column + i * 16 * kRowBytes);
        if (i < Products::kFragments) LoadMatrices(rows[i], groups + row + i * 16 * kRowBytes);
      }
    }

    __device__ void MultiplyInto(Products& products) const {
#pragma unroll
      for (int i = 0; i < Products::kFragments; ++i) {
#pragma unroll
        for (int c = 0; c < Products::kColumns / 8; ++c) {
          MultiplyAdd<Fp16>(products.fragments[i].at + 4 * c, rows[i], &columns[c / 2][c % 2 * 2]);
        }
      }
    }
  };

  // A slab has the same layout in global and in shared memory.
  __device__ static void CopySlab(uint32_t to, const Element* row, int step) {
    const char* from = reinterpret_cast<const char*>(row) + int64_t{step} * kSlabBytes;
#pragma unroll
    for (int offset = 0; offset < kSlabBytes; offset += kGroupBytes) {
      CopyAsync(to + threadIdx.x * kRowBytes + offset, from + offset);
    }
  }

  // Waits for the oldest stage in flight. All warps have then also left the stage before it.
  __device__ static void AwaitStage() {
    AwaitCopies<kStages - 2>();
    __syncthreads();
  }
};

}  // namespace jaxops::knn
