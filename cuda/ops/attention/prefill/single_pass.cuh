// The single backward pass on Hopper, which needs five matmuls where the two passes need seven.
//
// A block takes a tile of keys, as for their gradients alone. In each step it also computes that
// tile's term of dQ, and adds it to float32 sums in scratch memory. The tiles of a head add in the
// order of their keys, so the sums are the same bit for bit on every run. A tile waits only for
// tiles that were handed out before it, which rules out a deadlock.
//
// The error of delta (see dominant_key.cuh) is known only after the pass. It is removed from the
// terms of the dominant keys, and the rest of it is estimated for each KV head. Where that rest
// matters, the head's dK and dV are computed again with the corrected deltas.
#pragma once

#include <cuda/atomic>

#include "ops/attention/prefill/dominant_key.cuh"

namespace jaxops::attention {

// What the correction of delta adds to the dS of a query's dominant key, or zeros.
struct alignas(8) KeyChange {
  int key;
  float d_score;
};

union DominantTerm {
  DominantKey found;  // By the main kernel.
  KeyChange change;   // Replaces it once the query is finished.
};

// Estimates of two sums over some queries' dS. The squares of float32 need float64's range.
struct SquaredNorms {
  double error, d_scores;
};

// The scratch memory of the single pass.
struct QuerySums {
  static constexpr int kQueries = 64, kKeys = 128, kDims = 128, kSlices = 2;
  static constexpr int kSliceDims = kDims / kSlices, kWarps = kQueries / kFragmentRows,
                       kThreads = kWarps * kWarp;

  // Half of the dimensions of a step's queries, as the threads of a warpgroup hold them.
  struct Slice {
    float4 d_query[kSliceDims / 8][kThreads];
    // For each of a quad's two rows, the sum of dS and then its sum with pseudorandom signs. The
    // square of the second estimates the squared norm of dS.
    float4 d_score_sums[kThreads / kQuad];
  };

  int heads, query_tiles, key_tiles;
  Slice* slices;              // (rows, query heads, query tiles, kSlices)
  SquaredNorms* norms;        // (rows, query heads, query tiles, kWarps)
  HeadList inaccurate_heads;  // KV heads.
  // The rest starts as zeros, and so does the length of that list.
  int* counters;                 // Of the work tiles of the three persistent kernels.
  int* terms;                    // How many terms each slice has so far.
  DominantTerm* dominant_terms;  // (rows, query heads, queries)
  bool* has_dominant_key;        // (rows, KV heads, key tiles)
  int64_t zeroed_bytes;

  QuerySums(const Problem& problem, Arena& scratch)
      : heads(problem.query.heads),
        query_tiles(CeilDiv(problem.query.tokens, kQueries)),
        key_tiles(CeilDiv(problem.keys, kKeys)) {
    const int64_t rows = problem.rows, count = rows * heads * query_tiles * kSlices;
    slices = scratch.take<Slice>(count);
    norms = scratch.take<SquaredNorms>(rows * heads * query_tiles * kWarps);
    inaccurate_heads.heads = scratch.take<int>(rows * problem.key.heads);
    const int64_t before = scratch.used();
    counters = scratch.take<int>(3);
    inaccurate_heads.count = scratch.take<int>(1);
    terms = scratch.take<int>(count);
    dominant_terms = scratch.take<DominantTerm>(rows * heads * query_tiles * kQueries);
    has_dominant_key = scratch.take<bool>(rows * problem.key.heads * key_tiles);
    zeroed_bytes = scratch.used() - before;
  }

  __device__ int64_t FirstSlice(int row, int head, int first_query) const {
    return ((int64_t{row} * heads + head) * query_tiles + first_query / kQueries) * kSlices;
  }

  __device__ void AwaitTerms(int64_t slice, int count) const {
    const cuda::atomic_ref<int, cuda::thread_scope_device> added(terms[slice]);
    while (added.load(cuda::memory_order_acquire) < count) {
    }
  }

  __device__ void SetTerms(int64_t slice, int count) const {
    cuda::atomic_ref<int, cuda::thread_scope_device>(terms[slice])
        .store(count, cuda::memory_order_release);
  }

  __device__ SquaredNorms* Norms(int row, int head, int first_query) const {
    return norms + FirstSlice(row, head, first_query) / kSlices * kWarps;
  }

  __device__ DominantTerm* DominantTerms(int row, int head) const {
    return dominant_terms + (int64_t{row} * heads + head) * query_tiles * kQueries;
  }

  __device__ bool& HasDominantKey(const Problem& problem, int row, int key_head, int key) const {
    return has_dominant_key[(int64_t{row} * problem.key.heads + key_head) * key_tiles +
                            key / kKeys];
  }
};

// It takes aligned half-precision heads of up to kDims, with no mask, segments, window or softcap.
void SinglePassBackward(const Gpu&, const AttentionPass&, const Gradients&, const QuerySums&);

// The kernel between the statistics and the epilogue.
void HopperSinglePass(const Gpu&, const AttentionPass&, const Gradients&, const QuerySums&);

// Corrects dK for the dominant keys, and lists the heads for which that is not enough.
void CorrectKeys(const Gpu&, const AttentionPass&, const Gradients&, const QuerySums&);

}  // namespace jaxops::attention
