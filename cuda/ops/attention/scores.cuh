// Turns a fragment of dot products into scores: applies the scale, the softcap and the bias
// (together, the score_mod), and masks hidden pairs. NVRTC can compile this header.
//
// A fragment's rows are outer positions, and its columns are inner positions that start at `origin`
// (see Band). The queries are the outer axis unless kKeysOuter is set. Each thread holds elements
// of two rows, and `thread_row` (0 or 1) selects one of them.
#pragma once

#include "common/gpu/tanh.cuh"
#include "ops/attention/rows.cuh"

namespace jaxops::attention {

inline constexpr float kLog2E = 1.4426950408889634f;

// Without a score_mod, the scores stay raw dot products, and the scale is applied for free in the
// exponent. A bias, a softcap, or a scale that is extreme or not positive needs a score_mod.
struct Scoring {
  bool has_score_mod;
  float scale, cap, scale_over_cap;
  float softmax_scale,
      softmax_scale_log2;  // The factor that scores still need before e^x, and before 2^x.
  float keep_scale;        // Of dropout.

  JAXOPS_HD explicit Scoring(const Problem& problem)
      : has_score_mod(problem.bias.present() || problem.softcap > 0 ||
                      !(kMinFoldedScale < problem.scale && problem.scale < kMaxFoldedScale)),
        scale(problem.scale),
        cap(problem.softcap),
        scale_over_cap(problem.softcap > 0 ? problem.scale / problem.softcap : 0),
        softmax_scale(has_score_mod ? 1 : problem.scale),
        softmax_scale_log2(has_score_mod ? kLog2E : problem.scale * 1.4426950408889634),
        keep_scale(problem.dropout.present() ? problem.dropout.keep_scale : 1) {}
};

// The batch row, query heads and outer positions of a thread's two fragment rows.
struct RowCoords {
  int row, heads[2], positions[2];
};

// Calls visit(score, the matching element of `pairs`). Positions past the end read the last
// element.
template <class Element, bool kKeysOuter, int kColumns, class Visit>
__device__ void ForEachPair(Fragment<kColumns>& scores, const Problem& problem,
                            const PairwiseArray& pairs, const RowCoords& coords, int origin,
                            Visit visit) {
  const int outer = kKeysOuter ? pairs.keys : pairs.queries,
            inner = kKeysOuter ? pairs.queries : pairs.keys;
  const uint32_t line_bytes = pairs.keys * sizeof(Element);
  const uint64_t outer_stride = kKeysOuter ? sizeof(Element) : line_bytes;
  const uint64_t inner_stride = kKeysOuter ? line_bytes : sizeof(Element);
  const char* lines[2];
#pragma unroll
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const int64_t matrix =
        pairs.Matrix(coords.row, problem.rows_per_element, coords.heads[thread_row]);
    lines[thread_row] = pairs.data + matrix * pairs.matrix_size() * sizeof(Element) +
                        Min(coords.positions[thread_row], outer - 1) * outer_stride;
  }
  const uint32_t first = origin + FirstFragmentColumn(), last = inner - 1;
  // In most steps of the tiled kernels, a load at a constant offset can read two elements of a
  // bias.
  if constexpr (!kKeysOuter && kColumns >= 64 && sizeof(Element) > 1) {
    using Two = typename Conditional<sizeof(Element) == 2, uint32_t, uint64_t>::Type;
    if (0 <= origin && origin + kColumns <= inner && (origin | inner) % 2 == 0 &&
        IsAligned(pairs.data, sizeof(Two))) {
      return scores.ForEach([&](float& score, int thread_row, int column) {
        const Two* line = reinterpret_cast<const Two*>(lines[thread_row]) + first / 2;
        visit(score, BitCast<Vector<Element, 2>>(line[column / 2]).at[column % 2]);
      });
    }
  }
  scores.ForEach([&](float& score, int thread_row, int column) {
    visit(score, *reinterpret_cast<const Element*>(lines[thread_row] +
                                                   Min(first + column, last) * inner_stride));
  });
}

// Scores are mostly far below the cap, so with kHasFastPath a warp checks for that first. The
// result is the same.
template <bool kHasFastPath, int kColumns, class OnCapDerivative>
__device__ void ApplySoftcap(Fragment<kColumns>& scores, const Scoring& scoring,
                             OnCapDerivative on_cap_derivative) {
  float largest = 0;
  scores.ForEach([&](float& score, int, int) {
    score = __fmul_rn(score, scoring.scale_over_cap), largest = fmaxf(largest, fabsf(score));
  });
  if (kHasFastPath && !Uniform(largest >= kSmallTanhLimit)) {
    scores.ForEach([](float& score, int, int) { score = SmallTanh(score); });
  } else {
    scores.ForEach([](float& score, int, int) { score = Tanh(score); });
  }
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    on_cap_derivative(i, 1 - scores.at[i] * scores.at[i]);
    scores.at[i] = __fmul_rn(scoring.cap, scores.at[i]);
  }
}

// If there is a softcap, this calls on_cap_derivative(i, its derivative at element i). No
// multiplication is contracted into an FMA, so that all kernels round alike.
template <class T, bool kKeysOuter, int kColumns, class OnCapDerivative>
__device__ void ApplyScoreMod(Fragment<kColumns>& scores, const Problem& problem,
                              const Scoring& scoring, const RowCoords& coords, int origin,
                              OnCapDerivative on_cap_derivative) {
  if (scoring.cap > 0) {
    ApplySoftcap<kIsHalf<T> && kColumns >= 64>(scores, scoring, on_cap_derivative);
  } else {
    scores.ForEach([&](float& score, int, int) { score = __fmul_rn(score, scoring.scale); });
  }
  if (!problem.bias.present()) return;
  // A bias of -inf must hide the key even if the score is NaN or inf.
  const auto add = [](float& score, auto bias) {
    score = Widen(bias) == -Infinity() ? -Infinity() : score + Widen(bias);
  };
  if (kIsHalf<T> && problem.bias_type == kTypeOf<T>) {
    ForEachPair<T, kKeysOuter>(scores, problem, problem.bias, coords, origin, add);
  } else {
    ForEachPair<float, kKeysOuter>(scores, problem, problem.bias, coords, origin, add);
  }
}

template <class T, bool kKeysOuter = false, int kColumns>
__device__ void ApplyScoreMod(Fragment<kColumns>& scores, const Problem& problem,
                              const Scoring& scoring, const RowCoords& coords, int origin) {
  ApplyScoreMod<T, kKeysOuter>(scores, problem, scoring, coords, origin, [](int, float) {});
}

// One bit for each column of a thread's two rows, set if the pair is visible.
template <int kColumns>
struct VisibilityMask {
  static constexpr int kWords = (kColumns + 31) / 32;

  uint32_t words[2][kWords];

  // Sets the bits of the columns that are in the band and not before position `begin`.
  __device__ VisibilityMask(const Band& band, const RowCoords& coords, int origin, int begin) {
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const Range seen = band.SeenBy(coords.positions[thread_row]);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int first = origin + 32 * i;
        words[thread_row][i] = LowBits(seen.end - first) & ~LowBits(Max(seen.begin, begin) - first);
      }
    }
  }

  template <bool kKeysOuter>
  __device__ void MaskOtherSegments(const Problem& problem, const RowCoords& coords, int origin) {
    const RowIntegers& outer = kKeysOuter ? problem.key_segments : problem.query_segments;
    const RowIntegers& inner = kKeysOuter ? problem.query_segments : problem.key_segments;
    if (!outer.present()) return;
    const int32_t *outer_ids = outer.Row(coords.row), *inner_ids = inner.Row(coords.row);
    const int32_t ids[] = {outer_ids[Min(coords.positions[0], outer.width - 1)],
                           outer_ids[Min(coords.positions[1], outer.width - 1)]};
#pragma unroll 1
    for (int pair = FirstFragmentColumn(); pair < Min(kColumns, 32); pair += 8) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const int bit = pair + i % 2;
        const int32_t id = inner_ids[Min<uint32_t>(origin + i / 2 * 32 + bit, inner.width - 1)];
        if (id != ids[0]) words[0][i / 2] &= ~(1u << bit);
        if (id != ids[1]) words[1][i / 2] &= ~(1u << bit);
      }
    }
  }

  // Column 0 is new token `first`, which is negative for an older one.
  __device__ void MaskNewTokens(const Problem& problem, const RowCoords& coords, int first) {
    if (!problem.new_mask.present() || first + kColumns <= 0) return;
#pragma unroll 1
    for (int i = 0; i < Min(kColumns, 32) / kQuad; ++i) {
      const int bit = FirstFragmentColumn() + i / 2 * 8 + i % 2;
#pragma unroll
      for (int j = 0; j < 2 * kWords; ++j) {
        if (problem.HidesNewToken(coords.row, coords.positions[j % 2], first + j / 2 * 32 + bit))
          words[j % 2][j / 2] &= ~(1u << bit);
      }
    }
  }

  __device__ void Apply(Fragment<kColumns>& scores) const {
    scores.ForEach([&](float& score, int thread_row, int column) {
      if (!(words[thread_row][column / 32] >> FirstFragmentColumn() & 1u << column % 32))
        score = -Infinity();
    });
  }
};

}  // namespace jaxops::attention
