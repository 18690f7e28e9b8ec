// The order in which the filter meets the pairs.
//
// Rows are shuffled into tiles. Query tile i meets data tile (i + offset) mod tiles, for offsets in
// rounds that double in length. As each round is a random sample as large as all before it, about k
// of its rows beat a query's k-th best so far, however the data was ordered.
#pragma once

#include <bit>

#include "common/portable.h"

namespace jaxops {

inline constexpr int kTileRows = 128;

// A fixed pseudo-random permutation of [0, size).
class Shuffle {
 public:
  explicit Shuffle(int64_t size) : size_(size), bits_(Max<int>(std::bit_width(size_ - 1), 2)) {}

  JAXOPS_HD uint32_t operator()(uint32_t position) const {
    // Each step permutes the integers of `bits_` bits. Repeating them leads back below `size_`.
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
};

struct Schedule {
  int query_tiles, data_tiles;
  // Whether the queries are the data. One product then serves a pair in both directions.
  bool symmetric;

  int offsets() const { return symmetric ? data_tiles / 2 + 1 : data_tiles; }

  JAXOPS_HD int data_tile(int query_tile, int offset) const {
    return (query_tile + offset) % data_tiles;
  }

  // Whether this offset also stands for its negative, which the schedule leaves out.
  JAXOPS_HD bool mirrored(int offset) const {
    return symmetric && offset > 0 && 2 * offset < data_tiles;
  }

  // Every pair of the first round passes, so it is as long as a list has room for.
  Round first(int capacity) const {
    const int tiles = capacity / kTileRows;
    return {0, Min(symmetric ? (tiles + 1) / 2 : tiles, offsets())};
  }

  // Empty after the last round, which takes in a short remainder.
  Round after(Round round) const {
    return {round.end, 2 * offsets() <= 5 * round.end ? offsets() : 2 * round.end};
  }
};

}  // namespace jaxops
