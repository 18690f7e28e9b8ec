// Sorts the rows of a large search into groups around sampled centres, so that Pruning can skip
// pairs of tiles. The groups affect only the time that a search takes, never its result.
#pragma once

#include "common/arena.h"
#include "ops/knn/filter/filter.h"
#include "ops/knn/filter/group_sort.h"
#include "ops/knn/plan.h"

namespace jaxops::knn {

static_assert(TraitImplies(&MetricTraits::pruning, {TermKind::kSquaredDifference},
                           {Epilogue::kIdentity, Epilogue::kSqrt, Epilogue::kCosine}),
              "pruning bounds only Euclidean distances");

struct GroupPolicy {
  static constexpr int kMinGroups = 32, kMaxGroups = 2048;
  // On average, a group has this many times the tiles of the first round.
  static constexpr int kFirstRoundsPerGroup = 16;

  static int64_t MeanRows(int64_t k) {
    return kFirstRoundsPerGroup * (ListCapacity(k) / kTileRows) * kTileRows;
  }

  // 0 if the search is too small, or its metric has no triangle inequality.
  static int Groups(Platform platform, const SearchShape& shape) {
    // A GPU takes 8 ms for this many multiplications, and 0.3 ms to decide against grouping.
    constexpr double kMinGpuWork = 1e12;
    const double pairs =
        static_cast<double>(shape.queries) * shape.rows / (1 + shape.is_self_search);
    if (platform == Platform::kGpu && pairs * Max<int64_t>(shape.dims, 64) < kMinGpuWork) return 0;
    const int64_t groups = Min(shape.queries, shape.rows) / MeanRows(shape.k);
    // A CPU pays nothing for trying, and tight clusters need the groups.
    const int min_groups = platform == Platform::kCpu && shape.resolves_ties ? 8 : kMinGroups;
    return !TraitsOf(shape.metric).pruning || groups < min_groups ? 0 : Min(groups, kMaxGroups);
  }

  // Each group starts a new tile, and so do the inactive rows.
  static int MaxTiles(int64_t rows, int groups) { return CeilDiv(rows, kTileRows) + groups; }
};

// The scratch for the order of one side's rows.
struct GroupOrder {
  int64_t shuffled;  // The positions that are in use before the rows are grouped.
  int32_t* rows;     // The row at each position afterwards, or -1.
};

template <Platform kPlatform>
struct Groups {
  RoundedRows<kPlatform> centres;
  float* offsets;       // Half of each centre's squared norm, or +inf if no row may join it.
  int32_t* row_counts;  // Rows for each group, and then the sample's far and total counts.
  GroupOrder queries, data;
  GroupSort sort;
  int min_rows;  // A smaller group would give its rows no useful thresholds.

  // Also lays out filter.pruning.
  static Groups Take(Arena& scratch, const SearchShape& shape, Filter<kPlatform>& filter) {
    Pruning& pruning = filter.pruning;
    const int64_t groups = pruning.groups;
    const auto take = [&](int64_t rows, int64_t tiles, GroupedTiles& grouped) {
      grouped = {scratch.take<TileSummary>(tiles), scratch.take<float>(tiles * groups)};
      return GroupOrder{RoundUp(rows, kTileRows), scratch.take<int32_t>(tiles * kTileRows)};
    };
    pruning.grouping = scratch.take<Grouping>(1);
    pruning.home_tiles = scratch.take<int32_t>(groups);
    pruning.centre_distances = scratch.take<float>(groups * groups);
    const GroupOrder data = take(shape.rows, filter.schedule.data_tiles, pruning.data);
    pruning.queries = pruning.data;
    const GroupOrder queries =
        shape.is_self_search ? data
                             : take(shape.queries, filter.schedule.query_tiles, pruning.queries);
    return {RoundedRows<kPlatform>::Take(scratch, CeilDiv(groups, kTileRows), shape.dims),
            scratch.take<float>(groups),
            scratch.take<int32_t>(groups + 2),
            queries,
            data,
            GroupSort::Take(scratch, Max(queries.shuffled, data.shuffled), groups + 1),
            static_cast<int>(GroupPolicy::MeanRows(shape.k) / 32)};
  }
};

// Decides from the shuffled rows whether to group them, and if so finds their order.
void FormGroups(const Cpu&, const CpuFilter& filter, const Groups<Platform::kCpu>& groups);
void FormGroups(const Gpu&, const GpuFilter& filter, const Groups<Platform::kGpu>& groups);

// Fills in filter.pruning from the rows in that order. `gamma` bounds the GEMM's error.
void SummarizeGroups(const Cpu&, const CpuFilter&, const Groups<Platform::kCpu>&, double gamma);
void SummarizeGroups(const Gpu&, const GpuFilter&, const Groups<Platform::kGpu>&, double gamma);

// Recomputes each tile's `query_bound` from the current thresholds of its queries.
void UpdateQueryBounds(const Cpu&, const CpuFilter& filter);
void UpdateQueryBounds(const Gpu&, const GpuFilter& filter);

}  // namespace jaxops::knn
