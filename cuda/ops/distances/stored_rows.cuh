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

  // to[i][r] gets the values of rows[r] from dim_of(i) on, a multiple of 4, with zeros beyond the
  // end. Read many at once: the loads of two calls do not overlap, because of the branches.
  template <int kSteps, int kRows, class DimOf>
  __device__ void Read(const char* const (&rows)[kRows], DimOf dim_of,
                       Quartet (&to)[kSteps][kRows]) const {
    const auto read_aligned = [&](auto as) {
      using Bits = decltype(as)::Bits;
      using Words = Vector<uint32_t, sizeof(Bits)>;
      constexpr int kPerWord = 4 / sizeof(Bits);
      Words words[kSteps * kRows] = {};
#pragma unroll
      for (int i = 0; i < kSteps * kRows; ++i) {
        const unsigned j = dim_of(i / kRows);
        if (j < dims_)
          words[i] = LoadGlobal(reinterpret_cast<const Words*>(rows[i % kRows]) + j / 4);
      }
#pragma unroll
      for (int e = 0; e < 4 * kSteps * kRows; ++e) {
        const int i = e / 4, value = e % 4;
        to[i / kRows][i % kRows].at[value] =
            as.Decode(words[i].at[value / kPerWord] >> value % kPerWord * 8 * sizeof(Bits));
      }
    };
    if (kPlain) return read_aligned(StoredAs<Storage::kFloat32>{});
    if (is_aligned_) return WithStorage(storage_, read_aligned);
    Gather(rows, dim_of, to);
  }

 private:
  template <class Words>
  __device__ static Words LoadGlobal(const Words* from) {
    using Builtin = std::conditional_t<sizeof(Words) == 16, uint4,
                                       std::conditional_t<sizeof(Words) == 8, uint2, uint32_t>>;
    return BitCast<Words>(__ldg(reinterpret_cast<const Builtin*>(from)));
  }

  template <int kSteps, int kRows, class DimOf>
  __device__ void Gather(const char* const (&rows)[kRows], DimOf dim_of,
                         Quartet (&to)[kSteps][kRows]) const {
    const auto for_each = [&](auto body) {
#pragma unroll
      for (int e = 0; e < 4 * kSteps * kRows; ++e) {
        body(to[e / 4 / kRows][e / 4 % kRows].at[e % 4], rows[e / 4 % kRows],
             dim_of(e / 4 / kRows) + e % 4);
      }
    };
    const auto load = [&]<class Bits>(Bits) {
      for_each([&](float& value, const char* row, unsigned j) {
        value = __uint_as_float(j < dims_ ? __ldg(reinterpret_cast<const Bits*>(row) + j) : 0);
      });
    };
    BytesOf(storage_) == 4   ? load(uint32_t{})
    : BytesOf(storage_) == 2 ? load(uint16_t{})
                             : load(uint8_t{});
    WithStorage(storage_, [&](auto as) {
      for_each(
          [&](float& value, const char*, unsigned) { value = as.Decode(__float_as_uint(value)); });
    });
  }

  Storage storage_;
  unsigned dims_;
  bool is_aligned_;
};

JAXOPS_HD inline bool IsPlain(const StoredRows& rows) {
  return rows.storage == Storage::kFloat32 && rows.is_aligned(sizeof(Quartet));
}

// Neighbouring lanes that work through rows together. All of them must make each call.
template <bool kPlain, int kCount = 8>
struct RowLanes {
  static constexpr int kLanes = kCount, kStep = 4 * kLanes;

  __device__ static int rank() { return Lane() % kLanes; }

  __device__ static double Sum(double value) {
    return GroupSum(value, kLanes, LowBits(kLanes) << (Lane() - rank()));
  }

  // Calls visit(the query's value, a row's value, the row's number) for each of the lane's
  // dimensions.
  template <bool kHasQuery, int kRows, class Visit>
  __device__ static void ForEachQuartet(const StoredRows& queries, const char* query,
                                        const StoredRows& data, const char* const (&rows)[kRows],
                                        Visit visit) {
    constexpr int kAtOnce = kRows > 1 ? 2 : 4;
    const QuartetReader<kPlain> query_reader(queries), row_reader(data);
#pragma unroll 1
    for (int j = 4 * rank(); j < data.dims; j += kAtOnce * kStep) {
      const auto dim_of = [&](int i) { return j + i * kStep; };
      Quartet q[kAtOnce][1] = {}, x[kAtOnce][kRows];
      row_reader.Read(rows, dim_of, x);
      if constexpr (kHasQuery) query_reader.Read({query}, dim_of, q);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i > 0 && dim_of(i) >= data.dims) break;
#pragma unroll
        for (int e = 0; e < 4 * kRows; ++e) visit(q[i][0].at[e % 4], x[i][e / 4].at[e % 4], e / 4);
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

  // Brings a whole row into the L2 cache, so that DRAM's latency is paid only once.
  __device__ static void Prefetch(const StoredRows& of, const char* row) {
    constexpr int kLineBytes = 128;
    for (int at = rank() * kLineBytes; at < of.row_bytes(); at += kLanes * kLineBytes)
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
    if (!kPlain) Prefetch(queries, query_bytes[0]);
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
