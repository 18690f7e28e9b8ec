// Iterates over the inner tiles that a work tile must visit. Each visit is one step of a kernel's
// main loop.
#pragma once

#include "ops/attention/prefill/passes.cuh"

namespace jaxops::attention {

// One inner tile, which starts at position `begin`.
struct Step {
  int head;  // A query head.
  int begin;
  // The position of column 0. It is less than `begin` if the tile was shifted back.
  int origin;
  bool needs_mask;  // Whether any pair in the step may be hidden.
};

// Yields the steps that have a visible pair. The whole warp runs it, and tests 32 steps at a time.
// A tile of keys iterates over all query heads of its GQA group.
template <bool kKeysOuter, int kStep>
class StepIterator {
 public:
  __device__ StepIterator(const AttentionPass& pass, const WorkTile& work)
      : pass_(pass), work_(work), seen_(work.band.SeenByAny(work.outer)) {
    const int heads = kKeysOuter ? pass.problem.group() : 1;
    head_ = work.head * heads;
    heads_left_ = heads - 1;
    next_ = first();
  }

  __device__ Range seen() const { return seen_; }

  __device__ bool Next(Step& step) {
    if (seen_.empty()) return false;
    while (pending_ == 0) {
      if (next_ >= seen_.end) {
        if (heads_left_ == 0) return false;
        --heads_left_, ++head_, next_ = first();
      }
      const uint8_t flags = FlagsOf(next_ + Lane() * kStep);
      pending_ = __ballot_sync(kAllLanes, flags & kSomeVisible);
      masked_ = __ballot_sync(kAllLanes, flags & kSomeHidden);
      next_ += kWarp * kStep;
    }
    const int lane = LowestBit(pending_), begin = next_ - (kWarp - lane) * kStep;
    pending_ &= pending_ - 1;
    step = {head_, begin, begin, (masked_ >> lane & 1) != 0};
    return true;
  }

 private:
  __device__ int first() const { return seen_.begin / kStep * kStep; }

  __device__ uint8_t FlagsOf(int begin) const {
    if (begin >= seen_.end) return 0;
    const Range outer{work_.outer.begin, Min(work_.outer.end, work_.band.outer_end)};
    const Range inner{begin, Min(begin + kStep, seen_.end)};
    // With a cache, band.high is the position of the first new token.
    const bool meets_new_mask =
        !kKeysOuter && outer.begin < pass_.problem.new_mask.queries && inner.end > work_.band.high;
    return pass_.block_mask.FlagsOf(pass_.problem, work_.row, head_, kKeysOuter ? inner : outer,
                                    kKeysOuter ? outer : inner) |
           (work_.band.AllSeeAll(outer, {begin, begin + kStep}) && !meets_new_mask ? 0
                                                                                   : kSomeHidden);
  }

  const AttentionPass& pass_;
  const WorkTile& work_;
  Range seen_;
  int head_, heads_left_, next_;
  uint32_t pending_ = 0, masked_ = 0;
};

// The steps of a tile of keys in the single backward pass, which has no block mask. They start at
// the last queries and take all heads of each, so that under a causal mask a tile's steps are the
// first steps of the tile before it. One thread can run this alone.
template <int kStep>
class DescendingSteps {
 public:
  __device__ DescendingSteps(const AttentionPass& pass, const WorkTile& work)
      : work_(work), group_(pass.problem.group()) {
    const Range seen = work.band.SeenByAny(work.outer);
    begin_ = seen.empty() ? -kStep : (seen.end - 1) / kStep * kStep;
    first_seen_ = seen.empty() ? 0 : seen.begin;
  }

  __device__ bool Next(Step& step) {
    if (begin_ + kStep <= first_seen_) return false;
    step = {work_.head * group_ + member_, begin_, begin_,
            !work_.band.AllSeeAll(work_.outer, {begin_, begin_ + kStep})};
    if (++member_ == group_) member_ = 0, begin_ -= kStep;
    return true;
  }

 private:
  const WorkTile& work_;
  int group_, member_ = 0, begin_, first_seen_;
};

}  // namespace jaxops::attention
