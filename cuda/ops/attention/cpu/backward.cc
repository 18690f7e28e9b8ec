// The backward pass on the CPU (FlashAttention). attention.h defines the letters of the shapes, and
// tiles.h describes the layout.
//
// Each element of a gradient is written by one task, which adds up its terms tile by tile in a
// fixed order. If there are enough KV heads for all threads, a task computes all gradients of one
// KV head. Otherwise some tasks take a query tile and others take a block of keys, and each
// recomputes the scores that it needs. That costs seven matmuls instead of five, and gives the same
// bits.
#include <optional>

#include "common/cpu/threads.h"
#include "ops/attention/attention.h"
#include "ops/attention/cpu/gradients.h"

namespace jaxops::attention {
namespace {

// The gradients of a tile of queries.
template <class T>
class QuerySums {
 public:
  QuerySums(const Problem& problem, const QueryTile& tile)
      : problem_(problem), tile_(tile), d_query_(problem.query.dims, tile.lanes()) {}

  void Add(const ScoreGradients<T>& gradients, Range keys) {
    MatrixProduct<T>{.left = gradients.keys().view().Transposed(),
                     .right = gradients.d_scores().view(),
                     .rows = problem_.query.dims,
                     .depth = keys.size(),
                     .columns = tile_.lanes(),
                     .scale = static_cast<T>(problem_.scale)}
        .AddTo(d_query_.view());
  }

  void Write(const ScoreGradients<T>& gradients, const Heads& d_query) const {
    tile_.ForEachQuery([&](int lane, int token, int head) {
      WriteHead(d_query, tile_.row, token, head,
                [&](int dim) { return gradients.SeesNoKey(lane) ? 0 : d_query_[dim][lane]; });
    });
  }

 private:
  const Problem& problem_;
  QueryTile tile_;
  Matrix<T> d_query_;  // (H, lanes)
};

// The gradients of a range of keys and values in one head.
template <class T>
class KeyValueSums {
 public:
  KeyValueSums(const BackwardProblem& backward, Range keys)
      : backward_(backward),
        keys_(keys),
        queries_(QueryTiling(backward.problem).lanes(), backward.problem.key.dims),
        d_out_(QueryTiling(backward.problem).lanes(), backward.out.dims),
        d_key_(keys.size(), backward.problem.key.dims),
        d_value_(keys.size(), backward.out.dims) {}

  Range keys() const { return keys_; }

  void SetQueries(const ScoreGradients<T>& gradients, const QueryTile& tile) {
    lanes_ = tile.lanes();
    tile.ForEachQuery([&](int lane, int token, int head) {
      const auto read = [&](const Heads& heads, T* to) {
        if (gradients.SeesNoKey(lane)) {
          std::fill_n(to, heads.dims, T{0});  // A weight of 0 would not cancel a NaN.
        } else {
          ReadHead(heads, tile.row, token, head, to);
        }
      };
      read(backward_.problem.query, queries_[lane]);
      read(backward_.d_out, d_out_[lane]);
    });
  }

  void Add(const ScoreGradients<T>& gradients, Range keys) {
    MatrixProduct<T>{.left = gradients.d_scores().view(),
                     .right = queries_.view(),
                     .rows = keys.size(),
                     .depth = lanes_,
                     .columns = backward_.problem.key.dims,
                     .scale = static_cast<T>(backward_.problem.scale)}
        .AddTo(d_key_.view(keys.begin - keys_.begin));
    MatrixProduct<T>{.left = gradients.weights().view(),
                     .right = d_out_.view(),
                     .rows = keys.size(),
                     .depth = lanes_,
                     .columns = backward_.out.dims}
        .AddTo(d_value_.view(keys.begin - keys_.begin));
  }

  void Write(int row, int head, const Heads& d_key, const Heads& d_value) const {
    for (int i = 0; i < keys_.size(); ++i) {
      WriteHead(d_key, row, keys_.begin + i, head, [&](int dim) { return d_key_[i][dim]; });
      WriteHead(d_value, row, keys_.begin + i, head, [&](int dim) { return d_value_[i][dim]; });
    }
  }

 private:
  const BackwardProblem& backward_;
  Range keys_;
  int lanes_ = 0;
  Matrix<T> queries_, d_out_;  // (lanes, H) and (lanes, V)
  Matrix<T> d_key_, d_value_;  // (keys, H) and (keys, V)
};

template <class T>
class HeadGradients {
 public:
  HeadGradients(const BackwardProblem& backward, Heads d_query, Heads d_key, Heads d_value)
      : backward_(backward),
        problem_(backward.problem),
        tiling_(problem_),
        d_query_(d_query),
        d_key_(d_key),
        d_value_(d_value) {}

  void FindCorrections(const Cpu& cpu, float* corrections) const {
    ForEachTask(cpu, tiling_.count(), [&](auto& gradients, int row, int head, int64_t index) {
      const Band band = problem_.BandOf(row);
      const QueryTile tile = tiling_.Tile(row, head, tiling_.count() - 1 - index).Within(band);
      const Range keys = band.SeenByAny(tile.tokens);
      if (tile.lanes()) gradients.FindCorrections(tile, keys, corrections);
    });
  }

  void WriteSinkTerms(const Cpu& cpu, const Heads& d_sinks) const {
    ForEachTask(cpu, tiling_.count(), [&](auto& gradients, int row, int key_head, int64_t index) {
      const QueryTile whole_tile = tiling_.Tile(row, key_head, index);
      const QueryTile tile = whole_tile.Within(problem_.BandOf(row));
      if (tile.lanes()) gradients.SetQueries(tile);
      whole_tile.ForEachQuery([&](int lane, int token, int head) {
        const T term = lane < tile.lanes() ? gradients.SinkGradient(lane, row, head) : 0;
        WriteHead(d_sinks, row, token, head, [&](int) { return term; });
      });
    });
  }

  void Run(const Cpu& cpu) const {
    const int64_t heads = int64_t{problem_.rows} * problem_.key.heads;
    if (5 * RoundUp(heads, Max<int64_t>(cpu.threads, 1)) <= 7 * heads) {
      return ForEachTask(cpu, 1, [&](auto& gradients, int row, int head, int64_t) {
        VisitKeys(gradients, row, head, {0, problem_.keys}, true);
      });
    }
    ForEachTask(cpu, tiling_.count(), [&](auto& gradients, int row, int head, int64_t tile) {
      VisitQueries(gradients, tiling_.Tile(row, head, tiling_.count() - 1 - tile), nullptr, true);
    });
    const int blocks = CeilDiv(problem_.keys, kBlockKeys);
    ForEachTask(cpu, blocks, [&](auto& gradients, int row, int head, int64_t block) {
      VisitKeys(gradients, row, head, ChunkOf(problem_.keys, kBlockKeys, block), false);
    });
  }

 private:
  // Calls body(gradients, row, KV head, index) for `tasks_per_head` indices of each KV head.
  void ForEachTask(const Cpu& cpu, int64_t tasks_per_head, auto body) const {
    const int heads = problem_.key.heads;
    const int64_t grain = GrainFor(PairCost(problem_) * tiling_.lanes() * problem_.keys);
    ParallelFor(cpu, tasks_per_head * heads * problem_.rows, grain,
                [&](int64_t begin, int64_t end) {
                  ScoreGradients<T> gradients(backward_);
                  for (int64_t task = begin; task < end; ++task) {
                    body(gradients, task / tasks_per_head / heads, task / tasks_per_head % heads,
                         task % tasks_per_head);
                  }
                });
  }

  void VisitKeys(ScoreGradients<T>& gradients, int row, int head, Range keys,
                 bool writes_d_query) const {
    KeyValueSums<T> key_sums(backward_, keys);
    for (int64_t tile = 0; tile < tiling_.count(); ++tile) {
      VisitQueries(gradients, tiling_.Tile(row, head, tile), &key_sums, writes_d_query);
    }
    key_sums.Write(row, head, d_key_, d_value_);
  }

  // If `key_sums` is given, this visits only its keys.
  void VisitQueries(ScoreGradients<T>& gradients, const QueryTile& whole_tile,
                    KeyValueSums<T>* key_sums, bool writes_d_query) const {
    const Band band = problem_.BandOf(whole_tile.row);
    const QueryTile tile = whole_tile.Within(band);
    Range keys = band.SeenByAny(tile.tokens);
    if (key_sums) keys = Overlap(keys, key_sums->keys());
    if (writes_d_query) ClearQueries(keys.empty() ? whole_tile : whole_tile.Past(band));
    if (keys.empty()) return;

    gradients.SetQueries(tile);
    if (key_sums) key_sums->SetQueries(gradients, tile);
    std::optional<QuerySums<T>> query_sums;
    if (writes_d_query) query_sums.emplace(problem_, tile);
    ForEachKeyTile(keys, [&](Range key_tile) {
      if (!gradients.Compute(key_tile)) return;
      if (problem_.softcap > 0) gradients.PassThroughCap(key_tile);
      if (query_sums) query_sums->Add(gradients, key_tile);
      if (key_sums) key_sums->Add(gradients, key_tile);
    });
    if (query_sums) query_sums->Write(gradients, d_query_);
  }

  void ClearQueries(const QueryTile& tile) const {
    tile.ForEachQuery([&](int, int token, int head) {
      memset(d_query_.At(d_query_.Slot(tile.row, token), head), 0, d_query_.head_bytes());
    });
  }

  const BackwardProblem& backward_;
  const Problem& problem_;
  QueryTiling tiling_;
  Heads d_query_, d_key_, d_value_;
};

}  // namespace

int64_t AttentionBackward::ScratchBytes(const Cpu&) const {
  return d_query.dtype.bytes == 2 ? d_query.batch * d_query.size(0, 3) * sizeof(float) : 0;
}

void AttentionBackward::Run(const Cpu& cpu, Arena scratch) const {
  BackwardProblem backward{.problem = inputs.Describe(d_query.batch),
                           .out = HeadsOf(out),
                           .normalizers = HeadsOf(normalizers),
                           .d_out = HeadsOf(d_out),
                           .d_log_sum_exp = HeadsOf(d_log_sum_exp),
                           .corrections = nullptr};
  WithComputeType(backward.problem.query.type, [&]<class T>(T) {
    const HeadGradients<T> gradients(backward, HeadsOf(d_query), HeadsOf(d_key), HeadsOf(d_value));
    if (const int64_t count = ScratchBytes(cpu) / sizeof(float)) {
      float* corrections = scratch.take<float>(count);
      gradients.FindCorrections(cpu, corrections);
      backward.corrections = corrections;
    }
    gradients.Run(cpu);
    if (d_sinks.present) gradients.WriteSinkTerms(cpu, HeadsOf(d_sinks));
  });
  if (d_bias.present) BiasGradient(cpu, backward, PairwiseArrayOf(d_bias));
}

}  // namespace jaxops::attention
