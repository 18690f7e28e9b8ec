// The tile scheduler, which sets the order in which the GPU processes the work tiles.
//
// Heads are processed in sections, so that the inner tiles that a section reads stay in the L2
// cache. Within a section, the tiles with the most work under a causal mask come first, so that the
// kernel ends with short ones.
#pragma once

#include <stdexcept>

#include "common/arena.h"
#include "common/device.h"
#include "common/portable.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

// A block's unit of work: a range of outer positions in one head of one row.
struct WorkTile {
  int row, head;
  Range outer;
  Band band;
};

// The query tiles of packed rows. Only the device knows how many there are.
struct PackedTiles {
  static constexpr int kMinTile = 16;

  int* count = nullptr;
  RowToken* firsts = nullptr;

  PackedTiles() = default;
  PackedTiles(const Problem& problem, Arena& scratch) {
    if (!problem.is_packed()) return;
    count = scratch.take<int>(1), firsts = scratch.take<RowToken>(MaxCount(problem, kMinTile));
  }

  static int64_t MaxCount(const Problem& problem, int tile) {
    const int64_t slots = problem.result_slots();
    return slots / tile + Min<int64_t>(problem.rows, slots / Max(problem.query_counts.begin, 1));
  }

  void List(const Gpu&, const Problem&, int tile) const;
};

class TileScheduler {
 public:
  // For packed rows, this launches the kernel that lists their tiles.
  TileScheduler(const Gpu& gpu, const Problem& problem, PackedTiles packed, bool keys_outer,
                int tile, int multiprocessors)
      : keys_outer_(keys_outer),
        tile_(tile),
        tiles_(CeilDiv(keys_outer ? problem.keys : problem.query.tokens, tile)),
        row_heads_(keys_outer ? problem.key.heads : problem.query.heads),
        packed_(packed) {
    if (problem.is_packed())
      tiles_ = PackedTiles::MaxCount(problem, tile), packed.List(gpu, problem, tile);
    constexpr int64_t kCachedBytes = 16 << 20, kMinRounds = 3;
    const int64_t heads = int64_t{problem.is_packed() ? 1 : problem.rows} * row_heads_;
    if (heads * tiles_ >= kGpuTileLimit) throw std::length_error("too many tiles");
    const int64_t pair_bytes = problem.key.head_bytes() + problem.value.head_bytes();
    const int64_t streamed = keys_outer ? pair_bytes * problem.query.tokens * problem.group()
                                        : CeilDiv(pair_bytes * problem.keys, problem.group());
    const int64_t wanted =
        Max(kCachedBytes / streamed, CeilDiv(kMinRounds * multiprocessors, Max(tiles_, 1)));
    section_heads_ = Min(RoundUp(wanted, keys_outer ? 1 : problem.group()), heads);
    heads_ = heads;
  }

  JAXOPS_HD int max_work_tiles() const { return heads_ * tiles_; }
  JAXOPS_HD int work_tiles() const { return heads_ * (packed_.count ? *packed_.count : tiles_); }

  JAXOPS_HD WorkTile Locate(const Problem& problem, int index) const {
    // Sections are counted from the end, so that the last one is full.
    const int from_end = work_tiles() - 1 - index;
    if (packed_.count) {
      const auto [row, first] = packed_.firsts[from_end / heads_];
      return {row, from_end % heads_, {first, first + tile_}, problem.BandOf(row)};
    }
    const int first_head = from_end / (section_heads_ * tiles_) * section_heads_;
    const int heads = Min(section_heads_, heads_ - first_head),
              in_section = from_end - first_head * tiles_;
    const int head = first_head + in_section % heads, row = head / row_heads_;
    const int first = (keys_outer_ ? tiles_ - 1 - in_section / heads : in_section / heads) * tile_;
    const Band band = problem.BandOf(row);
    return {row, head % row_heads_, {first, first + tile_}, keys_outer_ ? band.Transposed() : band};
  }

 private:
  bool keys_outer_;
  int tile_, tiles_, row_heads_, heads_, section_heads_;
  PackedTiles packed_;
};

}  // namespace jaxops::attention
