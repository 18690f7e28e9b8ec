// The filter on the CPU. A thread owns a pair of tiles at a time. It multiplies a few queries by
// two vectors of rows in registers, and looks at single pairs only where one of the block passes.
//
// This file is compiled with fused multiply-adds, which the error bound allows for.
#include "common/simd.h"
#include "common/threads.h"
#include "ops/knn/filter.h"

namespace jaxops {
namespace {

constexpr int kPanelRows = Format<Platform::kCpu>::kPanelRows;

template <int kBytes>
struct Block {
  static constexpr int kLanes = kBytes / sizeof(float);
  static constexpr int kQueries = kBytes == 64 ? 8 : 4;  // Half of the registers hold sums.
  static constexpr int kRows = 2 * kLanes;
  typedef float Vector __attribute__((vector_size(kBytes), aligned(4), may_alias));

  alignas(kBytes) float products[kQueries][kRows];

  void Multiply(const float* queries, const float* rows, int64_t depth) {
    Vector sums[kQueries][2] = {};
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
};

template <int kBytes>
void FilterTile(const CpuFilter& filter, int query_tile, int offset) {
  using B = Block<kBytes>;
  const bool mirrored = filter.schedule.mirrored(offset);
  const int first_query = query_tile * kTileRows;
  const int first_row = filter.schedule.data_tile(query_tile, offset) * kTileRows;
  for (int row = first_row; row < first_row + kTileRows; row += B::kRows) {
    float biases[B::kRows], thresholds[B::kRows];
    for (int r = 0; r < B::kRows; ++r) {
      biases[r] = filter.data.gates[row + r].bias;
      thresholds[r] = mirrored ? filter.data.gates[row + r].threshold : -kInfinity<float>;
    }
    for (int query = first_query; query < first_query + kTileRows; query += B::kQueries) {
      B block;
      block.Multiply(filter.queries.at(query, 0), filter.data.at(row, 0), filter.data.depth);
      // For each row, a bit for each query that it passes with.
      uint32_t hits[B::kRows] = {}, any = 0;
      for (int i = 0; i < B::kQueries; ++i) {
        const Gate q = filter.queries.gates[query + i];
#pragma omp simd
        for (int r = 0; r < B::kRows; ++r) {
          const float product = block.products[i][r];
          const bool passes =
              (biases[r] - product <= q.threshold) | (q.bias - product <= thresholds[r]);
          hits[r] |= passes ? 1u << i : 0;
        }
      }
#pragma omp simd reduction(| : any)
      for (int r = 0; r < B::kRows; ++r) any |= (hits[r] != 0) << r;
      for (; any != 0; any &= any - 1) {
        const int r = std::countr_zero(any);
        for (uint32_t bits = hits[r]; bits != 0; bits &= bits - 1) {
          const int i = std::countr_zero(bits);
          filter.Offer(query + i, row + r, block.products[i][r], mirrored);
        }
      }
    }
  }
}

}  // namespace

void FilterRound(const Cpu& cpu, const CpuFilter& filter, Round round) {
  constexpr int64_t kTilesPerTask = 8;
  const int64_t offsets = round.end - round.begin;
  ParallelFor(cpu, filter.schedule.query_tiles * offsets, kTilesPerTask,
              [&](int64_t begin, int64_t end) {
                WithSimd([&](auto bytes) {
                  for (int64_t tile = begin; tile < end; ++tile) {
                    FilterTile<bytes()>(filter, tile / offsets, round.begin + tile % offsets);
                  }
                });
              });
}

}  // namespace jaxops
