// Split-KV decoding on the CPU, which is bound by reading the KV cache. attention.h defines the
// letters of the shapes.
//
// A task takes a short split of a row's keys in all heads, so it reads memory sequentially. It
// computes the scores, their softmax and the weighted values, vectorized along the head dimension.
// A second pass merges each query's splits in order. Cached attention has no bias, mask or segment
// ids.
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
        scores_(queries_, kSplitKeys) {
    std::fill_n(slots_, kSplitKeys + kStepKeys, -1);
    for (int i = 0; i < keys.size(); ++i)
      slots_[i] = problem.StoredSlot(problem.key, row, keys.begin + i);
  }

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
  void ForEachStep(const Heads& heads, auto body) const {
    const Matrix<T> step(kStepKeys, heads.dims);
    const int group = problem_.group();
    for (int key = 0; key < keys_.size(); key += kStepKeys) {
      for (int head = 0; head < heads.heads; ++head) {
        for (int i = 0; i < kStepKeys; ++i) {
          Prefetch(heads, slots_[key + i + kStepKeys], head);
          ReadSlot(heads, slots_[key + i], head, step[i]);
        }
        for (int64_t first = head * group; first < queries_; first += problem_.query.heads) {
          for (int i = 0; i < group; ++i) body(first + i, key, step);
        }
      }
    }
  }

  // Unless this is inlined early, GCC decides that it has no effect and drops the call.
  [[gnu::always_inline]] static void Prefetch(const Heads& heads, int64_t slot, int head) {
    if (slot < 0) return;
    const char* first = heads.At(slot, head);
    for (int byte = 0; byte < heads.head_bytes(); byte += kLineBytes)
      __builtin_prefetch(first + byte);
  }

  // The rows of both operands are padded with zeros to whole vectors.
  void Score() {
    const Heads& query_heads = problem_.query;
    const Matrix<T> queries(queries_, query_heads.dims);
    for (int64_t i = 0; i < queries_; ++i) {
      ReadHead(query_heads, row_, i / query_heads.heads, i % query_heads.heads, queries[i]);
    }
    const int vectors = CeilDiv(query_heads.dims, kLanes);
    const T scale = problem_.scale;
    ForEachStep(problem_.key, [&](int64_t query, int key, const Matrix<T>& step) {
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
    const Range seen = Overlap(keys_, band_.SeenBy(query / problem_.query.heads));
    const int begin = seen.empty() ? 0 : seen.begin - keys_.begin, end = begin + seen.size();
    T* scores = scores_[query];
    if (const T cap = problem_.softcap; cap > 0) {
#pragma omp simd
      for (int i = begin; i < end; ++i) scores[i] = cap * Tanh(scores[i] / cap);
    }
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
    ForEachStep(problem_.value, [&](int64_t query, int key, const Matrix<T>& step) {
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
  Matrix<T> scores_;                       // (queries, keys)
  int64_t slots_[kSplitKeys + kStepKeys];  // Entries past the split's end are -1 too.
};

template <class T>
struct KeySplit {
  int row;
  Range keys;
  std::optional<PartialSoftmax<T>> partial;
};

// `out` must start as zeros.
template <class T>
void Merge(std::span<const KeySplit<T>> splits, int64_t query, std::span<T> out) {
  T row_max = std::numeric_limits<T>::lowest(), sum = 0;
  for (const KeySplit<T>& split : splits) row_max = Max(row_max, split.partial->row_max[query]);
  for (const KeySplit<T>& split : splits) {
    const T factor = ExpOfNegative(split.partial->row_max[query] - row_max);
    const T* weighted_values = split.partial->weighted_values[query];
    sum += factor * split.partial->sums[query];
    for (size_t dim = 0; dim < out.size(); ++dim) out[dim] += factor * weighted_values[dim];
  }
  for (T& value : out) value = sum == 0 ? 0 : value / sum;
}

template <class T>
void AttendIn(const Cpu& cpu, const Problem& problem, const Heads& out) {
  std::vector<KeySplit<T>> splits;
  std::vector<int64_t> first_splits = {0};
  for (int row = 0; row < problem.rows; ++row) {
    const Range seen = problem.BandOf(row).SeenByAny({0, out.tokens});
    for (int key = seen.begin; key < seen.end; key += kSplitKeys) {
      splits.push_back({row, Overlap(seen, {key, key + kSplitKeys}), {}});
    }
    first_splits.push_back(splits.size());
  }

  const int64_t queries = int64_t{out.tokens} * out.heads;
  const int64_t cost = queries * PairCost(problem) * Min(problem.keys, kSplitKeys);
  ParallelFor(cpu, splits.size(), GrainFor(cost), [&](int64_t begin, int64_t end) {
    WithSimd([&](auto bytes) {
      for (KeySplit<T>& split : std::span(splits).subspan(begin, end - begin)) {
        split.partial = KeySplitAttention<T, bytes()>(problem, split.row, split.keys).Compute();
      }
    });
  });

  const int64_t merge_cost = CeilDiv(splits.size(), problem.rows) * out.dims;
  ParallelFor(cpu, problem.rows * queries, GrainFor(merge_cost), [&](int64_t begin, int64_t end) {
    std::vector<T> merged;
    for (int64_t i = begin; i < end; ++i) {
      const int row = i / queries, token = i % queries / out.heads;
      merged.assign(out.dims, 0);
      if (token < problem.BandOf(row).outer_end) {
        Merge<T>({splits.begin() + first_splits[row], splits.begin() + first_splits[row + 1]},
                 i % queries, merged);
      }
      WriteHead(out, row, token, i % out.heads, [&](int dim) { return merged[dim]; });
    }
  });
}

}  // namespace

void AttendFewTokens(const Cpu& cpu, const Problem& problem, const ForwardResults& results) {
  WithComputeType(problem.query.type, [&]<class T>(T) { AttendIn<T>(cpu, problem, results.out); });
}

}  // namespace jaxops::attention
