// Distances on the CPU. A thread owns a panel of data rows. It widens and transposes the panel
// once, so that a vector holds one dimension of several rows, and runs the queries past it.
#include <vector>

#include "common/simd.h"
#include "common/threads.h"
#include "ops/distances/distances.h"
#include "ops/distances/pair_cpu.h"

namespace jaxops {
namespace {

constexpr int64_t kPanel = 16;         // Data rows.
constexpr int64_t kQueriesAtOnce = 4;  // They share each load from the panel.
constexpr int64_t kQueriesPerTask = 256;

struct Task {
  int64_t element, first_query, end_query, first_row, rows;
};

template <class T>
void PairByPair(const DistanceBlock<T>& block, Task task) {
  const Points<T> queries = block.queries.from(task.element), data = block.data.from(task.element);
  for (int64_t row = task.first_row; row < task.first_row + task.rows; ++row) {
    for (int64_t i = task.first_query; i < task.end_query; ++i) {
      block.at(task.element, i, row) =
          PairDistance(block.metric, queries[block.range[i]], data[row], data.dims);
    }
  }
}

template <class T, class Term>
void ByPanel(const DistanceBlock<T>& block, Task task, double* panel, Term term) {
  const Points<T> queries = block.queries.from(task.element), data = block.data.from(task.element);
  double scales[kPanel];
  for (int64_t lane = 0; lane < kPanel; ++lane) {
    const Point<T> x = data[task.first_row + Min(lane, task.rows - 1)];
    scales[lane] = x.scale;
    for (int64_t j = 0; j < data.dims; ++j) panel[j * kPanel + lane] = x[j];
  }
  for (int64_t first = task.first_query; first < task.end_query; first += kQueriesAtOnce) {
    const int64_t count = Min(kQueriesAtOnce, task.end_query - first);
    Point<T> q[kQueriesAtOnce];
    for (int64_t i = 0; i < kQueriesAtOnce; ++i) {
      q[i] = queries[block.range[first + Min(i, count - 1)]];
    }
    double sums[kQueriesAtOnce][kPanel] = {};
    for (int64_t j = 0; j < data.dims; ++j) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kQueriesAtOnce; ++i) {
        const double value = q[i][j];
#pragma omp simd
        for (int64_t lane = 0; lane < kPanel; ++lane) {
          sums[i][lane] += term(value, panel[j * kPanel + lane]);
        }
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      T* out = &block.at(task.element, first + i, task.first_row);
      for (int64_t lane = 0; lane < task.rows; ++lane) {
        out[lane] = Finish(block.metric, sums[i][lane], q[i].scale, scales[lane]);
      }
    }
  }
}

}  // namespace

template <class T>
void ComputeDistances(const Cpu& cpu, const DistanceBlock<T>& block) {
  const int64_t live = block.range.live(), dims = block.data.dims;
  const int64_t panels = CeilDiv(block.data.count, kPanel), groups = CeilDiv(live, kQueriesPerTask);
  const int64_t grain = GrainFor(kPanel * Min(live, kQueriesPerTask) * (dims + 1));
  ParallelFor(cpu, block.batch * groups * panels, grain, [&](int64_t begin, int64_t end) {
    std::vector<double> panel(kPanel * dims);
    for (int64_t t = begin; t < end; ++t) {
      const int64_t row = t % panels * kPanel, query = t / panels % groups * kQueriesPerTask;
      const Task task{t / panels / groups, query, Min(query + kQueriesPerTask, live), row,
                      Min(kPanel, block.data.count - row)};
      WithSimd([&](auto) {
        if (block.few_queries()) return PairByPair(block, task);
        WithTerm(block.metric, [&](auto term) { ByPanel(block, task, panel.data(), term); });
      });
    }
  });
}

template <class T>
void ComputeInverseNorms(const Cpu& cpu, const T* values, int64_t rows, int64_t dims, double* out) {
  ParallelFor(cpu, rows, GrainFor(dims), [&](int64_t begin, int64_t end) {
    WithSimd([&](auto) {
      for (int64_t row = begin; row < end; ++row) {
        Point<T> x{values + row * dims, 1.0};
        double squares = SumTerms(x, x, dims, Product{});
        x.scale = RangeFactor(squares);
        if (x.scale != 1) squares = SumTerms(x, x, dims, Product{});
        out[row] = InverseNorm(squares, x.scale);
      }
    });
  });
}

template void ComputeDistances(const Cpu&, const DistanceBlock<float>&);
template void ComputeDistances(const Cpu&, const DistanceBlock<double>&);
template void ComputeInverseNorms(const Cpu&, const float*, int64_t, int64_t, double*);
template void ComputeInverseNorms(const Cpu&, const double*, int64_t, int64_t, double*);

}  // namespace jaxops
