// Computes the scores of a query tile against a key tile. The bias and all masks are first combined
// into one matrix of additive offsets, which also shows whether the tile can be skipped.
#include "ops/attention/cpu/tiles.h"

#include <span>

#include "common/cpu/exponentials.h"

namespace jaxops::attention {
namespace {

// Returns the flat index of one (query, key) pair in a bias or mask.
int64_t IndexOf(const Problem& problem, const PairwiseArray& pairs, int row, int token, int head,
                int key) {
  return pairs.Matrix(row, problem.rows_per_element, head) * pairs.matrix_size() +
         int64_t{token} * pairs.query_stride() + key * pairs.key_stride();
}

template <class T>
void HideUnless(T* offsets, int count, auto is_visible) {
#pragma omp simd
  for (int i = 0; i < count; ++i) offsets[i] = is_visible(i) ? offsets[i] : -kInfinity<T>;
}

// Fills one query's offsets for a range of keys within its band.
template <class T>
void FillQueryOffsets(const Problem& problem, int row, int token, int head, Range keys,
                      T* offsets) {
  const int count = keys.size();
  if (const PairwiseArray& bias = problem.bias; bias.present()) {
    const char* first = bias.data + IndexOf(problem, bias, row, token, head, keys.begin) *
                                        BytesOf(problem.bias_type);
    ReadFloats(problem.bias_type, first, bias.key_stride() ? count : 1, offsets);
    if (!bias.key_stride()) std::fill_n(offsets + 1, count - 1, offsets[0]);
  } else {
    std::fill_n(offsets, count, T{0});
  }
  if (const PairwiseArray& mask = problem.mask; mask.present()) {
    const char* first = mask.data + IndexOf(problem, mask, row, token, head, keys.begin);
    if (mask.key_stride()) {
      HideUnless(offsets, count, [=](int i) { return first[i] != 0; });
    } else if (*first == 0) {
      std::fill_n(offsets, count, -kInfinity<T>);
    }
  }
  if (problem.query_segments.present()) {
    const int32_t query_id = problem.query_segments.Row(row)[token];
    const int32_t* key_ids = problem.key_segments.Row(row) + keys.begin;
    HideUnless(offsets, count, [=](int i) { return key_ids[i] == query_id; });
  }
  HideNewTokens(problem, row, token, keys, offsets);
}

}  // namespace

template <class T>
Scorer<T>::Scorer(const Problem& problem)
    : keys(MaxTileKeys(problem), problem.key.dims),
      values(MaxTileKeys(problem), problem.value.dims),
      scores(MaxTileKeys(problem), QueryTiling(problem).lanes()),
      cap_derivatives(problem.softcap > 0 ? MaxTileKeys(problem) : 0, QueryTiling(problem).lanes()),
      problem_(problem),
      queries_(problem.query.dims, QueryTiling(problem).lanes()),
      offsets_(QueryTiling(problem).lanes(), MaxTileKeys(problem)) {}

template <class T>
void Scorer<T>::SetQueries(const QueryTile& tile) {
  tile_ = tile;
  band_ = problem_.BandOf(tile.row);
  tile.ForEachQuery([&](int lane, int token, int head) {
    ReadQuery(problem_, tile.row, token, head, queries_[0] + lane, queries_.stride());
  });
}

template <class T>
bool Scorer<T>::Score(Range tile) {
  const bool has_offsets = problem_.bias.present() || problem_.mask.present() ||
                           problem_.query_segments.present() ||
                           !MaskedKeys(problem_, tile_.row, tile_.tokens.begin, tile).empty() ||
                           !band_.AllSeeAll(tile_.tokens, tile);
  if (has_offsets && (SegmentsAreDisjoint(tile) || !FillOffsets(tile))) return false;
  Read(problem_.key, tile, keys);
  Read(problem_.value, tile, values);
  MatrixProduct<T>{.left = keys.view(),
                   .right = queries_.view(),
                   .rows = tile.size(),
                   .depth = problem_.key.dims,
                   .columns = tile_.lanes(),
                   .scale = static_cast<T>(problem_.scale)}
      .WriteTo(scores.view());
  if (problem_.softcap > 0) Cap(tile.size());
  if (has_offsets) AddOffsets(tile.size());
  return true;
}

// Rules out most tiles of packed sequences without testing each pair.
template <class T>
bool Scorer<T>::SegmentsAreDisjoint(Range tile) const {
  if (!problem_.query_segments.present()) return false;
  const auto bounds = [&](const RowIntegers& segments, Range range) {
    return std::ranges::minmax(std::span(segments.Row(tile_.row) + range.begin, range.size()));
  };
  const auto query_ids = bounds(problem_.query_segments, tile_.tokens);
  const auto key_ids = bounds(problem_.key_segments, tile);
  return query_ids.max < key_ids.min || key_ids.max < query_ids.min;
}

// Returns whether any pair is visible.
template <class T>
bool Scorer<T>::FillOffsets(Range tile) {
  bool any_visible = false;
  WithSimd([&](auto) {
    tile_.ForEachQuery([&](int lane, int token, int head) {
      std::fill_n(offsets_[lane], tile.size(), -kInfinity<T>);
      const Range seen = Overlap(tile, band_.SeenBy(token));
      if (seen.empty()) return;
      T* offsets = offsets_[lane] + (seen.begin - tile.begin);
      FillQueryOffsets(problem_, tile_.row, token, head, seen, offsets);
      any_visible =
          any_visible || std::count(offsets, offsets + seen.size(), -kInfinity<T>) < seen.size();
    });
  });
  return any_visible;
}

template <class T>
void Scorer<T>::Read(const Heads& heads, Range tile, Matrix<T>& to) const {
  WithSimd([&](auto) {
    for (int key = tile.begin; key < tile.end; ++key) {
      const auto [array, slot] = problem_.Locate(&heads == &problem_.value, tile_.row, key);
      ReadSlot(*array, slot, tile_.key_head, to[key - tile.begin]);
    }
  });
}

template <class T>
void Scorer<T>::Cap(int key_count) {
  const T cap = problem_.softcap;
  WithLanes<T>(tile_.lanes(), [&](int width) {
    for (int key = 0; key < key_count; ++key) {
      T *score = scores[key], *derivative = cap_derivatives[key];
#pragma omp simd
      for (int lane = 0; lane < width; ++lane) {
        const T tanh = Tanh(score[lane] / cap);
        score[lane] = cap * tanh;
        derivative[lane] = (1 - tanh) * (1 + tanh);
      }
    }
  });
}

template <class T>
void Scorer<T>::AddOffsets(int key_count) {
  const int lanes = tile_.lanes();
  const int64_t stride = offsets_.stride();
  WithSimd([&](auto) {
    for (int key = 0; key < key_count; ++key) {
      T* score = scores[key];
      const T* offsets = offsets_[0] + key;
#pragma omp simd
      for (int lane = 0; lane < lanes; ++lane) {
        const T offset = offsets[lane * stride], sum = score[lane] + offset;
        score[lane] = offset == -kInfinity<T> ? offset : sum;
      }
    }
  });
}

template class Scorer<float>;
template class Scorer<double>;

}  // namespace jaxops::attention
