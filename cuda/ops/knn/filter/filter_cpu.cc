// The filter on the CPU: a float32 GEMM with the test as its epilogue. A thread takes a pair of
// tiles at a time. Its microkernel multiplies a few queries by two vectors of rows in registers,
// and examines single pairs only if one of them passes.
//
// This file is compiled with fused multiply-adds, which the error bound allows for.
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/knn/filter/filter.h"

namespace jaxops::knn {
namespace {

constexpr int kPanelRows = Format<Platform::kCpu>::kPanelRows;

template <int kBytes>
struct Block {
  static constexpr int kLanes = kBytes / sizeof(float);
  static constexpr int kQueries = kBytes == 64 ? 8 : 4;  // Half of the registers hold sums.
  static constexpr int kRows = 2 * kLanes;
  using Vector = Simd<float, kBytes>;
  using Bits = Simd<int32_t, kBytes>;

  struct RowStates {
    float biases[kRows], thresholds[kRows];

    RowStates(const RowState* states, bool mirrored) {
      for (int r = 0; r < kRows; ++r) {
        biases[r] = states[r].bias;
        thresholds[r] = mirrored ? states[r].threshold : -kInfinity<float>;
      }
    }
  };

  alignas(kBytes) float products[kQueries][kRows];

  // Multiplies `depth` dimensions, and adds the earlier products if it `continues`.
  void Multiply(const float* queries, const float* rows, int64_t depth, bool continues = false) {
    Vector sums[kQueries][2];
#pragma GCC unroll 8
    for (int i = 0; i < kQueries; ++i) {
      sums[i][0] = continues ? reinterpret_cast<Vector*>(products[i])[0] : Vector{};
      sums[i][1] = continues ? reinterpret_cast<Vector*>(products[i])[1] : Vector{};
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < depth; ++j, queries += kPanelRows, rows += kPanelRows) {
      const Vector* x = reinterpret_cast<const Vector*>(rows);
#pragma GCC unroll 8
      for (int i = 0; i < kQueries; ++i) {
        sums[i][0] += queries[i] * x[0];
        sums[i][1] += queries[i] * x[1];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kQueries; ++i) {
      reinterpret_cast<Vector*>(products[i])[0] = sums[i][0];
      reinterpret_cast<Vector*>(products[i])[1] = sums[i][1];
    }
  }

  // Calls visit(query, row) for each pair that passes in either direction.
  template <class Visit>
  void Test(const RowState* queries, const RowStates& rows, Visit visit) const {
    Bits passing = {};  // In each lane, a bit for each query and vector.
#pragma GCC unroll 16
    for (int bit = 0; bit < 2 * kQueries; ++bit) {
      const RowState q = queries[bit / 2];
      const auto load = [&](const float* row) -> const Vector* {
        return reinterpret_cast<const Vector*>(row) + bit % 2;
      };
      const Vector product = *load(products[bit / 2]);
      // GCC would scalarize two comparisons of AVX-512 vectors.
      const Vector forward = *load(rows.biases) - product - q.threshold;
      const Vector backward = q.bias - product - *load(rows.thresholds);
      passing |= (backward < forward ? backward : forward) <= 0 ? Bits{} + (1 << bit) : Bits{};
    }
    uint64_t pairs[kLanes / 2];
    memcpy(pairs, &passing, sizeof pairs);
    uint32_t left = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) left |= (pairs[i] != 0) << i;
    for (; left != 0; left &= left - 1) {
      const int i = std::countr_zero(left);
      for (uint64_t bits = pairs[i]; bits != 0; bits &= bits - 1) {
        const int bit = std::countr_zero(bits);
        visit(bit % 32 / 2, bit % 2 * kLanes + 2 * i + bit / 32);
      }
    }
  }
};

// Adds the pair to the list of each of its two rows whose threshold it passes.
void Offer(const CpuFilter& filter, int32_t query, int32_t row, float product, bool mirrored) {
  const auto offer = [&](int32_t searcher, float threshold, Candidate candidate) {
    if (candidate.low <= threshold)
      filter.Store(searcher, AtomicAdd(filter.counts[searcher], 1), candidate);
  };
  if (!filter.AreDistinct(query, row)) return;
  const RowState q = filter.queries.states[query], x = filter.data.states[row];
  offer(query, q.threshold, {x.bias - product, row});
  if (mirrored) offer(row, x.threshold, {q.bias - product, query});
}

template <int kBytes>
void FilterTile(const CpuFilter& filter, int query_tile, TilePair tile_pair) {
  using B = Block<kBytes>;
  // The blocks of a panel take turns with a slice of the dimensions, which stays in the L1 cache.
  constexpr int kBlocks = kPanelRows / B::kQueries;
  constexpr int64_t kSliceDims = 96;
  const int64_t depth = filter.data.depth;
  const int first_query = query_tile * kTileRows, first_row = tile_pair.data_tile * kTileRows;
  for (int row = first_row; row < first_row + kTileRows; row += B::kRows) {
    const typename B::RowStates states(filter.data.states + row, tile_pair.mirrored);
    for (int panel = first_query; panel < first_query + kTileRows; panel += kPanelRows) {
      B blocks[kBlocks];
      for (int64_t j = 0; j < depth; j += kSliceDims) {
        for (int b = 0; b < kBlocks; ++b) {
          blocks[b].Multiply(filter.queries.at(panel + b * B::kQueries, j), filter.data.at(row, j),
                             Min(depth - j, kSliceDims), j > 0);
        }
      }
      for (int b = 0; b < kBlocks; ++b) {
        const int query = panel + b * B::kQueries;
        blocks[b].Test(filter.queries.states + query, states, [&](int i, int r) {
          Offer(filter, query + i, row + r, blocks[b].products[i][r], tile_pair.mirrored);
        });
      }
    }
  }
}

template <int kBytes>
void MultiplyTile(const CentreProducts<Platform::kCpu>& job, int64_t tile) {
  using B = Block<kBytes>;
  for (int row = 0; row < kTileRows; row += B::kRows) {
    for (int group = 0; group < job.groups; group += B::kQueries) {
      B block;
      block.Multiply(job.centres.at(group, 0),
                     job.rows.at((job.first_tile + tile) * kTileRows + row, 0), job.rows.depth);
      for (int i = 0; i < Min(B::kQueries, job.groups - group); ++i) {
        for (int r = 0; r < B::kRows; ++r) job.at(tile, row + r, group + i) = block.products[i][r];
      }
    }
  }
}

}  // namespace

void FilterRound(const Cpu& cpu, const CpuFilter& filter, Round round) {
  constexpr int kSegmentLength = 16;
  if (!filter.condition.holds()) return;
  const int64_t segments = CeilDiv(round.end - round.begin, kSegmentLength);
  ParallelFor(cpu, filter.schedule.query_tiles * segments, 1, [&](int64_t task, int64_t) {
    const TileSchedule tile_schedule(filter.schedule, filter.pruning, round, task / segments);
    const int first = round.begin + task % segments * kSegmentLength;
    for (int offset = first; offset < Min(first + kSegmentLength, round.end); ++offset) {
      const TilePair tile_pair = tile_schedule[offset];
      if (tile_pair.data_tile < 0) continue;
      filter.pruning.CountVisited(1);
      WithSimd(
          [&](auto bytes) { FilterTile<bytes()>(filter, tile_schedule.query_tile(), tile_pair); });
    }
  });
}

void Multiply(const Cpu& cpu, const CentreProducts<Platform::kCpu>& products) {
  if (!products.condition.holds()) return;
  ParallelFor(cpu, products.tiles, 1, [&](int64_t tile, int64_t) {
    WithSimd([&](auto bytes) { MultiplyTile<bytes()>(products, tile); });
  });
}

}  // namespace jaxops::knn
