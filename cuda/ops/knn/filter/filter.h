// The filter: low-precision dot products rule out the pairs that cannot be among the nearest.
//
// A pair has the bounds  low = bias(row) - dot product  and  high = low + width(row).
// bounds.h defines the terms so that a row cannot be among a query's k nearest if
//   low > slack_factor * (the k-th smallest high of any rows) + margin(query).
// Nothing here depends on the metric. docs/internals/exact-knn.md derives the bounds.
#pragma once

#include "common/condition.h"
#include "ops/distances/stored_rows.h"
#include "ops/knn/filter/pruning.h"
#include "ops/knn/plan.h"

namespace jaxops::knn {

// How each platform stores rounded rows: tile by tile, in panels of kPanelRows rows. A panel holds
// the first kGroupDims dimensions of each of its rows, then the next kGroupDims, and so on.
template <Platform>
struct Format;

template <>
struct Format<Platform::kCpu> {
  using Element = float;
  static constexpr int kPanelRows = 32, kGroupDims = 1, kDepthStep = 1;
  static constexpr double kLimit = 0x1p40, kRoundoff = 0x1p-24;
};

// 8 rows of 8 dimensions are 128 adjacent bytes, which is what ldmatrix reads without conflicts.
template <>
struct Format<Platform::kGpu> {
  using Element = uint16_t;  // float16
  static constexpr int kPanelRows = kTileRows, kGroupDims = 8, kDepthStep = 32;
  static constexpr double kLimit = 65504, kRoundoff = 0x1p-11;
};

struct alignas(8) RowState {
  float bias;       // +inf for a row that may not be returned.
  float threshold;  // -inf for a row that is not an active query.
};

// One operand of the GEMM, indexed by position in the shuffled or grouped order.
template <Platform kPlatform>
struct RoundedRows {
  using F = Format<kPlatform>;

  int64_t positions, depth;
  typename F::Element* elements;
  RowState* states;
  float* widths;
  float* half_norms;     // Half of each squared norm, rounded up.
  int32_t* row_indices;  // The row at each position, or -1 for padding.

  static RoundedRows Take(Arena& scratch, int64_t tiles, int64_t dims) {
    const int64_t positions = tiles * kTileRows, depth = RoundUp(dims, F::kDepthStep);
    return {positions,
            depth,
            scratch.take<typename F::Element>(positions * depth),
            scratch.take<RowState>(positions),
            scratch.take<float>(positions),
            scratch.take<float>(positions),
            scratch.take<int32_t>(positions)};
  }

  JAXOPS_HD typename F::Element* at(int64_t position, int64_t dim) const {
    const int64_t row = position % F::kPanelRows, within = dim % F::kGroupDims;
    return elements + (position - row) * depth + (dim - within) * F::kPanelRows +
           row * F::kGroupDims + within;
  }
};

struct alignas(8) Candidate {
  float low;
  int32_t position;
};

// Rounded up, and finite, so that a row with a bias of +inf never passes.
JAXOPS_HD inline float ThresholdFor(double slack_factor, float kth_high, float margin) {
  const double exact = slack_factor * kth_high + margin;
  return Min(exact + std::abs(exact) * 0x1p-23 + 0x1p-126, kLargest<float>);
}

// The operands of a filter that takes minus a sum of differences in place of the dot product.
struct Differences {
  // A larger sum, or NaN, counts as this.
  static constexpr float kSaturated = 0x1p120f;

  distances::StoredRows queries, data;
  const double* scale;  // Null in a filter of dot products.
  bool is_absolute;     // If not, the differences are squared.
  float gamma;

  JAXOPS_HD float Factor(distances::StoredRow row) const { return row.scale * *scale; }
};

template <Platform kPlatform>
struct Filter {
  // The count of a query that an earlier pass has answered.
  static constexpr int32_t kAnswered = -1;

  RoundedRows<kPlatform> queries, data;
  Schedule schedule;
  Pruning pruning;
  int k, capacity;
  bool skips_own_position;
  double slack_factor;
  float* margins;
  int32_t* counts;            // Above `capacity`, the query falls back to the scan.
  int32_t* tightened_counts;  // The count after the last tightening.
  Candidate* lists;
  Condition condition;
  Differences differences{};

  JAXOPS_HD bool sums_differences() const { return differences.scale != nullptr; }

  // The depth of a GEMM that takes about as long.
  int64_t equivalent_depth() const {
    constexpr int kSlowdown = kPlatform == Platform::kGpu ? 16 : 2;
    return sums_differences() ? kSlowdown * differences.data.dims : data.depth;
  }

  // The positions of the queries that take part.
  JAXOPS_HD int64_t begin() const { return int64_t{schedule.first_tile} * kTileRows; }
  JAXOPS_HD int64_t end() const { return begin() + int64_t{schedule.query_tiles} * kTileRows; }

  JAXOPS_HD Candidate* list(int64_t query) const { return lists + (query - begin()) * capacity; }

  JAXOPS_HD bool AreDistinct(int32_t query, int32_t row) const {
    return !skips_own_position || query != row;
  }

  JAXOPS_HD void Store(int32_t query, int32_t slot, Candidate candidate) const {
    if (slot < capacity) list(query)[slot] = candidate;
  }

  JAXOPS_HD float High(Candidate candidate) const {
    return candidate.low + data.widths[candidate.position];
  }

  JAXOPS_HD float Threshold(int64_t query, float kth_high) const {
    return ThresholdFor(slack_factor, kth_high, margins[query]);
  }

  // A tile can be pruned if half the squared gap to it exceeds this, plus the tile's slack.
  JAXOPS_HD float QueryBound(int64_t query) const {
    const float half_norm = queries.half_norms[query], threshold = queries.states[query].threshold;
    if (!sums_differences()) return half_norm + threshold;
    return 0.625f * threshold + differences.gamma * half_norm + differences.data.dims * 0x1p-44f;
  }

  JAXOPS_HD bool CanTighten(int64_t query, int count) const {
    return count != tightened_counts[query] && count >= k && count <= capacity;
  }

  JAXOPS_HD void Update(int64_t query, int count, float threshold) const {
    counts[query] = tightened_counts[query] = count;
    queries.states[query].threshold = threshold;
  }

  JAXOPS_HD void MarkForScan(int64_t query) const {
    counts[query] = kLargest<int32_t>;
    queries.states[query].threshold = -kInfinity<float>;
  }
};

using CpuFilter = Filter<Platform::kCpu>;
using GpuFilter = Filter<Platform::kGpu>;

// Tests every pair of one round. Thresholds are fixed during a round, so the set that passes does
// not depend on timing.
void FilterRound(const Cpu&, const CpuFilter& filter, Round round);
void FilterRound(const Gpu&, const GpuFilter& filter, Round round);

// The dot products of some tiles of rows with the first `groups` rows of `centres`.
template <Platform kPlatform>
struct CentreProducts {
  RoundedRows<kPlatform> rows, centres;
  int64_t first_tile, tiles;
  int groups;
  int row_step, group_step;  // Strides within a tile's output.
  float* out;
  Condition condition;

  // `tile` counts from first_tile.
  JAXOPS_HD float& at(int64_t tile, int row, int group) const {
    return out[tile * kTileRows * groups + row * row_step + group * group_step];
  }
};

void Multiply(const Cpu&, const CentreProducts<Platform::kCpu>& products);
void Multiply(const Gpu&, const CentreProducts<Platform::kGpu>& products);

// Lowers each query's threshold to the k-th best of its list, and drops the candidates above it.
void Tighten(const Cpu&, const CpuFilter& filter);
void Tighten(const Gpu&, const GpuFilter& filter);

}  // namespace jaxops::knn
