// Split-KV decoding (FlashDecoding): attention for a few queries per row, whose speed is bound by
// reading the keys and values once. It takes queries (B, T, N, H), keys (B, S, K, H) and values
// (B, S, K, V) to the output (B, T, N, V).
//
// The queries that share a KV head, across all tokens, are packed into query tiles of up to 16,
// which are the rows of a fragment. The visible keys of each row are divided into splits.
// SplitAttention attends one query tile to one split, and writes unnormalized sums to scratch
// memory. SplitMerge then combines each query's splits in a fixed order.
//
// Unless the heads exceed one slice, each task runs in one warp and needs no launch or block
// barrier, so any kernel can run it. NVRTC can compile this header, split.cuh and merge.cuh.
#pragma once

#include "ops/attention/append.h"
#include "ops/attention/constants.h"
#include "ops/attention/softmax.cuh"

namespace jaxops::attention {

// The warps that share a task on heads of several slices. Each has one slice of the dimensions of
// one query tile. The slices of a tile add up their scores, and the tiles share the keys and values
// in shared memory.
struct WideBlock {
  static constexpr int kSliceDims = 128, kMaxSlices = CeilDiv(kMaxGpuHeadDims, kSliceDims);
  static constexpr int kMaxWarps = 12, kMaxStages = 4;

  int slices, tiles, stages;
};

// The parameters of both phases.
struct Decoding {
  static constexpr int kStepKeys = kDecodeStepKeys, kMinSplitSteps = 2;
  // A lane of SplitMerge loads kMergeDepth splits at once, and kMergeDims dimensions of each.
  static constexpr int kMergeDepth = 8, kMergeDims = 4;

  Problem problem;
  Scoring scoring;
  bool kv_is_aligned;  // Whether all keys and values are aligned.
  int tokens;          // The most queries that a row has.
  WideBlock block;
  int tile_groups;  // The tasks of one split of one KV head.
  // A row block is kWarp consecutive rows. It uses at most this many splits.
  int row_block_splits;
  int sum_dims;         // The value head size, rounded up to a power of two or to whole slices.
  int merge_lanes;      // How many lanes share one split's dimensions; a power of two.
  SoftmaxStats* stats;  // (splits, tokens, query heads)
  float* sums;          // (splits, tokens, query heads, sum_dims)

  JAXOPS_HD int64_t splits() const { return CeilDiv(problem.rows, kWarp) * row_block_splits; }
  JAXOPS_HD int row_queries() const { return tokens * problem.query.heads; }
  JAXOPS_HD int64_t split_tasks() const { return splits() * problem.key.heads * tile_groups; }
  JAXOPS_HD int merge_slices() const { return sum_dims / (merge_lanes * kMergeDims); }
  JAXOPS_HD int64_t merge_tasks() const {
    return int64_t{problem.rows} * row_queries() * merge_slices();
  }
};

// The splits of one row. Each row block has a fixed number of splits, and divides them among its
// rows by length, so that all splits are about equally long. Every warp computes this division for
// itself, with one row per lane.
struct RowSplits {
  Band band;
  int first, count;

  __device__ static RowSplits OfLane(const Decoding& job, int row_block) {
    const int rows = Min(job.problem.rows - row_block * kWarp, kWarp);
    RowSplits splits{};
    if (Lane() < rows) splits.band = job.problem.BandOf(row_block * kWarp + Lane());
    splits.count = SplitCount(splits.steps(), rows, job.row_block_splits);
    const int end = WarpPrefixSum(splits.count, rows);
    splits.first = row_block * job.row_block_splits + end - splits.count;
    return splits;
  }

  __device__ RowSplits FromLane(int lane) const {
    const auto get = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
    return {{get(band.outer_end), get(band.inner_end), get(band.low), get(band.high)},
            get(first),
            get(count)};
  }

  __device__ Range keys() const { return band.SeenByAny({0, band.outer_end}); }
  __device__ int steps() const {
    return (keys().size() + Decoding::kStepKeys - 1) / Decoding::kStepKeys;
  }

  // The first splits of a row may have one more step than the others.
  __device__ Range KeysOf(int split) const {
    const unsigned size = unsigned(steps()) / count, longer = steps() - size * count;
    const auto start = [&](unsigned i) {
      const unsigned offset = (i * size + Min(i, longer)) * Decoding::kStepKeys;
      return keys().begin + static_cast<int>(Min<unsigned>(offset, keys().size()));
    };
    return {start(split - first), start(split - first + 1)};
  }

 private:
  // Returns this row's number of splits, for the smallest split size that needs no more splits than
  // there are. Unused splits would leave the SMs unevenly loaded.
  __device__ static int SplitCount(unsigned steps, unsigned rows, unsigned splits) {
    const auto ceil_div = [](unsigned whole, unsigned size) { return (whole + size - 1) / size; };
    const unsigned total_steps = __reduce_add_sync(kAllLanes, steps);
    // Rounding up adds less than one split per row.
    unsigned low = Max(ceil_div(total_steps, splits), Decoding::kMinSplitSteps),
             high = Max(ceil_div(total_steps, splits - rows + 1), low);
    while (low < high) {
      const unsigned middle = (low + high) / 2;
      const bool suffice = __reduce_add_sync(kAllLanes, ceil_div(steps, middle)) <= splits;
      suffice ? high = middle : low = middle + 1;
    }
    return ceil_div(steps, low);
  }
};

}  // namespace jaxops::attention
