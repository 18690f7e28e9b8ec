// A thread weighs its own rows against a block of other rows at a time, and multiplies the weights
// by those rows. The weights keep the layout of the distances.
#include "common/cpu/matrix.h"
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/products/backward.h"

namespace jaxops::distances {
namespace {

using Task = CpuWeightedTask;
constexpr int kDepth = 128;

class Worker {
 public:
  // No task is larger than the first.
  Worker(const WeightedSums& sums, const Task& first)
      : sums_(sums),
        is_transposed_(sums.other_stride != 1),
        weights_(is_transposed_ ? kDepth : first.own_count,
                 is_transposed_ ? first.own_count : kDepth),
        others_(kDepth, first.dim_count + 1),
        products_(first.own_count, first.dim_count + 1),
        summaries_(first.own_count) {}

  void Run(const Task& task) {
    products_.Clear();
    std::ranges::fill(summaries_, WeightSummary{});
    for (int64_t first = task.begin; first < task.end; first += kDepth) {
      const int depth = Min<int64_t>(kDepth, task.end - first);
      for (int k = 0; k < depth; ++k) {
        const float* row = task.others + (first + k) * sums_.own.dims;
        for (int j = 0; j < task.dim_count; ++j) others_[k][j] = row[j] - task.centre[j];
        others_[k][task.dim_count] = 1;  // This column of the product is the total weight.
      }
      const bool has_close =
          is_transposed_ ? Weigh<true>(task, first, depth) : Weigh<false>(task, first, depth);
      if (has_close) NoteClosePairs(task, first, depth);
      const MatrixView left = is_transposed_ ? weights_.view().Transposed() : weights_.view();
      MatrixProduct<double>{left, others_.view(), task.own_count, depth, task.dim_count + 1}.AddTo(
          products_.view());
    }
    for (int i = 0; i < task.own_count; ++i) {
      std::copy_n(products_[i], task.dim_count, task.products + i * sums_.own.dims);
      summaries_[i].total = products_[i][task.dim_count];
      if (task.summaries) task.summaries[i] = summaries_[i];
    }
  }

 private:
  // Returns whether any pair is close.
  template <bool kTransposed>
  bool Weigh(const Task& task, int64_t first, int depth) {
    const int lines = kTransposed ? depth : task.own_count;
    const int length = kTransposed ? task.own_count : depth;
    const int64_t stride = kTransposed ? sums_.other_stride : sums_.own_stride;
    const bool takes_root = sums_.takes_root;
    int close = 0;
    for (int line = 0; line < lines; ++line) {
      const int64_t start = first * sums_.other_stride + line * stride;
      const float *distances = task.distances + start, *cotangent = task.cotangent + start;
      // The lines are too short and too far apart for the hardware's prefetcher.
      for (int i = 0; line + 4 < lines && i < length; i += kLineBytes / sizeof(float)) {
        __builtin_prefetch(distances + 4 * stride + i);
        __builtin_prefetch(cotangent + 4 * stride + i);
      }
      double* weights = weights_[line];
#pragma omp simd reduction(+ : close)
      for (int i = 0; i < length; ++i) {
        const float limit = task.limits[kTransposed ? i : line];
        weights[i] = FarWeight(takes_root, distances[i], cotangent[i], limit);
        close += IsClose(distances[i], limit);
      }
    }
    return close > 0;
  }

  void NoteClosePairs(const Task& task, int64_t first, int depth) {
    for (int i = 0; i < task.own_count; ++i) {
      for (int64_t other = first; other < first + depth; ++other) {
        const float distance = task.distances[i * sums_.own_stride + other * sums_.other_stride];
        if (!IsClose(distance, task.limits[i])) continue;
        summaries_[i].last_close = other / WeightSummary::kBlockRows;
        summaries_[i].first_close = Min(summaries_[i].first_close, summaries_[i].last_close);
      }
    }
  }

  const WeightedSums& sums_;
  const bool is_transposed_;
  Matrix<double> weights_, others_, products_;
  std::vector<WeightSummary> summaries_;
};

}  // namespace

void MultiplyWeights(const Cpu& cpu, const WeightedSums& sums) {
  const int64_t tasks = Task::Count(sums), grain = CeilDiv(tasks, 8 * Max<int64_t>(cpu.threads, 1));
  ParallelFor(cpu, tasks, grain, [&](int64_t begin, int64_t end) {
    Worker worker(sums, {sums, 0});
    WithSimd([&](auto) {
      for (int64_t i = begin; i < end; ++i) worker.Run({sums, i});
    });
  });
}

}  // namespace jaxops::distances
