// How the GPU divides a round of the filter. A block takes one query tile and one segment, which is
// a range of consecutive offsets of the schedule.
#pragma once

#include "common/gpu/launch.cuh"
#include "ops/knn/filter/filter.h"

namespace jaxops::knn {

struct RoundPlan {
  static constexpr int kMaxSegment = 512;
  // Blocks that run together share this many query tiles, which keeps their tiles in the L2 cache.
  static constexpr int kMaxTogether = 16;
  static constexpr int kWave = 256;  // About as many blocks as run together.

  Round round;
  int segment_length, segments, together;
  int first_group;  // In units of `together` query tiles. One launch may not cover them all.
  // The segments that a block takes in turn, kWave apart. A search that may be idle would otherwise
  // spend much time on starting its blocks.
  int turns = 1;

  // Each segment is shared by `blocks` blocks, two of which fit a multiprocessor.
  static RoundPlan Of(const GpuFilter& filter, Round round, int blocks) {
    // Starting a block takes as long as multiplying tiles of this depth.
    constexpr double kStartDepth = 400;
    constexpr int64_t kSegmentBytes = 8 << 20;
    const int query_tiles = filter.schedule.query_tiles, offsets = round.end - round.begin;
    const int64_t depth = filter.equivalent_depth();
    const double tiles_per_block =
        static_cast<double>(query_tiles) * offsets / (2 * Multiprocessors());
    // Short segments cost more starts, and long ones leave more blocks idle at the end.
    const int64_t balanced =
        std::ceil(Min(std::sqrt(2 * tiles_per_block * kStartDepth / depth), tiles_per_block));
    const int64_t cached = kSegmentBytes / (depth * kTileRows * 2);
    const int longest = Clamp(Min(balanced * blocks, cached), 1, kMaxSegment);
    const int length = RoundUp(CeilDiv(offsets, CeilDiv(offsets, longest)), blocks);
    return {round, length, static_cast<int>(CeilDiv(offsets, length)),
            Min(query_tiles, kMaxTogether), 0};
  }

  __device__ uint64_t segment(unsigned block, int turn) const {
    return (uint64_t{block} / kWave * turns + turn) * kWave + block % kWave;
  }
  __device__ int tile_order(auto segment) const {
    return (first_group + segment / together / segments) * together + segment % together;
  }
  __device__ int first_offset(auto segment) const {
    return round.begin + segment / together % segments * segment_length;
  }
};

// `grid` is that of one segment.
inline void LaunchRound(const Gpu& gpu, const GpuFilter& filter, Round round, Grid grid,
                        void (*kernel)(GpuFilter, RoundPlan)) {
  RoundPlan plan = RoundPlan::Of(filter, round, grid.blocks);
  const int64_t groups = CeilDiv(filter.schedule.query_tiles, plan.together);
  const int64_t cluster = grid.blocks, group_segments = plan.together * plan.segments;
  if (filter.condition.flag) {
    constexpr int kMaxWaves = 32;  // The last wave leaves the GPU partly idle.
    plan.turns = CeilDiv(groups * group_segments * cluster, kMaxWaves * RoundPlan::kWave);
    const int64_t waves = CeilDiv(groups * group_segments, RoundPlan::kWave * plan.turns);
    grid.blocks = cluster * Min(waves * RoundPlan::kWave, groups * group_segments);
    return Launch(gpu, grid, kernel, filter, plan);
  }
  const int64_t at_once = Min(kLargest<int32_t> / (cluster * group_segments), groups);
  for (; plan.first_group < groups; plan.first_group += at_once) {
    grid.blocks = Min(at_once, groups - plan.first_group) * cluster * group_segments;
    Launch(gpu, grid, kernel, filter, plan);
  }
}

// In shared memory: the tiles of this block's segment that are not pruned, in order.
struct TileList {
  int query_tile, count;
  uint32_t ballots[RoundPlan::kMaxSegment / kWarp];
  TilePair tile_pairs[RoundPlan::kMaxSegment];

  // kThreads threads call this, and sync() is their barrier. It ends with one.
  template <int kThreads, class Segment, class Sync>
  __device__ void Build(const GpuFilter& filter, const RoundPlan& plan, Segment segment,
                        Sync sync) {
    const int thread = threadIdx.x % kThreads;
    constexpr int kPasses = RoundPlan::kMaxSegment / kThreads;
    const TileSchedule tile_schedule(filter.schedule, filter.pruning, plan.round,
                                     plan.tile_order(segment));
    const int first = plan.first_offset(segment),
              length = Min(plan.segment_length, plan.round.end - first);
    TilePair pairs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int i = pass * kThreads + thread;
      pairs[pass] = i < length ? tile_schedule[first + i] : TilePair{-1, false};
      const uint32_t ballot = __ballot_sync(kAllLanes, pairs[pass].data_tile >= 0);
      if (Lane() == 0) ballots[i / kWarp] = ballot;
    }
    sync();
    const auto before = [&](int word) {
      return __reduce_add_sync(kAllLanes, Lane() < word ? __popc(ballots[Lane()]) : 0);
    };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int word = (pass * kThreads + thread) / kWarp;
      const int slot = before(word) + RankInBallot(ballots[word]);
      if (pairs[pass].data_tile >= 0) tile_pairs[slot] = pairs[pass];
    }
    const int all = before(RoundPlan::kMaxSegment / kWarp);
    if (thread == 0) query_tile = tile_schedule.query_tile(), count = all;
    sync();
  }
};

// The same round as FilterRound, on sm_90a.
void HopperFilterRound(const Gpu&, const GpuFilter& filter, Round round);

}  // namespace jaxops::knn
