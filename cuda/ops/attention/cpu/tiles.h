// The tiling of the CPU kernels, and the scores of a query tile against a key tile.
//
// A query tile is a range of tokens in the query heads that share a KV head. Each query has a SIMD
// lane, which is one column of every matrix. With this layout the softmax needs no horizontal
// reduction, a head may have any size, and keys and values are read once per GQA group and never
// transposed.
#pragma once

#include <array>

#include "common/cpu/simd.h"
#include "ops/attention/cpu/heads.h"

namespace jaxops::attention {

// A multiple of three vectors in every instruction set.
inline constexpr int kTileLanes = 96;
inline constexpr int kTileKeys = 64;

template <class T>
using PerLane = std::array<T, kTileLanes>;

// Calls body(width) inside WithSimd. The width is `lanes`, rounded up to whole vectors.
template <class T>
void WithLanes(int lanes, auto body) {
  WithSimd([&](auto bytes) { body(static_cast<int>(RoundUp(lanes, bytes() / sizeof(T)))); });
}

// Returns chunk `index` of [0, extent), divided into chunks of `size`.
inline Range ChunkOf(int extent, int size, int index) {
  return {index * size, index * size + Min(size, extent - index * size)};
}

struct QueryTile {
  int row, key_head;
  Range tokens, heads;

  int lanes() const { return tokens.size() * heads.size(); }

  // Within gives the queries before the row's length, with their lanes unchanged. Past gives the
  // rest.
  QueryTile Within(const Band& band) const { return With({0, band.outer_end}); }
  QueryTile Past(const Band& band) const { return With({band.outer_end, tokens.end}); }

  // Calls body(lane, token, head).
  void ForEachQuery(auto body) const {
    for (int lane = 0, token = tokens.begin; token < tokens.end; ++token) {
      for (int head = heads.begin; head < heads.end; ++head) body(lane++, token, head);
    }
  }

 private:
  QueryTile With(Range kept) const { return {row, key_head, Overlap(tokens, kept), heads}; }
};

// The tiles of the queries that share one KV head of one row, numbered in token-major order.
struct QueryTiling {
  explicit QueryTiling(const Problem& problem)
      : group(problem.group()),
        tokens(problem.query.tokens),
        tile_heads(Min(group, kTileLanes)),
        tile_tokens(Min(tokens, kTileLanes / tile_heads)),
        head_tiles(CeilDiv(group, tile_heads)),
        token_tiles(CeilDiv(tokens, tile_tokens)) {}

  int64_t count() const { return int64_t{token_tiles} * head_tiles; }
  int lanes() const { return tile_tokens * tile_heads; }

  QueryTile Tile(int row, int key_head, int64_t index) const {
    const Range heads = ChunkOf(group, tile_heads, index % head_tiles);
    return {row,
            key_head,
            ChunkOf(tokens, tile_tokens, index / head_tiles),
            {key_head * group + heads.begin, key_head * group + heads.end}};
  }

  int group, tokens, tile_heads, tile_tokens, head_tiles, token_tiles;
};

// Cuts `keys` at the multiples of kTileKeys, and calls body(tile) for each tile in order.
void ForEachKeyTile(Range keys, auto body) {
  for (int begin = keys.begin, end; begin < keys.end; begin = end) {
    end = Min<int>(RoundUp(begin + 1, kTileKeys), keys.end);
    body(Range{begin, end});
  }
}

// The keys that Problem::new_mask may hide from a query, or from any later one.
inline Range MaskedKeys(const Problem& problem, int row, int token, Range keys) {
  const int size = problem.new_mask.keys;
  if (token >= size) return {0, 0};
  const int offset = Clamp(problem.Offset(row), -kMaxTokens, kMaxTokens);
  return Overlap(keys, {offset, offset + Min(size, kMaxTokens)});
}

// Sets a query's score to -inf for each of the keys that Problem::new_mask hides.
template <class T>
void HideNewTokens(const Problem& problem, int row, int token, Range keys, T* scores) {
  const Range masked = MaskedKeys(problem, row, token, keys);
  for (int key = masked.begin; key < masked.end; ++key) {
    if (problem.HidesNewToken(row, token, key - problem.Offset(row)))
      scores[key - keys.begin] = -kInfinity<T>;
  }
}

// The approximate number of operations per pair of a query and a key.
inline int64_t PairCost(const Problem& problem) { return problem.key.dims + problem.value.dims; }

// Computes the scores of a pair of tiles in one thread's buffers. The forward and backward passes
// both use it, so their scores have identical bits. Otherwise the weights of huge scores would
// differ between them.
template <class T>
class Scorer {
 public:
  explicit Scorer(const Problem& problem);

  // The tile must lie within the row's length.
  void SetQueries(const QueryTile& tile);

  // Fills the matrices below for a key tile within the row's length. If all pairs are hidden, it
  // returns false without reading any key or value.
  bool Score(Range tile);

  Matrix<T> keys, values;     // (keys, H) and (keys, V)
  Matrix<T> scores;           // (keys, lanes), and -inf for a hidden pair.
  Matrix<T> cap_derivatives;  // (keys, lanes): the derivative of the softcap, if there is one.

 private:
  bool SegmentsAreDisjoint(Range tile) const;
  bool FillOffsets(Range tile);
  void Read(const Heads& heads, Range tile, Matrix<T>& to) const;
  void Cap(int key_count);
  void AddOffsets(int key_count);

  const Problem& problem_;
  QueryTile tile_;
  Band band_;
  Matrix<T> queries_;  // (H, lanes)
  Matrix<T> offsets_;  // (lanes, keys): the bias or 0, and -inf for a hidden pair.
};

inline int MaxTileKeys(const Problem& problem) { return Min(problem.keys, kTileKeys); }

}  // namespace jaxops::attention
