// Split-KV decoding on the CPU, which is bound by reading the KV cache. attention.h defines the
// letters of the shapes.
//
// A task takes a short split of a row's keys in all heads, so it reads memory sequentially. It
// computes the scores, their softmax and the weighted values, vectorized along the head dimension.
// A second pass merges each query's splits in order. Cached attention has no bias, segment ids or
// dropout, and no mask but that of its new tokens.
#include "ops/attention/cpu/decode.h"

#include <optional>
#include <span>
#include <vector>

#include "common/cpu/exponentials.h"
#include "common/cpu/threads.h"
#include "ops/attention/cpu/tiles.h"

namespace jaxops::attention {
namespace {

constexpr int kSplitKeys = 128;
// These keys share each load of a query and each store of its sum.
constexpr int kStepKeys = 4;

// The results of a row's queries over one split. A query's index is token * N + head, and a weight
// is exp(score - row maximum).
template <class T>
struct PartialSoftmax {
  PartialSoftmax(int64_t queries, int dims)
      : row_max(queries), sums(queries), weighted_values(queries, dims) {}

  std::vector<T> row_max, sums;
  Matrix<T> weighted_values;
};

template <class T, int kBytes>
class KeySplitAttention {
 public:
  KeySplitAttention(const Problem& problem, int row, Range keys)
      : problem_(problem),
        row_(row),
        keys_(keys),
        band_(problem.BandOf(row)),
        queries_(int64_t{band_.outer_end} * problem.query.heads),
        scores_(queries_, kSplitKeys) {}

  PartialSoftmax<T> Compute() {
    PartialSoftmax<T> partial(queries_, problem_.value.dims);
    Score();
    for (int64_t query = 0; query < queries_; ++query) Softmax(query, partial);
    AddValues(partial.weighted_values);
    return partial;
  }

 private:
  static constexpr int kLanes = kBytes / sizeof(T);
  using Vector = Simd<T, kBytes>;

  static Vector* Vectors(T* row) { return reinterpret_cast<Vector*>(row); }

  // Calls body(query, first key, step), where `step` holds kStepKeys tokens of the query's KV head.
  void ForEachStep(bool of_values, auto body) const {
    const Heads& heads = of_values ? problem_.value : problem_.key;
    Location at[kSplitKeys + kStepKeys];
    std::ranges::fill(at, Location{&heads, -1});
    for (int i = 0; i < keys_.size(); ++i)
      at[i] = problem_.Locate(of_values, row_, keys_.begin + i);
    const Matrix<T> step(kStepKeys, heads.dims);
    const int group = problem_.group();
    for (int key = 0; key < keys_.size(); key += kStepKeys) {
      for (int head = 0; head < heads.heads; ++head) {
        for (int i = 0; i < kStepKeys; ++i) {
          Prefetch(at[key + i + kStepKeys], head);
          ReadSlot(*at[key + i].array, at[key + i].slot, head, step[i]);
        }
        for (int64_t first = head * group; first < queries_; first += problem_.query.heads) {
          for (int i = 0; i < group; ++i) body(first + i, key, step);
        }
      }
    }
  }

  // Unless this is inlined early, GCC decides that it has no effect and drops the call.
  [[gnu::always_inline]] static void Prefetch(Location at, int head) {
    if (at.slot < 0) return;
    const Heads& heads = *at.array;
    if (heads.scales) __builtin_prefetch(heads.scales + heads.Index(at.slot, head));
    const char* first = heads.At(at.slot, head);
    for (int byte = 0; byte < heads.head_bytes(); byte += kLineBytes)
      __builtin_prefetch(first + byte);
  }

  // The rows of both operands are padded with zeros to whole vectors.
  void Score() {
    const Heads& query_heads = problem_.query;
    const Matrix<T> queries(queries_, query_heads.dims);
    for (int64_t i = 0; i < queries_; ++i) {
      ReadQuery(problem_, row_, i / query_heads.heads, i % query_heads.heads, queries[i]);
    }
    const int vectors = CeilDiv(query_heads.dims, kLanes);
    const T scale = problem_.scale;
    ForEachStep(false, [&](int64_t query, int key, const Matrix<T>& step) {
      Vector sums[kStepKeys] = {};
      for (int j = 0; j < vectors; ++j) {
        for (int i = 0; i < kStepKeys; ++i)
          sums[i] += Vectors(queries[query])[j] * Vectors(step[i])[j];
      }
      for (int i = 0; i < kStepKeys; ++i)
        scores_[query][key + i] = scale * SumOfLanes<T, kBytes>(sums[i]);
    });
  }

  // Turns a query's scores into weights.
  void Softmax(int64_t query, PartialSoftmax<T>& partial) {
    const int token = query / problem_.query.heads;
    const Range seen = Overlap(keys_, band_.SeenBy(token));
    const int begin = seen.empty() ? 0 : seen.begin - keys_.begin, end = begin + seen.size();
    T* scores = scores_[query];
    if (const T cap = problem_.softcap; cap > 0) {
#pragma omp simd
      for (int i = begin; i < end; ++i) scores[i] = cap * Tanh(scores[i] / cap);
    }
    HideNewTokens(problem_, row_, token, seen, scores + begin);
    T row_max = std::numeric_limits<T>::lowest(), sum = 0;
#pragma omp simd reduction(max : row_max)
    for (int i = begin; i < end; ++i) row_max = Max(row_max, scores[i]);
#pragma omp simd reduction(+ : sum)
    for (int i = begin; i < end; ++i) sum += scores[i] = ExpOfNegative(scores[i] - row_max);
    std::fill(scores, scores + begin, T{0});
    std::fill(scores + end, scores + kSplitKeys, T{0});
    partial.row_max[query] = row_max, partial.sums[query] = sum;
  }

  void AddValues(Matrix<T>& weighted_values) const {
    const int vectors = CeilDiv(problem_.value.dims, kLanes);
    ForEachStep(true, [&](int64_t query, int key, const Matrix<T>& step) {
      T weights[kStepKeys];
      std::copy_n(scores_[query] + key, kStepKeys, weights);
      Vector* sums = Vectors(weighted_values[query]);
      for (int j = 0; j < vectors; ++j) {
        Vector sum = sums[j];
        for (int i = 0; i < kStepKeys; ++i) sum += weights[i] * Vectors(step[i])[j];
        sums[j] = sum;
      }
    });
  }

  const Problem& problem_;
  int row_;
  Range keys_;
  Band band_;
  int64_t queries_;
  Matrix<T> scores_;  // (queries, keys)
};

template <class T>
struct KeySplit {
  int row;
  Range keys;
  std::optional<PartialSoftmax<T>> partial;
};

// Returns the log-sum-exp. `out` must start as zeros.
template <class T>
T Merge(std::span<const KeySplit<T>> splits, int64_t query, T sink, std::span<T> out) {
  T row_max = Max(std::numeric_limits<T>::lowest(), sink), sum = 0;
  for (const KeySplit<T>& split : splits) row_max = Max(row_max, split.partial->row_max[query]);
  for (const KeySplit<T>& split : splits) {
    const T factor = ExpOfNegative(split.partial->row_max[query] - row_max);
    const T* weighted_values = split.partial->weighted_values[query];
    sum += factor * split.partial->sums[query];
    for (size_t dim = 0; dim < out.size(); ++dim) out[dim] += factor * weighted_values[dim];
  }
  const T total = sum + ExpOfNegative(sink - row_max);
  for (T& value : out) value = sum == 0 ? 0 : value / total;
  return row_max + std::log(total);
}

template <class T>
void AttendIn(const Cpu& cpu, const Problem& problem, const ForwardResults& results) {
  const Heads& out = results.out;
  std::vector<KeySplit<T>> splits;
  std::vector<int64_t> first_splits = {0};
  std::vector<RowToken> tokens;  // Those to write.
  for (int row = 0; row < problem.rows; ++row) {
    const Range seen = problem.BandOf(row).SeenByAny({0, out.tokens});
    for (int key = seen.begin; key < seen.end; key += kSplitKeys) {
      splits.push_back({row, Overlap(seen, {key, key + kSplitKeys}), {}});
    }
    first_splits.push_back(splits.size());
    const int count = problem.is_packed() ? problem.QueryCount(row) : out.tokens;
    for (int token = 0; token < count; ++token) tokens.push_back({row, token});
  }

  const int64_t queries = int64_t{Min(out.tokens, MaxDecodeTokens(problem))} * out.heads;
  const int64_t cost = queries * PairCost(problem) * Min(problem.keys, kSplitKeys);
  ParallelFor(cpu, splits.size(), GrainFor(cost), [&](int64_t begin, int64_t end) {
    WithSimd([&](auto bytes) {
      for (KeySplit<T>& split : std::span(splits).subspan(begin, end - begin)) {
        split.partial = KeySplitAttention<T, bytes()>(problem, split.row, split.keys).Compute();
      }
    });
  });

  const int64_t merge_cost = CeilDiv(splits.size(), problem.rows) * out.dims;
  ParallelFor(
      cpu, tokens.size() * out.heads, GrainFor(merge_cost), [&](int64_t begin, int64_t end) {
        std::vector<T> merged;
        for (int64_t i = begin; i < end; ++i) {
          const auto [row, token] = tokens[i / out.heads];
          const int head = i % out.heads;
          merged.assign(out.dims, 0);
          T residual = -kInfinity<T>;
          if (token < problem.QueryCount(row)) {
            residual = Merge<T>(
                {splits.begin() + first_splits[row], splits.begin() + first_splits[row + 1]},
                out.Index(token, head), SinkOf<T>(problem, row, head), merged);
          }
          const int64_t slot = problem.TokenSlot(out, row, token);
          WriteSlot(out, slot, head, [&](int dim) { return merged[dim]; });
          if (results.log_sum_exp)
            static_cast<T*>(results.log_sum_exp)[out.Index(slot, head)] = residual;
        }
      });
}

}  // namespace

void AttendFewTokens(const Cpu& cpu, const Problem& problem, const ForwardResults& results) {
  WithComputeType(problem.query.type, [&]<class T>(T) { AttendIn<T>(cpu, problem, results); });
}

}  // namespace jaxops::attention
