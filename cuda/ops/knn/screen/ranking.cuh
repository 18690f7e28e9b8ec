// A warp ranks any number of rows by their exact distances from one query. Every lane must make
// every call.
#pragma once

#include "ops/distances/stored_rows.cuh"
#include "ops/knn/screen/screen.h"
#include "ops/knn/warp_top_k.cuh"

namespace jaxops::knn {

inline bool IsPlain(const ScreenedSearch& job) {
  return distances::IsPlain(job.queries) && distances::IsPlain(job.data);
}

// The layout of a warp's shared memory.
struct RankingMemory {
  static constexpr int kQueue = 4 * kWarp;

  JAXOPS_HD static int Capacity(int k) { return k + Clamp(k + 64, 128, 256); }
  JAXOPS_HD static int Words(int k) { return Capacity(k) + kQueue / 2; }
  static int64_t Bytes(int k) { return Words(k) * sizeof(uint64_t); }

  __device__ static WarpTopK<uint64_t> TopK(int k) {
    return {WarpShared<uint64_t>(Words(k)), Capacity(k), Max(k, 1)};
  }
};

// `Lanes` is a RowLanes.
template <class Lanes>
class WarpRanking {
 public:
  __device__ WarpRanking(const ScreenedSearch& job, int64_t query)
      : job_(job),
        query_(query),
        best_(RankingMemory::TopK(job.ranked_slots())),
        queue_(reinterpret_cast<int32_t*>(best_.entries + best_.capacity)) {}

  // Each lane calls next() for rows until it returns kDone. Other negative numbers are skipped.
  static constexpr int32_t kDone = -2;

  template <class Next>
  __device__ void AddAll(Next next) {
    for (bool is_done = false; !is_done;) {
      int count = 0;
      __syncwarp();
      while (!is_done && count <= RankingMemory::kQueue - kWarp) {
        const int32_t row = next();
        const bool competes = job_.competes(query_, row);
        const unsigned ballot = __ballot_sync(kAllLanes, competes);
        if (competes) queue_[count + RankInBallot(ballot)] = row;
        count += __popc(ballot);
        is_done = __all_sync(kAllLanes, row == kDone);
      }
      __syncwarp();
      // Rows that a whole warp shares take many steps, which would each wait for DRAM.
      for (int i = kRowsPerStep; Lanes::kLanes == kWarp && i < count; ++i)
        Lanes::Prefetch(job_.data, job_.data[queue_[i]].bytes);
      for (int first = 0; first < count; first += kRowsPerStep) {
        best_.Offer(ExactEntries(queue_ + first, Min(kRowsPerStep, count - first)));
      }
      ranked_ += count;
    }
  }

  __device__ WarpTopK<uint64_t>& best() { return best_; }
  __device__ int ranked() const { return ranked_; }

 private:
  // Each group of lanes takes four rows at a time, which share the conversions of the query.
  static constexpr int kRowsPerGroup = 4, kRowsPerStep = kRowsPerGroup * kWarp / Lanes::kLanes;

  // The entries of the `count` rows, in some of the lanes. The others get none.
  __device__ uint64_t ExactEntries(const int32_t* rows, int count) const {
    const int first = Lane() / Lanes::kLanes * kRowsPerGroup, own = first + Lanes::rank();
    int32_t taken[kRowsPerGroup];
#pragma unroll
    for (int r = 0; r < kRowsPerGroup; ++r) taken[r] = rows[Min(first + r, count - 1)];
    const float distance =
        Lanes::Distance(job_.search.metric, job_.queries, query_, job_.data, taken);
    return Lanes::rank() < kRowsPerGroup && own < count ? RankedEntry::Of(distance, rows[own])
                                                        : RankedEntry::kNone;
  }

  const ScreenedSearch& job_;
  const int64_t query_;
  WarpTopK<uint64_t> best_;
  int32_t* const queue_;
  int ranked_ = 0;
};

// Writes the ranked slots of a query.
__device__ inline void WriteBest(const ScreenedSearch& job, int64_t query,
                                 WarpTopK<uint64_t>& best) {
  best.Finish();
  for (int slot = Lane(); slot < job.ranked_slots(); slot += kWarp) {
    job.write(query, job.fixed_slots() + slot,
              slot < best.count ? best.entries[slot] : RankedEntry::kNone);
  }
  __syncwarp();
}

}  // namespace jaxops::knn
