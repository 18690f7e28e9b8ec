// The order in which the filter visits the pairs of tiles.
//
// A query tile is multiplied by the data tile at each offset from it, in rounds that grow in
// length. The rows are shuffled, so each round is a random sample. If it is as large as all earlier
// rounds together, about k of its rows beat a query's k-th best so far, however the data was
// ordered.
//
// If the rows are grouped, the first (near) rounds go in order through a query's own group. The
// later (far) rounds scatter their offsets, so that each samples all groups evenly.
#pragma once

#include <bit>

#include "common/portable.h"

namespace jaxops::knn {

inline constexpr int kTileRows = 128;

// A fixed pseudo-random permutation of [0, size).
class Shuffle {
 public:
  explicit Shuffle(int64_t size) : size_(size), bits_(Max<int>(std::bit_width(size_ - 1), 2)) {}

  JAXOPS_HD uint32_t operator()(uint32_t position) const {
    // Cycle walking: each step permutes `bits_`-bit integers, until one is below `size_`.
    do {
      for (uint32_t step = 1; step <= 3; ++step) {
        position = (position * 0x9e3779b1u + Scramble(step)) & (~0u >> (32 - bits_));
        position ^= position >> (bits_ / 2);
      }
    } while (position >= size_);
    return position;
  }

 private:
  uint32_t size_;
  int bits_;
};

struct Round {
  int begin, end;  // Offsets.
  bool far = false;
  // Only sets thresholds. It is never mirrored, so it visits the tiles on both sides of the
  // query's.
  bool seeds = false;
};

struct Schedule {
  int query_tiles, data_tiles;
  // Whether the queries are the data. One dot product then serves a pair in both directions.
  bool symmetric;
  double growth = 2;   // From round to round.
  int near = 0;        // The offsets before the far rounds, which start again from 0. None if 0.
  int stride = 1;      // Of the far rounds. It has no factor in common with data_tiles.
  int first_tile = 0;  // Of the queries, if only some take part.

  JAXOPS_HD int offsets() const { return symmetric ? data_tiles / 2 + 1 : data_tiles; }

  // Orders the query tiles so that consecutive ones visit nearly the same data tiles.
  JAXOPS_HD int query_tile(Round round, int tile_order) const {
    return round.far && symmetric ? Scatter(tile_order) : tile_order;
  }

  // `home` is the data tile at which the near rounds of the query tile start. Returns -1 for an
  // offset that is to be skipped.
  JAXOPS_HD int data_tile(Round round, int tile_order, int home, int offset) const {
    if (offset >= offsets()) return -1;
    if (round.seeds && symmetric)
      return (home + (offset % 2 ? offset / 2 + 1 : data_tiles - offset / 2)) % data_tiles;
    if (!round.far) return (home + offset) % data_tiles;
    const int tile = Scatter(tile_order + offset), ahead = (tile - home + data_tiles) % data_tiles;
    return ahead < near || (symmetric && data_tiles - ahead < near) ? -1 : tile;
  }

  // Whether this offset also stands for its negative, which the schedule leaves out.
  JAXOPS_HD bool mirrored(Round round, int offset) const {
    return symmetric && !round.seeds && offset > 0 && 2 * offset < data_tiles;
  }

  // The first round, in which a query meets at most this many rows.
  Round first(int rows) const {
    const int tiles = rows / kTileRows;
    return {0, Clamp(symmetric ? (tiles + 1) / 2 : tiles, 1, offsets())};
  }

  // The next round, or an empty one after the last. Unless the growth is slow, to suit short lists,
  // the last round absorbs a short remainder.
  Round after(Round round) const {
    const bool is_slow = growth < 2;
    const int grown = Max<int>(growth * round.end, round.end + 1);
    const int end = offsets() <= (is_slow ? grown : 1.25 * grown) ? offsets() : grown;
    if (round.far || near == 0) return {round.end, end, round.far};
    return round.end < near ? Round{round.end, Min(end, near)}
                            : Round{0, is_slow ? end - near : end, true};
  }

  // A stride near the golden ratio spreads its multiples most evenly.
  JAXOPS_HD static int EvenStride(int tiles) {
    for (int stride = static_cast<int>(tiles * 0.6180339887) + 1;; ++stride) {
      int divisor = tiles;
      for (int rest = stride; rest != 0;) {
        const int next = divisor % rest;
        divisor = rest, rest = next;
      }
      if (divisor == 1) return stride;
    }
  }

 private:
  JAXOPS_HD int Scatter(int index) const { return int64_t{index} * stride % data_tiles; }
};

}  // namespace jaxops::knn
