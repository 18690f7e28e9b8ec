// Reads stored rows on the GPU, four values at a time, and sums exact distances between them.
#pragma once

#include "common/gpu/launch.cuh"
#include "ops/distances/stored_rows.h"

namespace jaxops::distances {

using Quartet = Vector<float, 4>;

// A plain reader takes only aligned rows of float32, and has no branches.
template <bool kPlain>
class QuartetReader {
 public:
  __device__ explicit QuartetReader(const StoredRows& rows)
      : storage_(rows.storage),
        dims_(rows.dims),
        is_aligned_(rows.is_aligned(4 * BytesOf(rows.storage))) {}

  // The values from `j` on, a multiple of 4, of each of the rows. Beyond the end there are zeros.
  template <int kRows>
  __device__ void Read(const char* const (&rows)[kRows], int j, Quartet (&to)[kRows]) const {
    if constexpr (kPlain) {
      ReadAligned(StoredAs<Storage::kFloat32>{}, rows, j, to);
    } else if (is_aligned_) {
      WithStorage(storage_, [&](auto as) { ReadAligned(as, rows, j, to); });
    } else {
      WithStorage(storage_, [&](auto as) {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) {
          to[i / 4].at[i % 4] = j + i % 4 < dims_ ? as.Read(rows[i / 4], j + i % 4) : 0;
        }
      });
    }
  }

 private:
  template <class As, int kRows>
  __device__ void ReadAligned(As as, const char* const (&rows)[kRows], int j,
                              Quartet (&to)[kRows]) const {
    using Bits = Vector<typename As::Bits, 4>;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Bits bits = j < dims_ ? reinterpret_cast<const Bits*>(rows[r])[j / 4] : Bits{};
#pragma unroll
      for (int i = 0; i < 4; ++i) to[r].at[i] = as.Decode(bits.at[i]);
    }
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

  template <int kRows>
  __device__ static void InverseNorms(const StoredRows& of, const char* const (&rows)[kRows],
                                      double (&scales)[kRows]) {
    const QuartetReader<kPlain> reader(of);
    double squares[kRows] = {};
#pragma unroll(kPlain ? 4 / kRows : 1)
    for (int j = 4 * rank(); j < of.dims; j += kStep) {
      Quartet values[kRows];
      reader.Read(rows, j, values);
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const double x = values[i / 4].at[i % 4];
        squares[i / 4] = fma(x, x, squares[i / 4]);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) scales[r] = InverseNorm(Sum(squares[r]), 1);
  }

  // The distance from a query to row rank() % kRows of `rows`. Under cosine, the queries and the
  // data both have scales or both lack them.
  template <int kRows>
  __device__ static float Distance(Metric metric, const StoredRows& queries, int64_t query,
                                   const StoredRows& data, const int32_t (&rows)[kRows]) {
    const char *const query_bytes[] = {queries[query].bytes}, *row_bytes[kRows];
    double query_scale[] = {1}, scales[kRows], sums[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) row_bytes[r] = data[rows[r]].bytes, scales[r] = 1;
    const auto sum_terms = [&](auto term) {
      const QuartetReader<kPlain> query_reader(queries), row_reader(data);
#pragma unroll(kPlain ? (kRows == 1 ? 4 : 2) : 1)
      for (int j = 4 * rank(); j < data.dims; j += kStep) {
        Quartet q[1], x[kRows];
        row_reader.Read(row_bytes, j, x), query_reader.Read(query_bytes, j, q);
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) {
          sums[i / 4] += term(q[0].at[i % 4], x[i / 4].at[i % 4], i / 4);
        }
      }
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
