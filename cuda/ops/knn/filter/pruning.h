// Pruning skips a whole pair of tiles, based on the gap between them along the line through the
// centres of their groups. docs/internals/exact-knn.md derives the bound.
#pragma once

#include "common/atomics.h"
#include "ops/knn/filter/schedule.h"

namespace jaxops::knn {

// Each float is the maximum over the tile's rows, rounded up.
struct alignas(16) TileSummary {
  int32_t group;
  float half_norm;    // Half of a squared norm.
  float slack;        // half_norm - bias
  float query_bound;  // half_norm + threshold
};

struct GroupedTiles {
  TileSummary* summaries;
  // (tiles, groups): the minimum over a tile of row . (its own centre - that group's centre).
  float* min_projections;
};

// The state of grouping, which is decided on the device.
struct Grouping {
  bool enabled;  // If not, the rows stay shuffled.
  Schedule schedule;
  int64_t visited = 0;  // Pairs of tiles that were not pruned.
};

struct Pruning {
  Grouping* grouping = nullptr;  // Null in a search that is too small to try.
  int groups = 0;
  GroupedTiles queries{}, data{};
  int32_t* home_tiles = nullptr;  // The first data tile of each group.
  float* centre_distances =
      nullptr;  // (groups, groups): squared distances of the centres, rounded up.

  JAXOPS_HD bool is_on() const { return grouping && grouping->enabled; }

  JAXOPS_HD void CountVisited(int tiles) const {
    if (tiles > 0 && is_on()) AtomicAdd(grouping->visited, tiles);
  }

  JAXOPS_HD float PrunedFraction() const {
    const Schedule schedule = grouping->schedule;
    const double all = static_cast<double>(schedule.query_tiles) * schedule.offsets();
    return is_on() && all > 0 ? 1 - grouping->visited / all : 0;
  }

  // Whether no query of the tile is still active.
  JAXOPS_HD bool IsIdle(int64_t tile) const {
    return queries.summaries[tile].query_bound < -0x1p127f;
  }

  JAXOPS_HD bool CanSkip(int64_t query_tile, int64_t data_tile, bool mirrored) const {
    const TileSummary q = queries.summaries[query_tile], x = data.summaries[data_tile];
    const double gap = double{queries.min_projections[query_tile * groups + x.group]} +
                       data.min_projections[data_tile * groups + q.group];
    const double lowest = gap * gap / (2 * double{centre_distances[q.group * groups + x.group]});
    return gap > 0 && lowest > double{q.query_bound} + x.slack &&
           (!mirrored || lowest > double{x.query_bound} + q.slack);
  }
};

struct TilePair {
  int32_t data_tile : 31;  // Negative if there is nothing to do.
  uint32_t mirrored : 1;
};

// The data tiles that one query tile is multiplied by in a round.
class TileSchedule {
 public:
  // `planned` is the schedule for the largest possible number of tiles.
  JAXOPS_HD TileSchedule(Schedule planned, const Pruning& pruning, Round round, int tile_order)
      : pruning_(pruning),
        prunes_(pruning.is_on()),
        schedule_(pruning.grouping ? pruning.grouping->schedule : planned),
        round_(round),
        tile_order_(planned.first_tile + tile_order) {
    if (tile_order >= planned.query_tiles ||
        (pruning.grouping && tile_order_ >= schedule_.query_tiles))
      return;
    query_tile_ = schedule_.query_tile(round, tile_order_);
    home_ = prunes_ && !schedule_.symmetric
                ? pruning.home_tiles[pruning.queries.summaries[query_tile_].group]
                : query_tile_ % schedule_.data_tiles;
  }

  JAXOPS_HD int query_tile() const { return query_tile_; }

  JAXOPS_HD TilePair operator[](int offset) const {
    const int tile = query_tile_ < 0 ? -1 : schedule_.data_tile(round_, tile_order_, home_, offset);
    const bool mirrored = schedule_.mirrored(round_, offset);
    if (tile < 0 || !prunes_) return {tile, mirrored};
    const bool is_idle = pruning_.IsIdle(query_tile_) && (!mirrored || pruning_.IsIdle(tile));
    const bool skips = is_idle || (round_.far && pruning_.CanSkip(query_tile_, tile, mirrored));
    return {skips ? -1 : tile, mirrored};
  }

 private:
  const Pruning& pruning_;
  bool prunes_;
  Schedule schedule_;
  Round round_;
  int tile_order_, query_tile_ = -1, home_ = 0;
};

}  // namespace jaxops::knn
