// Selection on the GPU: the k smallest keys of each row of (rows, length), sorted.
//
// SelectRuns: a warp owns a run and reads it once. Entries that beat its k-th best so far go to a
// buffer in shared memory, which is cut back to about k when it is full.
// MergeRuns: a thread owns an entry, and finds its place by searching the other runs of its group.
#pragma once

#include <utility>

#include "common/launch.cuh"
#include "ops/top_k/select_plan.h"
#include "ops/top_k/shortlist.cuh"

namespace jaxops {

template <class Entry>
inline constexpr int kColumnBits = 4 * sizeof(Entry);

template <class Entry>
using ColumnOf = std::conditional_t<sizeof(Entry) == 8, uint32_t, uint64_t>;

// Offers columns [first, first + columns) of the row.
template <class Entry, class Row>
__device__ void OfferColumns(Shortlist<Entry>& list, const Row& row, int64_t first, int columns) {
  constexpr int kLoads = 128 / sizeof(Entry), kChunk = kLoads * kWarp;
  const auto entry = [](auto key, int64_t column) {
    return Entry{key} << kColumnBits<Entry> | static_cast<ColumnOf<Entry>>(column);
  };
  // Chunks go in bit-reversed order, or on a sorted row every entry could beat the threshold.
  const unsigned chunks = columns / kChunk;
  const int bits = 32 - __clz(chunks);
  for (unsigned turn = 0; chunks > 0 && turn < 1u << bits; ++turn) {
    const unsigned chunk = __brev(turn) >> (32 - bits);
    if (chunk >= chunks) continue;
    const int64_t column = first + chunk * kChunk + Lane();
    decltype(row.key(0)) keys[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) keys[i] = row.key(column + i * kWarp);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) list.Offer(entry(keys[i], column + i * kWarp));
  }
  for (int rest = chunks * kChunk; rest < columns; rest += kWarp) {
    const int64_t column = first + rest + Lane();
    list.Offer(rest + Lane() < columns ? entry(row.key(column), column) : ~Entry{0});
  }
}

// The rows of one pass, each with `stride` entries of scratch.
struct Pass {
  int64_t first, rows, stride;

  __device__ int64_t live(int64_t all_live) const { return Min(rows, all_live - first); }
};

template <class Rows, class Entry>
__global__ void SelectRuns(Rows rows, Pass pass, Runs runs, int buffered, Entry* out) {
  const int64_t items = pass.live(rows.live()) * runs.count;
  for (int64_t item = GlobalThread() / kWarp; item < items; item += GlobalThreads() / kWarp) {
    const int64_t r = item / runs.count, run = item % runs.count;
    const auto row = rows.row(pass.first + r);
    Shortlist<Entry> list{WarpShared<Entry>(buffered), buffered, static_cast<int>(runs.size(run))};
    OfferColumns(list, row, run * runs.span, runs.columns(run));
    list.Finish();
    for (int place = Lane(); place < list.k; place += kWarp) {
      if (runs.count == 1) {
        row.emit(place, static_cast<ColumnOf<Entry>>(list.entries[place]));
      } else {
        out[r * pass.stride + run * runs.kept + place] = list.entries[place];
      }
    }
    __syncwarp();
  }
}

template <class Entry>
__device__ int64_t CountBelow(const Entry* sorted, int64_t count, Entry entry) {
  int64_t low = 0;
  while (count > 0) {
    const int64_t half = count / 2;
    const bool below = sorted[low + half] < entry;
    low += below ? half + 1 : 0;
    count = below ? count - half - 1 : half;
  }
  return low;
}

template <class Rows, class Entry>
__global__ void MergeRuns(Rows rows, Pass pass, Runs from, Runs to, const Entry* in, Entry* out) {
  const int64_t fan_in = to.span / from.span, items = pass.live(rows.live()) * from.entries();
  for (int64_t item = GlobalThread(); item < items; item += GlobalThreads()) {
    const int64_t r = item / from.entries(), i = item % from.entries();
    const int64_t run = i / from.kept, group = run / fan_in;
    const Entry* entries = in + r * pass.stride;
    const Entry entry = entries[i];
    const int64_t end = Min((group + 1) * fan_in, from.count);
    int64_t place = i % from.kept;
    for (int64_t other = group * fan_in; other < end && place < to.kept; ++other) {
      if (other != run) place += CountBelow(entries + other * from.kept, from.size(other), entry);
    }
    if (place >= to.kept) continue;
    if (to.count == 1) {
      rows.row(pass.first + r).emit(place, static_cast<ColumnOf<Entry>>(entry));
    } else {
      out[r * pass.stride + group * to.kept + place] = entry;
    }
  }
}

template <class Entry, class Rows>
void SelectWithEntries(const Gpu& gpu, const Rows& rows, Arena scratch) {
  constexpr int kMergeThreads = 256;
  const SelectShape shape = rows.shape;
  const Runs first_runs = SelectPolicy::FirstRuns(shape);
  const int buffered = SelectPolicy::Buffered(first_runs);
  const int64_t stride = first_runs.count == 1 ? 0 : first_runs.entries();
  const int64_t at_once =
      stride ? Clamp<int64_t>(scratch.left() / (2 * stride * sizeof(Entry)), 1, shape.rows)
             : shape.rows;
  Entry* current = scratch.take<Entry>(2 * at_once * stride);
  Entry* spare = current + at_once * stride;
  for (int64_t first = 0; first < shape.rows; first += at_once) {
    const Pass pass{first, Min(at_once, shape.rows - first), stride};
    Launch(gpu, WarpGrid(pass.rows * first_runs.count, buffered * sizeof(Entry)),
           SelectRuns<Rows, Entry>, rows, pass, first_runs, buffered, current);
    for (Runs from = first_runs; from.count > 1; std::swap(current, spare)) {
      const Runs to = Runs::Of(shape, from.span * SelectPolicy::FanIn(shape.k));
      Launch(gpu, {StridingBlocks(pass.rows * from.entries(), kMergeThreads), kMergeThreads},
             MergeRuns<Rows, Entry>, rows, pass, from, to, current, spare);
      from = to;
    }
  }
}

template <class Rows>
void Select(const Gpu& gpu, const Rows& rows, Arena scratch) {
  if (rows.shape.rows == 0 || rows.shape.k == 0) return;
  if constexpr (sizeof(typename Rows::Key) == 4) {
    if (!NeedsWideEntries(4, rows.shape.length)) {
      return SelectWithEntries<NarrowEntry>(gpu, rows, scratch);
    }
  }
  SelectWithEntries<WideEntry>(gpu, rows, scratch);
}

}  // namespace jaxops
