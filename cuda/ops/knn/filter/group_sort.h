// A stable counting sort that gives each group whole tiles, and fills them round-robin. Each thread
// counts one chunk of the items, so the order does not depend on timing.
#pragma once

#include "common/arena.h"
#include "ops/knn/filter/schedule.h"

namespace jaxops::knn {

struct GroupSort {
  int groups, chunk;
  int32_t* labels;  // The group of each item, which the caller fills in.
  int32_t* ranks;   // Among the items of the same chunk and group.
  int32_t* counts;  // (chunks, groups): first the items in a chunk, then those before it.
  int32_t *sizes, *first_tiles;

  static GroupSort Take(Arena& scratch, int64_t items, int groups) {
    const int chunk = Max(groups, 128);
    return {groups,
            chunk,
            scratch.take<int32_t>(items),
            scratch.take<int32_t>(items),
            scratch.take<int32_t>(CeilDiv(items, chunk) * groups),
            scratch.take<int32_t>(groups),
            scratch.take<int32_t>(groups)};
  }

  // The counts that the caller must clear first.
  int64_t count_slots(int64_t items) const { return CeilDiv(items, chunk) * groups; }

  // The three steps, in order. Each takes a chunk or a group.
  JAXOPS_HD void CountChunk(int64_t index, int64_t items) const {
    int32_t* chunk_counts = counts + index * groups;
    for (int64_t i = index * chunk; i < Min((index + 1) * chunk, items); ++i) {
      ranks[i] = chunk_counts[labels[i]]++;
    }
  }

  JAXOPS_HD void AddUpChunks(int group, int64_t items) const {
    constexpr int kAtOnce = 16;  // Loads that overlap.
    const int64_t chunks = CeilDiv(items, chunk);
    int32_t total = 0;
    for (int64_t first = 0; first < chunks; first += kAtOnce) {
      int32_t* column = counts + first * groups + group;
      int32_t loaded[kAtOnce];
      JAXOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = first + i < chunks ? column[i * groups] : 0;
      JAXOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < chunks) column[i * groups] = total;
        total += loaded[i];
      }
    }
    sizes[group] = total;
  }

  JAXOPS_HD void FindFirstTile(int group) const {
    int32_t before = 0;
    for (int other = 0; other < group; ++other) before += tiles(other);
    first_tiles[group] = before;
  }

  JAXOPS_HD int32_t tiles(int group) const { return (sizes[group] + kTileRows - 1) / kTileRows; }

  // Among the items of its group.
  JAXOPS_HD int32_t rank(int64_t item) const {
    return counts[item / chunk * groups + labels[item]] + ranks[item];
  }

  JAXOPS_HD int64_t position(int64_t item) const {
    const int32_t group = labels[item], place = rank(item);
    return int64_t{first_tiles[group] + place % tiles(group)} * kTileRows + place / tiles(group);
  }
};

}  // namespace jaxops::knn
