// The sizes of a search, and the scratch that it may use.
#pragma once

#include "ops/knn/search.h"

namespace jaxops::knn {

// The capacity of a query's list of candidates. A round of the filter leaves k and the next adds up
// to 2k. The rest allows for random variation and near ties.
constexpr int64_t ListCapacity(int64_t k) { return 5 * k + 149; }

// When a screen is used. Tests need all three.
enum class Screens { kNever, kWhereFaster, kWhereSupported };

struct SearchShape {
  Metric metric;
  Self self;
  bool is_self_search;  // Whether the queries are the data.
  int real_bytes;
  int64_t batch, queries, rows, dims, k;
  // Whether an unbatched search takes the scan where it is estimated to beat the filter.
  bool considers_scan = false;
  bool is_approximate = false;
  // Whether to mask surplus copies, break ties on a grid, retry tied queries and sum differences.
  bool resolves_ties = false;
  Screens screens = Screens::kNever;
  int stored_bytes = real_bytes;  // Of a value of the data.

  // For one element of the batch: twice its input, and 2 KB for each query at k = 15.
  int64_t ScratchBudget() const {
    const int64_t input_bytes = (rows + (is_self_search ? 0 : queries)) * dims * real_bytes;
    return 2 * input_bytes + queries * (8 * ListCapacity(Min<int64_t>(k, 1 << 20)) + 208);
  }
};

// The queries that the filter could not answer, which fall back to the scan.
struct FallbackQueries {
  int32_t *queries, *count;
};

}  // namespace jaxops::knn
