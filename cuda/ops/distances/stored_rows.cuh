// Reads stored rows on the GPU, four values at a time, and sums exact distances between them.
#pragma once

#include "common/gpu/launch.cuh"
#include "ops/distances/stored_rows.h"

namespace jaxops::distances {

using Quartet = Vector<float, 4>;

// Loading is separate from decoding, whose branches would keep later loads from starting. A plain
// reader takes only aligned rows of float32, and has no branches.
template <bool kPlain>
class QuartetReader {
 public:
  __device__ explicit QuartetReader(const StoredRows& rows)
      : storage_(rows.storage),
        dims_(rows.dims),
        is_aligned_(rows.is_aligned(4 * BytesOf(rows.storage))) {}

  // Starts to load the values from `j` on, a multiple of 4, of each of the rows. Beyond the end
  // there are zeros.
  template <int kRows>
  __device__ void Load(const char* const (&rows)[kRows], int j, Quartet (&to)[kRows]) const {
    if (!kPlain && !is_aligned_) return Gather(rows, j, to);
    const int bytes = j >= dims_ ? 0 : kPlain ? 4 : BytesOf(storage_);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float* const words = to[r].at;
      to[r] = {};
      if (bytes == 4)
        to[r] = BitCast<Quartet>(__ldg(reinterpret_cast<const float4*>(rows[r]) + j / 4));
      if (bytes == 1) words[0] = __ldg(reinterpret_cast<const float*>(rows[r]) + j / 4);
      if (bytes != 2) continue;
      const float2 two = __ldg(reinterpret_cast<const float2*>(rows[r]) + j / 4);
      words[0] = two.x, words[1] = two.y;
    }
  }

  template <int kRows>
  __device__ void Decode(Quartet (&quartets)[kRows]) const {
    if (kPlain || !is_aligned_) return;
    WithStorage(storage_, [&](auto as) {
      using Bits = decltype(as)::Bits;
#pragma unroll
      for (Quartet& quartet : quartets) {
        const Quartet words = quartet;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          constexpr int kPerWord = 4 / sizeof(Bits);
          quartet.at[i] =
              as.Decode(__float_as_uint(words.at[i / kPerWord]) >> i % kPerWord * 8 * sizeof(Bits));
        }
      }
    });
  }

  template <int kRows>
  __device__ void Read(const char* const (&rows)[kRows], int j, Quartet (&to)[kRows]) const {
    Load(rows, j, to), Decode(to);
  }

 private:
  template <int kRows>
  __device__ void Gather(const char* const (&rows)[kRows], int j, Quartet (&to)[kRows]) const {
    WithStorage(storage_, [&](auto as) {
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        to[i / 4].at[i % 4] = j + i % 4 < dims_ ? as.Read(rows[i / 4], j + i % 4) : 0;
      }
    });
  }

  Storage storage_;
  int dims_;
  bool is_aligned_;
};

JAXOPS_HD inline bool IsPlain(const StoredRows& rows) {
  return rows.storage == Storage::kFloat32 && rows.is_aligned(sizeof(Quartet));
}

// Eight neighbouring lanes that work through rows together. All of them must make each call.
template <bool kPlain>
struct RowLanes {
  static constexpr int kLanes = 8, kStep = 4 * kLanes;

  __device__ static int rank() { return Lane() % kLanes; }

  __device__ static double Sum(double value) {
    return GroupSum(value, kLanes, LowBits(kLanes) << (Lane() - rank()));
  }

  // Calls visit(the query's value, a row's value, the row's number) for each of the lane's
  // dimensions. The loads run ahead of the arithmetic.
  template <bool kHasQuery, int kRows, class Visit>
  __device__ static void ForEachQuartet(const StoredRows& queries, const char* query,
                                        const StoredRows& data, const char* const (&rows)[kRows],
                                        Visit visit) {
    constexpr int kAtOnce = kRows > 1 ? 1 : kPlain ? 4 : 2;
    const QuartetReader<kPlain> query_reader(queries), row_reader(data);
    Quartet next_q[kAtOnce][1] = {}, next_x[kAtOnce][kRows];
    const auto load = [&](int i, int j) {
      row_reader.Load(rows, j + i * kStep, next_x[i]);
      if constexpr (kHasQuery) query_reader.Load({query}, j + i * kStep, next_q[i]);
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) load(i, 4 * rank());
#pragma unroll 1
    for (int j = 4 * rank(); j < data.dims; j += kAtOnce * kStep) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Quartet q[] = {next_q[i][0]}, x[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) x[r] = next_x[i][r];
        load(i, j + kAtOnce * kStep);
        row_reader.Decode(x);
        if constexpr (kHasQuery) query_reader.Decode(q);
#pragma unroll
        for (int e = 0; e < 4 * kRows; ++e) visit(q[0].at[e % 4], x[e / 4].at[e % 4], e / 4);
      }
    }
  }

  template <int kRows>
  __device__ static void InverseNorms(const StoredRows& of, const char* const (&rows)[kRows],
                                      double (&scales)[kRows]) {
    double squares[kRows] = {};
    ForEachQuartet<false>(of, nullptr, of, rows,
                          [&](double, double x, int r) { squares[r] = fma(x, x, squares[r]); });
#pragma unroll
    for (int r = 0; r < kRows; ++r) scales[r] = InverseNorm(Sum(squares[r]), 1);
  }

  // Brings a long row into the L2 cache at once, since a step ahead does not cover DRAM's latency.
  __device__ static void Prefetch(const StoredRows& of, const char* row) {
    constexpr int kLineBytes = 128;
    for (int at = (rank() + 2) * kLineBytes; at < of.row_bytes(); at += kLanes * kLineBytes)
      PrefetchToL2(row + at);
  }

  // The distance from a query to row rank() % kRows of `rows`. Under cosine, the queries and the
  // data both have scales or both lack them.
  template <class Index, int kRows>
  __device__ static float Distance(Metric metric, const StoredRows& queries, int64_t query,
                                   const StoredRows& data, const Index (&rows)[kRows]) {
    const char *const query_bytes[] = {queries[query].bytes}, *row_bytes[kRows];
    double query_scale[] = {1}, scales[kRows], sums[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      row_bytes[r] = data[rows[r]].bytes, scales[r] = 1;
      if (!kPlain) Prefetch(data, row_bytes[r]);
    }
    const auto sum_terms = [&](auto term) {
      ForEachQuartet<true>(queries, query_bytes[0], data, row_bytes,
                           [&](double q, double x, int r) { sums[r] += term(q, x, r); });
    };
    if (NormalizesRows(metric)) {
      if (data.scales) {
        query_scale[0] = queries.scales[query];
#pragma unroll
        for (int r = 0; r < kRows; ++r) scales[r] = data.scales[rows[r]];
      } else {
        InverseNorms(queries, query_bytes, query_scale), InverseNorms(data, row_bytes, scales);
      }
      sum_terms([&](double q, double x, int r) {
        return SquaredDifference{}(__dmul_rn(q, query_scale[0]), __dmul_rn(x, scales[r]));
      });
    } else {
      WithTerm(metric,
               [&](auto term) { sum_terms([&](double q, double x, int) { return term(q, x); }); });
    }
    double sum = 0, scale = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const double total = Sum(sums[r]);
      if (rank() % kRows == r) sum = total, scale = scales[r];
    }
    return Finish(metric, sum, query_scale[0], scale);
  }
};

}  // namespace jaxops::distances
