// Counts on the CPU. A task takes a tile of listed queries, transposed so that each has a SIMD
// lane, and passes a chunk of the rows by them.
#include <algorithm>
#include <vector>

#include "common/atomics.h"
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/knn/radius/count_scan.h"

namespace jaxops::knn {
namespace {

constexpr int kTileQueries = 16, kTileRows = 4;
constexpr int64_t kChunkRows = 2048;

using Folds = double[kTileRows][kTileQueries];

// `queries` is (dims, kTileQueries). Beyond `end`, the last row is repeated.
template <class T, class Term, class Combine>
void FoldTile(const double* queries, const Points<T>& data, int64_t first, int64_t end, Term term,
              Combine combine, Folds& out) {
  Point<T> rows[kTileRows];
  for (int r = 0; r < kTileRows; ++r) rows[r] = data[Min(first + r, end - 1)];
  Folds folds = {};
  for (int64_t j = 0; j < data.dims; ++j, queries += kTileQueries) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
      const double x = rows[r][j];
#pragma omp simd simdlen(kTileQueries)
      for (int q = 0; q < kTileQueries; ++q)
        folds[r][q] = combine(folds[r][q], term(queries[q], x));
    }
  }
  memcpy(out, folds, sizeof folds);
}

template <class T>
void CountChunk(const CountScan<T>& scan, int64_t first_listed, int64_t first_row) {
  const ListedQuery* listed = scan.listed + first_listed;
  const int query_count = Min<int64_t>(*scan.lengths - first_listed, kTileQueries);
  std::vector<double> queries(scan.data.dims * kTileQueries);
  for (int q = 0; q < query_count; ++q) {
    const Point<T> query = scan.queries[listed[q].query];
    for (int64_t j = 0; j < scan.data.dims; ++j) queries[j * kTileQueries + q] = query[j];
  }
  int32_t counts[kTileQueries] = {};
  const int64_t end = Min(first_row + kChunkRows, scan.data.count);
  WithSimd([&](auto) {
    for (int64_t first = first_row; first < end; first += kTileRows) {
      Folds folds;
      scan.metric.WithFold([&](auto term, auto combine) {
        FoldTile(queries.data(), scan.data, first, end, term, combine, folds);
      });
      for (int64_t row = first; row < Min(first + kTileRows, end); ++row) {
        for (int q = 0; q < query_count; ++q) {
          counts[q] += scan.IsWithin(listed[q], row, folds[row - first][q]);
        }
      }
    }
  });
  for (int q = 0; q < query_count; ++q) AtomicAdd(scan.counts[listed[q].query], counts[q]);
}

}  // namespace

template <class T>
void CountByScan(const Cpu& cpu, const CountScan<T>& scan) {
  const int64_t longest = *std::max_element(scan.lengths, scan.lengths + scan.batch);
  const int64_t tiles = CeilDiv(longest, kTileQueries),
                chunks = CeilDiv(scan.data.count, kChunkRows);
  const int64_t cost = kTileQueries * Min(scan.data.count, kChunkRows) * scan.data.dims;
  ParallelFor(cpu, scan.batch * chunks * tiles, GrainFor(cost), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const CountScan<T> one = scan.of(task / (chunks * tiles));
      const int64_t first_listed = task % tiles * kTileQueries;
      if (first_listed < *one.lengths)
        CountChunk(one, first_listed, task / tiles % chunks * kChunkRows);
    }
  });
}

template void CountByScan(const Cpu&, const CountScan<float>&);
template void CountByScan(const Cpu&, const CountScan<double>&);

}  // namespace jaxops::knn
