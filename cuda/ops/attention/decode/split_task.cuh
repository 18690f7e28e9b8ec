// What the kernels for the first phase of split-KV decoding share: which queries and keys a warp
// has, how their scores are masked, and where the results go. plan.cuh defines the terms.
//
// New tokens are read from the operands and never from the cache, so they need not be appended
// first.
#pragma once

#include "ops/attention/decode/plan.cuh"

namespace jaxops::attention {

class SplitTask {
 protected:
  // A task has `tiles` query tiles, and this warp has one of them. Adjacent tasks read adjacent
  // heads of the same tokens.
  __device__ SplitTask(const Decoding& job, unsigned task, int tiles, int tile)
      : job_(job),
        problem_(job.problem),
        query_tile_(task % job.tile_groups * tiles + tile),
        key_head_(task / job.tile_groups % problem_.key.heads),
        split_(task / job.tile_groups / problem_.key.heads) {}

  // Finds the split's row and keys. Returns false if the task, which starts at this query tile, has
  // nothing to do.
  __device__ bool Locate(int first_tile) {
    // Most batches are a single row block. Their lengths load without waiting for a division.
    const int row_block = problem_.rows <= kWarp ? 0 : split_ / job_.row_block_splits;
    const RowSplits all = RowSplits::OfLane(job_, row_block);
    const unsigned owner_lanes =
        __ballot_sync(kAllLanes, all.first <= split_ && split_ < all.first + all.count);
    if (owner_lanes == 0) return false;
    const RowSplits splits = all.FromLane(LowestBit(owner_lanes));
    row_ = row_block * kWarp + LowestBit(owner_lanes), band_ = splits.band;
    keys_ = splits.KeysOf(split_), band_.inner_end = keys_.end;
    return first_tile * kFragmentRows < band_.outer_end * problem_.group();
  }

  // Of query i of the warp's tile.
  __device__ int Token(int i) const { return (query_tile_ * kFragmentRows + i) / problem_.group(); }
  __device__ int Head(int i) const {
    return key_head_ * problem_.group() + (query_tile_ * kFragmentRows + i) % problem_.group();
  }

  __device__ RowCoords Coords() const {
    return {row_,
            {Head(FragmentRow(0)), Head(FragmentRow(1))},
            {Token(FragmentRow(0)), Token(FragmentRow(1))}};
  }

  // The key or value at a position, or none past the end of the split.
  __device__ StoredHead HeadAt(bool is_value, int position) const {
    if (position >= keys_.end) return {};
    const Heads& fresh = is_value ? problem_.new_value : problem_.new_key;
    return StoredHead::At(
        IsNew(position) ? Location{&fresh, problem_.TokenSlot(fresh, row_, position - band_.high)}
                        : problem_.Locate(is_value, row_, position),
        key_head_);
  }

  // band_.high is the position of the first query, which is the first new token.
  __device__ bool IsNew(int position) const { return problem_.appends() && position >= band_.high; }

  template <class T, int kStep>
  __device__ void ApplyScoreModAndMask(Fragment<kStep>& scores, const RowCoords& coords,
                                       int origin) const {
    if (job_.scoring.has_score_mod)
      ApplyScoreMod<T>(scores, problem_, job_.scoring, coords, origin);
    if (problem_.query_segments.present() ||
        !band_.AllSeeAll({0, band_.outer_end}, {origin, origin + kStep}) ||
        (problem_.new_mask.present() && origin + kStep > band_.high)) {
      VisibilityMask<kStep> visible(band_, coords, origin, origin);
      visible.template MaskOtherSegments<false>(problem_, coords, origin);
      visible.MaskNewTokens(problem_, coords, origin - band_.high);
      visible.Apply(scores);
    }
    if (!problem_.mask.present()) return;
    ForEachPair<uint8_t, false>(scores, problem_, problem_.mask, coords, origin,
                                [](float& score, uint8_t set) {
                                  if (!set) score = -Infinity();
                                });
  }

  // Returns where the sums of one of the thread's rows go, or null if there is no such query.
  __device__ float* StoreStats(SoftmaxStats stats, const RowCoords& coords, int thread_row,
                               bool stores) const {
    if (coords.positions[thread_row] >= band_.outer_end) return nullptr;
    const int64_t index =
        int64_t{split_} * job_.row_queries() +
        problem_.query.Index(coords.positions[thread_row], coords.heads[thread_row]);
    if (stores && FirstFragmentColumn() == 0) job_.stats[index] = stats;
    return job_.sums + index * job_.sum_dims;
  }

  template <int kDims>
  __device__ void StoreSums(const Fragment<kDims>& sums, int thread_row, float* to,
                            int first_dim) const {
    const Heads layout{nullptr, FloatType::kFloat32, 1, 1, 1, job_.sum_dims};
    StoreRow<float>(sums, thread_row, layout, reinterpret_cast<char*>(to), first_dim);
  }

  const Decoding& job_;
  const Problem& problem_;
  int query_tile_, key_head_, split_, row_;
  Band band_;
  Range keys_;
};

}  // namespace jaxops::attention
