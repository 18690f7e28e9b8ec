// How the GPU divides a selection: each row into runs that one warp reduces to its best entries,
// sorted; then rounds of merges until one run is left.
//
// Select(device, rows, scratch) works on any type `Rows` with these members:
//   Key                     uint32_t or uint64_t; the k smallest win, ties to the lower column
//   shape                   a SelectShape
//   live()                  how many of the rows to do, which may be known on the device only
//   row(r).key(column)
//   row(r).emit(place, column)
#pragma once

#include "common/arena.h"
#include "common/device.h"

namespace jaxops {

struct SelectShape {
  int64_t rows, length, k;
};

// An entry is a key above a column, so that one comparison orders by both.
using NarrowEntry = uint64_t;
using WideEntry = __uint128_t;

constexpr bool NeedsWideEntries(int key_bytes, int64_t length) {
  return key_bytes == 8 || length > kLargest<int32_t>;
}

// A row cut into runs of `span` columns, each known by its best `kept` entries.
struct Runs {
  int64_t length, span, count, kept;

  static Runs Of(SelectShape shape, int64_t span) {
    return {shape.length, span, CeilDiv(shape.length, span), Min(shape.k, span)};
  }

  JAXOPS_HD int64_t columns(int64_t run) const { return Min(span, length - run * span); }
  JAXOPS_HD int64_t size(int64_t run) const { return Min(kept, columns(run)); }
  JAXOPS_HD int64_t entries() const { return (count - 1) * kept + size(count - 1); }
};

struct SelectPolicy {
  // Beyond this k a shortlist outgrows shared memory, so a warp sorts all of a run this long.
  static constexpr int64_t kMostShortlisted = 2048;
  static constexpr int64_t kBusyWarps = 8192;  // Long rows are cut until there are this many.
  static constexpr int64_t kShortestSpan = 4096;
  static constexpr int64_t kLongestSpan = 1 << 30;
  static constexpr int64_t kSortingBytes = 128 << 20;  // For a large k, rows go in passes of this.

  static bool SortsEverything(int64_t k) { return k > kMostShortlisted; }

  static Runs FirstRuns(SelectShape shape) {
    if (SortsEverything(shape.k)) return Runs::Of(shape, kMostShortlisted);
    const int64_t most = Max<int64_t>(shape.length / Max(kShortestSpan, 16 * shape.k), 1);
    const int64_t runs = Clamp(kBusyWarps / shape.rows, 1, most);
    return Runs::Of(shape, Min(CeilDiv(shape.length, runs), kLongestSpan));
  }

  // After a cut there is room for a warp's worth of entries at least.
  static int Buffered(Runs runs) { return Min(runs.span, 2 * runs.kept + 64); }

  static int FanIn(int64_t k) { return k <= 128 ? 16 : 4; }
};

// Enough for `shape`, and for the same with fewer rows, as a shard or a last chunk has.
inline int64_t SelectScratchBytes(Platform platform, SelectShape shape, int key_bytes) {
  if (platform == Platform::kCpu || shape.rows == 0 || shape.k == 0) return 0;
  const Runs finest = SelectPolicy::FirstRuns({1, shape.length, shape.k});
  if (finest.count == 1) return 0;
  const int64_t pair_bytes = NeedsWideEntries(key_bytes, shape.length) ? 32 : 16;
  const int64_t row_bytes = finest.entries() * pair_bytes;
  const int64_t enough = SelectPolicy::SortsEverything(shape.k)
                             ? SelectPolicy::kSortingBytes
                             : SelectPolicy::kBusyWarps * shape.k * pair_bytes;
  return RoundUp(Clamp(enough, row_bytes, shape.rows * row_bytes), Arena::kAlignment);
}

}  // namespace jaxops
