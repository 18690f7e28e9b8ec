// The streaming screen on the CPU. A thread takes a few adjacent groups, and so reads runs of
// adjacent rows. It widens a run into the L1 cache and multiplies it by every query in float32.
//
// This file is compiled with fused multiply-adds, which the error bound allows for.
#include <algorithm>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/pair_cpu.h"
#include "ops/distances/stored_rows_cpu.h"
#include "ops/knn/screen/ranking_cpu.h"
#include "ops/knn/screen/streaming.h"

namespace jaxops::knn {
namespace {

using Bounds = StreamingBounds;

constexpr int kRun = 8, kRowsAtOnce = 4;

void PrepareQueries(const Cpu& cpu, const Streaming& pass) {
  const StoredRows& queries = pass.job.queries;
  ParallelFor(cpu, queries.count, GrainFor(queries.dims), [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      float* to = static_cast<float*>(pass.query_elements) + query * pass.plan.depth;
      const float* values = distances::AsFloats(queries[query], queries.dims, to);
      const double squares =
          distances::SumTerms(values, values, queries.dims, distances::Product{});
      const float scale = Bounds::QueryScale(squares);
      for (int64_t j = 0; j < pass.plan.depth; ++j) {
        to[j] = j < queries.dims && scale != 0 ? values[j] * scale : 0;
      }
      pass.query_squares[query] = squares, pass.high_keys[query] = pass.counts[query] = 0;
      pass.query_terms[query] = pass.bounds.OfQuery(squares, 0);
    }
  });
}

// The bounds of kRun adjacent groups.
class GroupBounds {
 public:
  explicit GroupBounds(const Streaming& pass)
      : pass_(pass), rows_(kRun * pass.plan.depth), kept_(pass.job.queries.count) {}

  template <int kBytes>
  void Compute(int64_t first_group) {
    for (Kept& kept : kept_) {
      std::ranges::fill(kept.lowest, Bounds::kExcluded),
          std::ranges::fill(kept.second, Bounds::kExcluded);
    }
    const int64_t queries = kept_.size();
    const int count = Min<int64_t>(kRun, pass_.plan.groups - first_group);
    for (int member = 0; member < pass_.plan.group_rows; ++member) {
      Load<kBytes>(pass_.row(first_group, member), count);
      for (int i = 0; i < count; ++i)
        pass_.norms[(first_group + i) * pass_.plan.group_rows + member] = norms_[i];
      constexpr int kQueries = kBytes == 64 ? 4 : 3;
      int64_t query = 0;
      for (; query + kQueries <= queries; query += kQueries) Bound<kBytes, kQueries>(query, member);
      for (; query < queries; ++query) Bound<kBytes, 1>(query, member);
    }
    for (int64_t query = 0; query < queries; ++query) {
      for (int i = 0; i < count; ++i) {
        pass_.lowest[query * pass_.plan.groups + first_group + i] = kept_[query].lowest[i];
        pass_.second[(first_group + i) * queries + query] = kept_[query].second[i];
      }
    }
  }

 private:
  struct Kept {
    float lowest[kRun], second[kRun];
  };

  template <int kBytes>
  void Load(int32_t first_row, int count) {
    using Vector = Simd<float, kBytes>;
    const StoredRows& data = pass_.job.data;
    for (int i = 0; i < kRun; ++i) {
      const bool is_active = i < count && pass_.is_active(first_row + i);
      float* const row = &rows_[i * pass_.plan.depth];
      Vector sums[4] = {};
      if (is_active) {
        // This row's place in the next run.
        const uintptr_t next =
            uintptr_t(data[first_row + i].bytes) + pass_.plan.groups * data.row_bytes();
        for (int64_t at = 0; at < data.row_bytes(); at += kLineBytes) {
          __builtin_prefetch(reinterpret_cast<const void*>(next + at), 0, 2);
        }
        distances::AsFloats(data[first_row + i], data.dims, row);
        const Vector* values = reinterpret_cast<const Vector*>(row);
        for (int64_t j = 0; j < pass_.plan.depth * int{sizeof(float)} / kBytes; j += 4) {
          for (int s = 0; s < 4; ++s) sums[s] += values[j + s] * values[j + s];
        }
      }
      const float squares = SumOfLanes<float, kBytes>(sums[0] + sums[1] + (sums[2] + sums[3]));
      const bool is_zero =
          is_active && squares == 0 && std::all_of(row, row + data.dims, std::logical_not{});
      const Bounds::RowTerms terms = pass_.bounds.OfRow(squares, is_zero, is_active);
      slopes_[i] = terms.slope, norms_[i] = terms.norm, biases_[i] = terms.bias;
    }
  }

  template <int kBytes, int kQueries>
  void Bound(int64_t first_query, int member) {
    using Vector = Simd<float, kBytes>;
    const int64_t depth = pass_.plan.depth, dims = pass_.job.data.dims;
    const float* queries = static_cast<const float*>(pass_.query_elements) + first_query * depth;
    float products[kQueries][kRun];
    for (int first = 0; first < kRun; first += kRowsAtOnce) {
      const float* rows = &rows_[first * depth];
      Vector sums[kQueries * kRowsAtOnce] = {};
      for (int64_t j = 0; j < dims; j += kBytes / sizeof(float)) {
#pragma GCC unroll 16
        for (int i = 0; i < kQueries * kRowsAtOnce; ++i) {
          sums[i] += *reinterpret_cast<const Vector*>(queries + i % kQueries * depth + j) *
                     *reinterpret_cast<const Vector*>(rows + i / kQueries * depth + j);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kQueries * kRowsAtOnce; ++i) {
        products[i % kQueries][first + i / kQueries] = SumOfLanes<float, kBytes>(sums[i]);
      }
    }
    for (int q = 0; q < kQueries; ++q) {
      Kept& kept = kept_[first_query + q];
      const Bounds::QueryTerms terms = pass_.query_terms[first_query + q];
#pragma omp simd
      for (int i = 0; i < kRun; ++i) {
        const float low =
            Bounds::Low(products[q][i], {slopes_[i], norms_[i], biases_[i]}, terms, member);
        kept.second[i] = Min(kept.second[i], Max(kept.lowest[i], low));
        kept.lowest[i] = Min(kept.lowest[i], low);
      }
    }
  }

  const Streaming& pass_;
  LineVector<float> rows_;
  std::vector<Kept> kept_;
  float slopes_[kRun], norms_[kRun], biases_[kRun];
};

void Answer(const Streaming& pass, int64_t query, CpuRanking& ranking) {
  ranking.Begin(query);
  const double squares = pass.query_squares[query];
  const float limit = pass.Threshold(query);
  for (int64_t group = 0; group < pass.plan.groups; ++group) {
    const float low = pass.lowest[query * pass.plan.groups + group];
    const Streaming::Members members = pass.Passing(query, group, low, limit);
    for (int member = members.begin; member < members.end; ++member) {
      const int32_t row = pass.row(group, member);
      if (RankedEntry::Of(pass.bounds.Floor(squares, low), row) >= ranking.threshold()) break;
      if (pass.is_active(row)) ranking.Add(row);
    }
  }
  ranking.Write();
}

}  // namespace

void BoundGroups(const Cpu& cpu, const Streaming& pass) {
  PrepareQueries(cpu, pass);
  const int64_t cost = kRun * pass.plan.group_rows * pass.plan.depth * pass.job.queries.count;
  ParallelFor(cpu, CeilDiv(pass.plan.groups, kRun), GrainFor(cost / 64),
              [&](int64_t begin, int64_t end) {
                GroupBounds bounds(pass);
                WithSimd([&](auto bytes) {
                  for (int64_t run = begin; run < end; ++run) bounds.Compute<bytes()>(run * kRun);
                });
              });
}

void RankGroups(const Cpu& cpu, const Streaming& pass) {
  ParallelFor(cpu, pass.job.queries.count, 1, [&](int64_t query, int64_t) {
    if (pass.counts[query] == Streaming::kAnswered) return;
    CpuRanking ranking(pass.job);
    Answer(pass, query, ranking);
  });
}

}  // namespace jaxops::knn
