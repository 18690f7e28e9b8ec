// The sizes of an approximate search, and when it is worth trying.
//
// The rows are divided into leaves by k-means. In each probe, every query searches the next nearest
// leaf. In a join, each row introduces its neighbours to each other. The recall of a sample of the
// queries decides how many of each run. docs/internals/approximate-knn.md has the method.
#pragma once

#include "common/device.h"
#include "ops/knn/plan.h"

namespace jaxops::knn::approximate {

struct Request {
  double recall_target = 1;
  int leaf_rows = 0;  // Lets tests reach the approximate search with few rows.
};

struct Plan {
  static constexpr int kMaxNeighbors = 256, kMaxSamples = 16384, kMaxBatch = 16;

  float recall_target;
  int others;       // The neighbours to find, apart from the query itself.
  int list_length;  // A few more, because the lists are ordered by rounded distances.
  int buckets;      // Of an inbox.
  int leaves, samples;
  int batch;  // Leaves are ranked for this many probes at a time.
  int max_probes;
  int training_rows, training_rounds;
  bool can_join;
  // Whether a probe offers each pair to both of its rows, which saves a third of the probes. The
  // epilogue of a GPU has no time for that.
  bool mirrors;
  // Costs are for one query, in the time that a probe takes for one pair.
  float leaf_rows, visit_cost, join_cost;
  // The lean filter, if it prunes nothing, and what it needs beyond us whatever it prunes.
  float exact_cost, exact_overhead;

  static Plan Of(Platform platform, const SearchShape& shape, Request request) {
    const bool gpu = platform == Platform::kGpu;
    const bool symmetric = shape.is_self_search && !SumsProducts(shape.metric);
    Plan plan;
    plan.recall_target = request.recall_target;
    plan.others = shape.k - (shape.self == Self::kFirst);
    const int spare = plan.others / 16 + (request.recall_target > 0.995 ? 5 : 1);
    // Joins need lists of some length.
    plan.list_length = RoundUp(Max(plan.others + spare, symmetric ? 12 : 0), 4);
    // Few offers arrive in a join, but many in a mirrored probe.
    plan.buckets = gpu ? plan.list_length * 3 / 4 : plan.list_length;
    plan.leaves = request.leaf_rows ? CeilDiv(shape.rows, request.leaf_rows) : Leaves(gpu, shape);
    // The sample must be large enough to show a small share of queries that fail completely.
    const double wanted = Max<double>(gpu ? 1024 : Clamp<int64_t>(shape.queries / 256, 256, 1024),
                                      4 / (1 - request.recall_target));
    plan.samples = Min<double>(wanted, Min<int64_t>(shape.queries, kMaxSamples + 1));
    plan.batch = shape.dims > 128 ? kMaxBatch : 12;
    // A CPU gains from int16 only if the rows are wide enough to outweigh the handling of the
    // lists.
    const double on_cpu = Clamp(2.6 * shape.dims / (shape.dims + 64), 1.1, 1.9);
    // On a GPU, long lists slow a probe down more than they do the filter.
    const double on_gpu = 0.4 / std::sqrt(Max(shape.k / 16.0, 1));
    plan.exact_cost = shape.rows * (gpu ? on_gpu : on_cpu) / (symmetric ? 2 : 1);
    plan.leaf_rows = static_cast<float>(shape.rows) / plan.leaves;
    // The small leaves of a test stand for ordinary ones.
    const float scale = request.leaf_rows ? Min(plan.leaf_rows / MinLeafRows(gpu), 1) : 1;
    plan.visit_cost = scale * (gpu ? 500 : 100);
    plan.join_cost = scale * (gpu ? 10'000 : 2500);
    plan.exact_overhead = scale * (gpu ? 10'000 : 0);
    plan.max_probes =
        Min<int>(Max(1.25 * plan.ShareFor(plan.exact_cost) * plan.leaves, 16), plan.leaves);
    plan.training_rows = Min<int64_t>(plan.leaves * (gpu ? 40 : 20), shape.rows);
    plan.training_rounds = gpu ? 4 : 3;
    plan.can_join = symmetric;
    plan.mirrors = symmetric && !gpu;
    return plan;
  }

  // The share of all pairs that probes cover at this cost.
  JAXOPS_HD float ShareFor(float cost) const { return cost / (leaf_rows + visit_cost) / leaves; }

  // The most rows whose leaves are ranked at once.
  int64_t MaxRanked(const SearchShape& shape) const {
    return Max(Max(shape.queries, shape.rows), int64_t{samples} * others);
  }

  // Whether the search is large enough that, on data without structure, finding that out adds
  // little to the exact search that must follow.
  static bool IsWorthTrying(Platform platform, const SearchShape& shape, Request request) {
    if (request.recall_target >= 1 || !TraitsOf(shape.metric).filter || shape.dims == 0 ||
        shape.k > kMaxNeighbors || shape.k <= (shape.self == Self::kFirst) ||
        shape.rows <= shape.k + 1 || Max(shape.rows, shape.queries) > 1 << 30) {
      return false;
    }
    const Plan plan = Of(platform, shape, request);
    if (plan.samples > kMaxSamples) return false;
    if (request.leaf_rows) return true;
    const double rows = shape.rows, queries = shape.queries;
    const double pairs_per_row = rows * queries / (rows + queries);
    // An H100 then takes about 60 ms for the exact search.
    const double on_gpu = Clamp(2.8e6 / std::sqrt(shape.dims), 1e5, 3e5);
    const double enough = (platform == Platform::kGpu ? on_gpu : 8e3) * Max(shape.k / 32.0, 1);
    return pairs_per_row >= enough && 32 * plan.samples <= queries;
  }

 private:
  static int MinLeafRows(bool gpu) { return gpu ? 768 : 128; }

  // Ranking the leaves costs as much as a few probes at about sqrt(rows) rows to a leaf. Smaller
  // leaves, or leaves with few visitors, leave the tiles of the GEMM partly empty.
  static int Leaves(bool gpu, const SearchShape& shape) {
    const double min_rows = Max<double>(MinLeafRows(gpu), 8 * shape.k),
                 min_visitors = gpu ? 256 : 32;
    const double balanced = (gpu ? 2.5 : 2) * std::sqrt(shape.rows);
    return Max(Min(Min(shape.rows / min_rows, shape.queries / min_visitors), balanced), 1);
  }
};

}  // namespace jaxops::knn::approximate
