// One warp's share of a work tile, for all tiled kernels: the score_mod and masking of each step,
// and the epilogue that stores the results.
#pragma once

#include "ops/attention/prefill/step_iterator.cuh"

namespace jaxops::attention {

// A warp has 16 outer positions. Those past the row's length compute garbage and store zeros.
// kIsGeneral may be off unless AttentionPass::is_general(), which saves registers.
template <class T, bool kKeysOuter, bool kIsGeneral = true>
class WarpTile {
 public:
  __device__ WarpTile(const AttentionPass& pass, const WorkTile& work, int warp)
      : pass_(pass), work_(work), warp_(warp) {}

  __device__ int position(int thread_row) const {
    return work_.outer.begin + warp_ * kFragmentRows + FragmentRow(thread_row);
  }
  __device__ bool exists(int thread_row) const {
    return position(thread_row) < work_.band.outer_end;
  }

  template <int kColumns, class... OnCapDerivative>
  __device__ void ApplyScoreModAndMask(Fragment<kColumns>& scores, const Step& step,
                                       OnCapDerivative... on_cap_derivative) const {
    if (kIsGeneral && pass_.scoring.has_score_mod) {
      ApplyScoreMod<T, kKeysOuter>(scores, pass_.problem, pass_.scoring, CoordsIn(step),
                                   step.origin, on_cap_derivative...);
    }
    if (step.needs_mask) ApplyMask(scores, step);
  }

  __device__ bool has_dropout() const { return kIsGeneral && pass_.problem.dropout.present(); }

  // Calls visit(i, whether dropout keeps the pair) for each element of a step's fragment.
  template <int kColumns, class Visit>
  __device__ void ForEachDropoutDraw(const Step& step, Visit visit) const {
    const Dropout& dropout = pass_.problem.dropout;
    const uint32_t query_seed = dropout.QuerySeed(work_.row, step.head),
                   key_seed = dropout.KeySeed(work_.row, step.head);
    const uint32_t outer_seed = kKeysOuter ? key_seed : query_seed,
                   inner_seed = kKeysOuter ? query_seed : key_seed;
    const uint32_t rows[] = {Dropout::Hash(outer_seed, position(0)),
                             Dropout::Hash(outer_seed, position(1))};
    // Each lane hashes one column in 32, and sends it to those that hold that column.
    uint32_t lane_column;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int column = Fragment<kColumns>::Column(i);
      if (i % 16 == 0) lane_column = Dropout::Hash(inner_seed, step.origin + column + Lane());
      if (Fragment<kColumns>::ThreadRow(i) == 1) continue;
      const uint32_t hash =
          __shfl_sync(kAllLanes, lane_column, FirstFragmentColumn() + column % 32);
      visit(i, dropout.Keeps(rows[0], hash)), visit(i + 2, dropout.Keeps(rows[1], hash));
    }
  }

  // The weights that stay are scaled up only in StoreResults.
  template <int kColumns>
  __device__ void ApplyDropout(Fragment<kColumns>& weights, const Step& step) const {
    if (!has_dropout()) return;
    ForEachDropoutDraw<kColumns>(
        step, [&](int i, bool keeps) { weights.at[i] = keeps ? weights.at[i] : 0; });
  }

  template <int kDims>
  __device__ void StoreResults(Fragment<kDims>& sums, const OnlineSoftmax<T>& softmax,
                               const ForwardResults& results, int first_dim = 0) const {
    const Problem& problem = pass_.problem;
    const Heads& out = results.out;
    const float sink = SinkOf(problem, work_.row, work_.head);
    const SoftmaxStats upper = softmax.stats(0), lower = softmax.stats(1);
    const auto normalizer = [&](int thread_row) {
      const SoftmaxStats stats{thread_row ? lower.row_max : upper.row_max,
                               thread_row ? lower.sum : upper.sum};
      return exists(thread_row) ? Normalizer(stats, sink, pass_.scoring)
                                : Normalizer({0, 0}, -Infinity(), pass_.scoring);
    };
    // Past the end of a packed row lies the next one.
    const RowSlots slots{problem.TokenSlot(out, work_.row, 0),
                         problem.is_packed() ? work_.band.outer_end : out.tokens};
    const float keep_scale = pass_.scoring.keep_scale;
    Store(sums, normalizer(0).inverse() * keep_scale, normalizer(1).inverse() * keep_scale, out,
          slots, first_dim);
    // Two lanes of each quad store the statistics of one row each.
    const int thread_row = Lane() % kQuad;
    if (first_dim == 0 && thread_row < 2 && position(thread_row) < slots.count)
      normalizer(thread_row).Store(results, Index(out, slots, thread_row), pass_.scoring);
  }

  // Results have every row of the problem, so the row needs no Wrap.
  template <int kDims>
  __device__ void StoreGradient(Fragment<kDims>& sums, float factor, const Heads& target,
                                int first_dim = 0) const {
    Store(sums, exists(0) ? factor : 0, exists(1) ? factor : 0, target,
          {int64_t{work_.row} * target.tokens, target.tokens}, first_dim);
  }

 protected:
  // The slots of a result that belong to the row.
  struct RowSlots {
    int64_t first;
    int count;
  };

  __device__ int64_t Index(const Heads& result, RowSlots slots, int thread_row) const {
    return result.Index(slots.first + position(thread_row), work_.head);
  }

  __device__ RowCoords CoordsIn(const Step& step) const {
    return {work_.row, {step.head, step.head}, {position(0), position(1)}};
  }

  template <int kColumns>
  __device__ void ApplyMask(Fragment<kColumns>& scores, const Step& step) const {
    const Problem& problem = pass_.problem;
    const RowCoords coords = CoordsIn(step);
    VisibilityMask<kColumns> visible(work_.band, coords, step.origin, step.begin);
    if (problem.mask.present()) {
      const MaskBits& bits = kKeysOuter ? pass_.block_mask.by_key : pass_.block_mask.by_query;
      const int64_t matrix = problem.mask.Matrix(coords.row, problem.rows_per_element, step.head);
#pragma unroll
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        const uint32_t* line = bits.Line(matrix, coords.positions[thread_row]);
        const auto word = [&](int i) {
          return line[Clamp((step.origin >> 5) + i, 0, bits.line_words - 1)];
        };
#pragma unroll
        for (int i = 0; i < visible.kWords; ++i) {
          visible.words[thread_row][i] &= __funnelshift_r(word(i), word(i + 1), step.origin);
        }
      }
    }
    visible.template MaskOtherSegments<kKeysOuter>(problem, coords, step.origin);
    if (kIsGeneral && !kKeysOuter)
      visible.MaskNewTokens(problem, coords, step.origin - work_.band.high);
    visible.Apply(scores);
  }

  template <int kDims>
  __device__ void Store(Fragment<kDims>& sums, float upper_factor, float lower_factor,
                        const Heads& target, RowSlots slots, int first_dim) const {
    sums.ForEach([&](float& x, int thread_row, int) {
      x = ScaleOrClear(x, thread_row ? lower_factor : upper_factor);
    });
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      char* head = target.data + Index(target, slots, thread_row) * target.dims * sizeof(T);
      StoreRow<T>(sums, thread_row, target, position(thread_row) < slots.count ? head : nullptr,
                  first_dim);
    }
  }

  const AttentionPass& pass_;
  const WorkTile& work_;
  int warp_;
};

}  // namespace jaxops::attention
