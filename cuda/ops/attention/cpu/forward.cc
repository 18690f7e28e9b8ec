// The forward pass on the CPU (FlashAttention). attention.h defines the letters of the shapes, and
// tiles.h describes the layout.
//
// A task takes one query tile, and loops over the key tiles in its band with an online softmax. If
// a row has few query tiles, its keys are split among several tasks (split-KV), whose results are
// merged in order. The splits depend only on the row, so neither the number of threads nor the rest
// of the batch changes a result.
#include <algorithm>
#include <optional>
#include <ranges>
#include <vector>

#include "common/cpu/exponentials.h"
#include "common/cpu/threads.h"
#include "ops/attention/attention.h"
#include "ops/attention/cpu/decode.h"
#include "ops/attention/cpu/dropout_mask.h"
#include "ops/attention/cpu/tiles.h"

namespace jaxops::attention {
namespace {

constexpr int kWantedTasksPerRow = 64;
constexpr int kMinSplitKeys = 8 * kTileKeys;

// The online softmax of a query tile over some keys. A weight is exp(score - row maximum).
template <class T>
class OnlineSoftmax {
 public:
  OnlineSoftmax(int dims, int lanes) : dims_(dims), lanes_(lanes), weighted_values_(dims, lanes) {
    row_max_.fill(std::numeric_limits<T>::lowest());
  }

  bool empty() const { return lanes_ == 0; }

  // Overwrites the scores with their weights.
  void Add(Matrix<T>& scores, const Matrix<T>& values, Range tile, const DropoutMask& dropout) {
    const int keys = tile.size();
    WithLanes<T>(lanes_, [&](int width) {
      PerLane<T> new_max = row_max_, sums = {};
      for (int key = 0; key < keys; ++key) UpdateMax(new_max, scores[key], width);
      Rescale(new_max, width);
      for (int key = 0; key < keys; ++key) {
        T* score = scores[key];
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) {
          score[lane] = ExpOfNegative(score[lane] - new_max[lane]);
          sums[lane] += score[lane];
        }
      }
      for (int lane = 0; lane < width; ++lane) sums_[lane] += sums[lane];
    });
    dropout.Apply(tile, scores);
    MatrixProduct<T>{.left = values.view().Transposed(),
                     .right = scores.view(),
                     .rows = dims_,
                     .depth = keys,
                     .columns = lanes_}
        .AddTo(weighted_values_.view());
  }

  void Merge(OnlineSoftmax other) {
    WithLanes<T>(lanes_, [&](int width) {
      PerLane<T> new_max = row_max_;
      UpdateMax(new_max, other.row_max_.data(), width);
      Rescale(new_max, width);
      other.Rescale(new_max, width);
      for (int lane = 0; lane < width; ++lane) sums_[lane] += other.sums_[lane];
      for (int dim = 0; dim < dims_; ++dim) {
        T* weighted = weighted_values_[dim];
        for (int lane = 0; lane < width; ++lane)
          weighted[lane] += other.weighted_values_[dim][lane];
      }
    });
  }

  // The tile may have more than lanes_ lanes. The extra ones lie past the row's length.
  void Write(const Problem& problem, const QueryTile& tile, const ForwardResults& results) const {
    const Heads& out = results.out;
    const int count = problem.QueryCount(tile.row);
    tile.ForEachQuery([&](int lane, int token, int head) {
      if (token >= count && problem.is_packed()) return;
      const int64_t slot = problem.TokenSlot(out, tile.row, token);
      const T key_sum = lane < lanes_ ? sums_[lane] : 0;
      const T sink = token < count ? SinkOf<T>(problem, tile.row, head) : -kInfinity<T>;
      const T row_max = Max(row_max_[lane], sink), factor = ExpOfNegative(row_max_[lane] - row_max);
      const T sum = key_sum * factor + ExpOfNegative(sink - row_max), log_sum = std::log(sum);
      WriteSlot(out, slot, head, [&](int dim) {
        return key_sum == 0 ? 0 : weighted_values_[dim][lane] * factor / sum;
      });
      const int64_t query = out.Index(slot, head);
      if (T* log_sum_exp = static_cast<T*>(results.log_sum_exp)) {
        log_sum_exp[query] = row_max + log_sum;
      }
      if (T* normalizers = static_cast<T*>(results.normalizers)) {
        normalizers[2 * query] = row_max;
        // This tells the backward pass that the query sees no key, even if it has a sink.
        normalizers[2 * query + 1] = key_sum == 0 ? -kInfinity<T> : log_sum;
      }
    });
  }

 private:
  // A NaN score is skipped here. It reaches the result through its weight.
  static void UpdateMax(PerLane<T>& new_max, const T* scores, int width) {
#pragma omp simd
    for (int lane = 0; lane < width; ++lane) new_max[lane] = Max(new_max[lane], scores[lane]);
  }

  void Rescale(const PerLane<T>& new_max, int width) {
    PerLane<T> factors;
#pragma omp simd
    for (int lane = 0; lane < width; ++lane) {
      factors[lane] = ExpOfNegative(row_max_[lane] - new_max[lane]);
      sums_[lane] *= factors[lane];
    }
    row_max_ = new_max;
    for (int dim = 0; dim < dims_; ++dim) {
      T* weighted = weighted_values_[dim];
#pragma omp simd
      for (int lane = 0; lane < width; ++lane) weighted[lane] *= factors[lane];
    }
  }

  int dims_, lanes_;
  PerLane<T> row_max_;  // Never -inf, since a hidden score minus -inf would be NaN.
  PerLane<T> sums_ = {};
  Matrix<T> weighted_values_;  // (V, lanes)
};

// Attends to one split of the keys that the tile sees. The last splits may be empty.
template <class T>
OnlineSoftmax<T> Attend(const Problem& problem, QueryTile tile, int split, int splits,
                        Scorer<T>& scorer) {
  const Band band = problem.BandOf(tile.row);
  tile = tile.Within(band);
  const Range seen = band.SeenByAny(tile.tokens);
  const int size = Max<int>(RoundUp(CeilDiv(seen.size(), splits), kTileKeys), kMinSplitKeys);
  const Range keys = Overlap(seen, {seen.begin + split * size, seen.begin + (split + 1) * size});
  if (keys.empty()) return {problem.value.dims, 0};
  OnlineSoftmax<T> softmax(problem.value.dims, tile.lanes());
  scorer.SetQueries(tile);
  DropoutMask dropout(problem.dropout);
  dropout.SetQueries(tile);
  ForEachKeyTile(keys, [&](Range key_tile) {
    if (scorer.Score(key_tile)) softmax.Add(scorer.scores, scorer.values, key_tile, dropout);
  });
  return softmax;
}

// A row's tasks, which are the splits of its tiles in order.
struct RowTasks {
  int row, splits;
  int64_t tiles_per_head, first, end;

  // The last queries go first, because they have the most work under a causal mask.
  QueryTile TileOf(const QueryTiling& tiling, int64_t task) const {
    const int64_t i = (task - first) / splits;
    return tiling.Tile(row, i / tiles_per_head, tiles_per_head - 1 - i % tiles_per_head);
  }
  int SplitOf(int64_t task) const { return (task - first) % splits; }
};

// Packed rows have tiles only for their own tokens, and are left out if they have none.
std::vector<RowTasks> ListTasks(const Problem& problem, const QueryTiling& tiling) {
  std::vector<RowTasks> rows;
  for (int row = 0; row < problem.rows; ++row) {
    const int tokens = problem.is_packed() ? problem.QueryCount(row) : tiling.tokens;
    if (tokens == 0) continue;
    const int64_t tiles_per_head = int64_t{tiling.head_tiles} * CeilDiv(tokens, tiling.tile_tokens);
    const int64_t tiles = problem.key.heads * tiles_per_head;
    const int splits =
        Clamp<int64_t>(kWantedTasksPerRow / tiles, 1, CeilDiv(problem.keys, kMinSplitKeys));
    const int64_t first = rows.empty() ? 0 : rows.back().end;
    rows.push_back({row, splits, tiles_per_head, first, first + tiles * splits});
  }
  return rows;
}

template <class T>
void ForwardIn(const Cpu& cpu, const Problem& problem, const ForwardResults& results) {
  const QueryTiling tiling(problem);
  const std::vector<RowTasks> rows = ListTasks(problem, tiling);
  if (rows.empty()) return;
  const auto row_of = [&](int64_t task) -> const RowTasks& {
    return *std::ranges::upper_bound(rows, task, {}, &RowTasks::end);
  };
  const int64_t tasks = rows.back().end;
  const auto [min_splits, max_splits] =
      std::ranges::minmax(rows | std::views::transform(&RowTasks::splits));

  std::vector<std::optional<OnlineSoftmax<T>>> partial(max_splits > 1 ? tasks : 0);
  const int64_t cost = tiling.lanes() * PairCost(problem) * (problem.keys / min_splits);
  ParallelFor(cpu, tasks, GrainFor(cost), [&](int64_t begin, int64_t end) {
    Scorer<T> scorer(problem);
    for (int64_t task = begin; task < end; ++task) {
      const RowTasks& row = row_of(task);
      const QueryTile tile = row.TileOf(tiling, task);
      OnlineSoftmax<T> softmax = Attend(problem, tile, row.SplitOf(task), row.splits, scorer);
      if (row.splits == 1) {
        softmax.Write(problem, tile, results);
      } else if (row.SplitOf(task) == 0 || !softmax.empty()) {
        partial[task] = std::move(softmax);
      }
    }
  });

  const int64_t merge_cost = int64_t{tiling.lanes()} * problem.value.dims;
  ParallelFor(cpu, partial.size(), GrainFor(merge_cost), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const RowTasks& row = row_of(task);
      if (row.splits == 1 || row.SplitOf(task) > 0) continue;
      OnlineSoftmax<T>& softmax = *partial[task];
      for (int split = 1; split < row.splits && partial[task + split]; ++split) {
        softmax.Merge(std::move(*partial[task + split]));
      }
      softmax.Write(problem, row.TileOf(tiling, task), results);
    }
  });
}

}  // namespace

int64_t ForwardScratchBytes(const Cpu&, const Problem&) { return 0; }

void Forward(const Cpu& cpu, const Problem& problem, const ForwardResults& results, Arena) {
  const int few = MaxDecodeTokens(problem);
  if (problem.query.tokens <= few) return AttendFewTokens(cpu, problem, results);
  Problem tiled = problem;
  if (problem.is_packed()) {
    Problem decoded = problem;
    decoded.query_counts.end = tiled.query_counts.begin = few + 1;
    AttendFewTokens(cpu, decoded, results);
  }
  WithComputeType(problem.query.type, [&]<class T>(T) { ForwardIn<T>(cpu, tiled, results); });
}

}  // namespace jaxops::attention
