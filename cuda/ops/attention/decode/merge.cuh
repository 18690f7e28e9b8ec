// The second phase of split-KV decoding, which merges a query's splits into its output. plan.cuh
// defines the terms.
#pragma once

#include "ops/attention/decode/plan.cuh"

namespace jaxops::attention {

// One warp merges one slice of a query's dimensions. Its lanes form groups that take the splits
// round-robin. It also appends a share of the query's token to the cache.
template <class T>
class SplitMerge {
 public:
  // The constructor does everything that does not need the splits, which may still be running.
  __device__ SplitMerge(const Decoding& job, unsigned task)
      : job_(job),
        query_(task / job.merge_slices()),
        dim_((task % job.merge_slices() * job.merge_lanes + Lane() % job.merge_lanes) * kDims),
        lane_group_(Lane() / job.merge_lanes),
        lane_groups_(kWarp / job.merge_lanes) {
    const Problem& problem = job.problem;
    const int in_row = query_ % job.row_queries();
    row_ = query_ / job.row_queries();
    token_ = in_row / problem.query.heads, head_ = in_row % problem.query.heads;
    const RowSplits splits = RowSplits::OfLane(job, row_ / kWarp).FromLane(row_ % kWarp);
    first_index_ = splits.first * job.row_queries() + in_row;
    exists_ = token_ < splits.band.outer_end;
    splits_ = exists_ ? splits.count : 0;
    if (!exists_) return;
    sink_ = SinkOf(problem, row_, head_);
    if (problem.cache_use == CacheUse::kNone) return;
    is_lost_ = __any_sync(kAllLanes, SeesLostToken(problem, row_, token_, Lane(), kWarp));
    appends_ = problem.appends() && task % job.merge_slices() == 0;
    // In a rolling cache, the splits may still be reading the slot.
    if (appends_ && !problem.rolls()) AppendShare();
  }

  // All splits must have finished.
  __device__ void Run(const ForwardResults& results) const {
    const Problem& problem = job_.problem;
    if (problem.is_packed() && !exists_) return;
    if (appends_ && problem.rolls()) AppendShare();
    const int lanes = job_.merge_lanes;
    Partial sum;
    for (int first = lane_group_; first < splits_; first += kDepth * lane_groups_) {
      // Lanes without a split reload the last one, so that there is no branch between the loads.
      Partial loaded[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int index =
            first_index_ + Min(first + i * lane_groups_, splits_ - 1) * job_.row_queries();
        loaded[i] = {job_.stats[index], *reinterpret_cast<const float4*>(
                                            job_.sums + int64_t{index} * job_.sum_dims + dim_)};
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * lane_groups_ >= splits_) loaded[i].stats.row_max = -Infinity();
        sum.Add(loaded[i], job_.scoring.softmax_scale_log2);
      }
    }
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      sum.Add(sum.OfLane(Lane() ^ distance), job_.scoring.softmax_scale_log2);
    }
    if (Lane() >= lanes) return;
    if (is_lost_) sum.stats.sum = NotANumber();
    const Normalizer normalizer(sum.stats, sink_, job_.scoring);
    const float dims[] = {sum.dims.x, sum.dims.y, sum.dims.z, sum.dims.w};
    const Heads& out = results.out;
    const int64_t query =
        problem.is_packed() ? out.Index(problem.TokenSlot(out, row_, token_), head_) : query_;
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      if (dim_ + i >= out.dims) break;
      reinterpret_cast<T*>(out.data)[query * out.dims + dim_ + i] =
          RoundTo<T>(ScaleOrClear(dims[i], normalizer.inverse()));
    }
    if (dim_ == 0) normalizer.Store(results, query, job_.scoring);
  }

 private:
  static constexpr int kDepth = Decoding::kMergeDepth, kDims = Decoding::kMergeDims;

  __device__ void AppendShare() const {
    Append(job_.problem, row_, token_, head_ * kWarp + Lane(), job_.problem.query.heads * kWarp);
  }

  struct Partial {
    SoftmaxStats stats = {-Infinity(), 0};
    float4 dims = {};

    __device__ void Add(const Partial& other, float softmax_scale_log2) {
      const float old_max = stats.row_max;
      stats.row_max = fmaxf(old_max, other.stats.row_max);
      const float scale = Exp2((old_max - stats.finite_max()) * softmax_scale_log2);
      const float other_scale =
          Exp2((other.stats.row_max - stats.finite_max()) * softmax_scale_log2);
      const auto mix = [&](float a, float b) { return fmaf(a, scale, b * other_scale); };
      stats.sum = mix(stats.sum, other.stats.sum);
      dims = {mix(dims.x, other.dims.x), mix(dims.y, other.dims.y), mix(dims.z, other.dims.z),
              mix(dims.w, other.dims.w)};
    }

    __device__ Partial OfLane(int lane) const {
      const auto get = [&](float x) { return __shfl_sync(kAllLanes, x, lane); };
      return {{get(stats.row_max), get(stats.sum)},
              {get(dims.x), get(dims.y), get(dims.z), get(dims.w)}};
    }
  };

  const Decoding& job_;
  int query_, dim_, lane_group_, lane_groups_, first_index_, splits_;
  int row_, token_, head_;
  float sink_ = -Infinity();
  bool exists_, is_lost_ = false, appends_ = false;
};

}  // namespace jaxops::attention
