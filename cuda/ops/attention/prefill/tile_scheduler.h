// The tile scheduler, which sets the order in which the GPU processes the work tiles.
//
// Heads are processed in sections, so that the inner tiles that a section reads stay in the L2
// cache. Within a section, the tiles with the most work under a causal mask come first, so that the
// kernel ends with short ones.
#pragma once

#include <cmath>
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

// Some of the KV heads of all rows, in any order. Only the device knows how many there are.
struct HeadList {
  int* count = nullptr;
  int* heads = nullptr;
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
    constexpr int64_t kCachedBytes = 16 << 20;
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

  // In the single backward pass, each tile of a head follows the one before it. If it starts too
  // soon it must wait, and if it starts too late their sums have left the L2 cache. The sections
  // are therefore sized so that a head's tiles start about kLag steps apart. The last section must
  // be larger to balance the load, and its heads take turns in runs of several tiles.
  void Stagger(int64_t steps_per_tile, int multiprocessors) {
    constexpr double kLag = 2.5;
    const double heads = kLag * multiprocessors / steps_per_tile;
    section_heads_ = Clamp<double>(std::round(heads), 1, heads_);
    last_heads_ =
        Clamp<int64_t>(CeilDiv(kMinRounds * multiprocessors, tiles_), section_heads_, heads_);
    last_run_ = Clamp<double>(std::round(last_heads_ / heads), 1, tiles_);
  }

  // Leaves out the other KV heads and their query heads, if there is a list.
  void RestrictTo(HeadList list, const Problem& problem) {
    listed_ = list, per_listed_ = keys_outer_ ? 1 : problem.group();
  }

  JAXOPS_HD int max_work_tiles() const { return heads_ * tiles_; }
  JAXOPS_HD int work_tiles() const {
    return head_count() * (packed_.count ? *packed_.count : tiles_);
  }

  JAXOPS_HD WorkTile Locate(const Problem& problem, int index) const {
    // Sections are counted from the end, so that the last one is full.
    const int from_end = work_tiles() - 1 - index;
    if (packed_.count) {
      const auto [row, first] = packed_.firsts[from_end / heads_];
      return {row, from_end % heads_, {first, first + tile_}, problem.BandOf(row)};
    }
    const int first_head = from_end / (section_heads_ * tiles_) * section_heads_;
    const int heads = Min(section_heads_, head_count() - first_head),
              in_section = from_end - first_head * tiles_, head = first_head + in_section % heads;
    return At(problem, listed_.count ? ListedHead(head) : head, in_section / heads);
  }

  // Replaces Locate after a call of Stagger.
  JAXOPS_HD WorkTile LocateStaggered(const Problem& problem, int index) const {
    const int from_end = max_work_tiles() - 1 - index,
              before_last = from_end / tiles_ - last_heads_;
    const bool is_last = before_last < 0;
    const int first_head =
        is_last ? 0 : last_heads_ + before_last / section_heads_ * section_heads_;
    const int heads = is_last ? last_heads_ : Min(section_heads_, heads_ - first_head),
              full_run = is_last ? last_run_ : 1, in_section = from_end - first_head * tiles_;
    const int first_rank = in_section / (heads * full_run) * full_run,
              run = Min(full_run, tiles_ - first_rank), in_runs = in_section - first_rank * heads;
    return At(problem, first_head + in_runs / run, first_rank + in_runs % run);
  }

 private:
  // Each block should get this many tiles of a section.
  static constexpr int64_t kMinRounds = 3;

  JAXOPS_HD int head_count() const { return listed_.count ? *listed_.count * per_listed_ : heads_; }

  JAXOPS_HD int ListedHead(int i) const {
    return listed_.heads[i / per_listed_] * per_listed_ + i % per_listed_;
  }

  // `head` counts the heads of all rows, and `rank` the tiles from that with the least work.
  JAXOPS_HD WorkTile At(const Problem& problem, int head, int rank) const {
    const int row = head / row_heads_, first = (keys_outer_ ? tiles_ - 1 - rank : rank) * tile_;
    const Band band = problem.BandOf(row);
    return {row, head % row_heads_, {first, first + tile_}, keys_outer_ ? band.Transposed() : band};
  }

  bool keys_outer_;
  int tile_, tiles_, row_heads_, heads_, section_heads_;
  int last_heads_ = 0, last_run_ = 0;  // Of the last section, if staggered.
  PackedTiles packed_;
  HeadList listed_;
  int per_listed_ = 1;
};

}  // namespace jaxops::attention
