// The filter on the CPU: a float32 GEMM with the test as its epilogue. A thread takes a pair of
// tiles at a time. Its microkernel multiplies a few queries by two vectors of rows in registers,
// and examines single pairs only if one of them passes.
//
// This file is compiled with fused multiply-adds, which the error bound allows for.
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/stored_rows_cpu.h"
#include "ops/knn/filter/microkernel_cpu.h"

namespace jaxops::knn {
namespace {

template <int kBytes>
struct Block : ProductBlock<kBytes> {
  using Base = ProductBlock<kBytes>;
  using Base::kLanes, Base::kQueries, Base::kRows, Base::products;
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

  void Saturate() {
    const Vector lowest = Vector{} - Differences::kSaturated;
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kQueries; ++i) {
      Vector& sums = reinterpret_cast<Vector*>(products[i / 2])[i % 2];
      sums = sums > lowest ? sums : lowest;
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

// `queries` and `rows` point to the panels of the two tiles.
template <int kBytes, TermKind kTerm>
void FilterTile(const CpuFilter& filter, int query_tile, TilePair tile_pair, const float* queries,
                const float* rows, int64_t depth) {
  using B = Block<kBytes>;
  const int first_query = query_tile * kTileRows, first_row = tile_pair.data_tile * kTileRows;
  for (int offset = 0; offset < kTileRows; offset += B::kRows) {
    const int row = first_row + offset;
    const typename B::RowStates states(filter.data.states + row, tile_pair.mirrored);
    for (int panel = 0; panel < kTileRows; panel += kPanelRows) {
      B blocks[B::kPerPanel];
      MultiplyPanel<kTerm>(blocks, queries + panel * depth,
                           rows + offset / kPanelRows * kPanelRows * depth + offset % kPanelRows,
                           depth);
      for (int b = 0; b < B::kPerPanel; ++b) {
        const int query = first_query + panel + b * B::kQueries;
        if (kTerm != TermKind::kProduct) blocks[b].Saturate();
        blocks[b].Test(filter.queries.states + query, states, [&](int i, int r) {
          Offer(filter, query + i, row + r, blocks[b].products[i][r], tile_pair.mirrored);
        });
      }
    }
  }
}

// A tile of the original rows, scaled and laid out in panels, for sums of differences.
class GatheredTile {
 public:
  const float* Gather(const Differences& differences, const distances::StoredRows& rows,
                      const int32_t* row_indices) {
    if (row_indices == gathered_) return panels_.data();
    gathered_ = row_indices;
    panels_.resize(kTileRows * rows.dims), buffer_.resize(rows.dims);
    for (int i = 0; i < kTileRows; ++i) {
      const distances::StoredRow row = rows[Max(row_indices[i], 0)];
      __builtin_prefetch(rows[Max(row_indices[(i + 2) % kTileRows], 0)].bytes);
      const float *values = distances::AsFloats(row, rows.dims, buffer_.data()),
                  factor = differences.Factor(row);
      float* to = &panels_[i / kPanelRows * kPanelRows * rows.dims + i % kPanelRows];
      for (int64_t j = 0; j < rows.dims; ++j) to[j * kPanelRows] = values[j] * factor;
    }
    return panels_.data();
  }

 private:
  const int32_t* gathered_ = nullptr;
  LineVector<float> panels_, buffer_;
};

class TilePairs {
 public:
  void Filter(const CpuFilter& filter, int query_tile, TilePair pair) {
    const int64_t query = query_tile * kTileRows, row = pair.data_tile * kTileRows;
    const auto run = [&]<TermKind kTerm>(const float* queries, const float* rows, int64_t depth) {
      WithSimd([&](auto bytes) {
        FilterTile<bytes(), kTerm>(filter, query_tile, pair, queries, rows, depth);
      });
    };
    if (!filter.sums_differences()) {
      return run.operator()<TermKind::kProduct>(filter.queries.at(query, 0), filter.data.at(row, 0),
                                                filter.data.depth);
    }
    const Differences& of = filter.differences;
    const float* queries = queries_.Gather(of, of.queries, filter.queries.row_indices + query);
    const float* rows = rows_.Gather(of, of.data, filter.data.row_indices + row);
    of.is_absolute ? run.operator()<TermKind::kAbsoluteDifference>(queries, rows, of.data.dims)
                   : run.operator()<TermKind::kSquaredDifference>(queries, rows, of.data.dims);
  }

 private:
  GatheredTile queries_, rows_;
};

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
    TilePairs tile_pairs;
    for (int offset = first; offset < Min(first + kSegmentLength, round.end); ++offset) {
      const TilePair tile_pair = tile_schedule[offset];
      if (tile_pair.data_tile < 0) continue;
      filter.pruning.CountVisited(1);
      tile_pairs.Filter(filter, tile_schedule.query_tile(), tile_pair);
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
