// Grouping assigns each row to its nearest centre. The centres are the first rows of the shuffled
// data. Their dot products with the rows are stored in the candidate lists, which are not yet in
// use.
#include "ops/knn/filter/groups.h"

#include "common/driver.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;
using Rows = RoundedRows<kPlatform>;
using Products = CentreProducts<kPlatform>;

// Which dot products are adjacent in memory, so that the threads' reads are coalesced.
enum class Adjacent { kRows, kGroups };

struct Job {
  const Device& device;
  const Filter<kPlatform>& filter;
  const Groups<kPlatform>& groups;

  // Calls body(i) for i in [0, count), if grouping is enabled.
  template <class Body>
  void ForEachIfGrouping(int64_t count, Body body) const {
    ForEachIf(device, {&filter.pruning.grouping->enabled}, count, body);
  }

  Products Plan(Rows rows, int64_t first_tile, int64_t tiles, Adjacent adjacent) const {
    const int count = filter.pruning.groups;
    const bool by_row = adjacent == Adjacent::kRows;
    return {rows,
            groups.centres,
            first_tile,
            tiles,
            count,
            by_row ? 1 : count,
            by_row ? kTileRows : 1,
            reinterpret_cast<float*>(filter.lists),
            {&filter.pruning.grouping->enabled}};
  }

  // Multiplies the first `tiles`, as many at a time as the lists have room for, and calls
  // body(products, i) for each of their rows, or for each of their pairs with a group.
  template <class Body>
  void ForEachOfProducts(Rows rows, int64_t tiles, Adjacent adjacent, Body body) const {
    const int64_t floats = filter.queries.positions * filter.capacity * 2;
    const int64_t at_once = floats / (kTileRows * filter.pruning.groups);
    for (int64_t first = 0; first < tiles; first += at_once) {
      const Products products = Plan(rows, first, Min(at_once, tiles - first), adjacent);
      Multiply(device, products);
      ForEachIfGrouping(
          products.tiles * (adjacent == Adjacent::kRows ? kTileRows : products.groups),
          [=] JAXOPS_HD(int64_t i) { body(products, i); });
    }
  }
};

JAXOPS_HD bool IsActive(RowState state) {
  return state.bias < kInfinity<float> || state.threshold > -kInfinity<float>;
}

struct Nearest {
  int group = 0;
  float score = kInfinity<float>;  // Half of the squared distance, minus the row's half norm.
};

JAXOPS_HD Nearest NearestCentre(const Products& products, const float* offsets, int64_t i) {
  Nearest nearest;
  JAXOPS_UNROLL_BY(8)
  for (int group = 0; group < products.groups; ++group) {
    const float score = offsets[group] - products.at(i / kTileRows, i % kTileRows, group);
    if (score < nearest.score) nearest = {group, score};
  }
  return nearest;
}

void ChooseCentres(const Job& job) {
  const Rows data = job.filter.data;
  const Groups<kPlatform> groups = job.groups;
  const int count = job.filter.pruning.groups;
  ForEachIf(job.device, job.filter.condition, groups.centres.positions * data.depth,
            [=] JAXOPS_HD(int64_t i) { groups.centres.elements[i] = data.elements[i]; });
  ForEachIf(job.device, job.filter.condition, count + 2, [=] JAXOPS_HD(int64_t group) {
    groups.row_counts[group] = 0;
    if (group >= count) return;
    const bool is_usable = IsActive(data.states[group]) && IsFinite(data.widths[group]);
    groups.centres.half_norms[group] = data.half_norms[group];
    groups.offsets[group] = is_usable ? data.half_norms[group] : kInfinity<float>;
  });
}

// Enables grouping if, for a sample of rows, enough centres are much further than the nearest. A
// row that the filter cannot tell from its centre counts many times: it shows that there are tight
// clusters, whose second pass needs pruning even if most of them have no centre.
void DecideWhetherToGroup(const Job& job) {
  constexpr int kSampleTiles = 8;
  constexpr float kFarSquares = 5, kFarFraction = 0.45, kTight = 5e-3;
  constexpr int kTightWeight = 16;
  const Rows data = job.filter.data;
  Products products =
      job.Plan(data, job.groups.centres.positions / kTileRows, kSampleTiles, Adjacent::kRows);
  products.condition = job.filter.condition;
  Multiply(job.device, products);
  const float* offsets = job.groups.offsets;
  int32_t* sample_counts = job.groups.row_counts + products.groups;
  ForEachIf(job.device, job.filter.condition, kSampleTiles * kTileRows, [=] JAXOPS_HD(int64_t i) {
    const int64_t position = products.first_tile * kTileRows + i;
    if (!IsActive(data.states[position])) return;
    const float half_norm = data.half_norms[position];
    const float nearest = half_norm + NearestCentre(products, offsets, i).score;
    const float limit = kFarSquares * nearest - half_norm;
    int32_t far = 0, all = 0;
    JAXOPS_UNROLL_BY(8)
    for (int group = 0; group < products.groups; ++group) {
      const float score = offsets[group] - products.at(i / kTileRows, i % kTileRows, group);
      all += IsFinite(score), far += IsFinite(score) && score > limit;
    }
    if (nearest < kTight * half_norm) far *= kTightWeight;
    AtomicAdd(sample_counts[0], far), AtomicAdd(sample_counts[1], all);
  });
  Grouping* grouping = job.filter.pruning.grouping;
  Schedule shuffled = job.filter.schedule;
  shuffled.query_tiles = job.groups.queries.shuffled / kTileRows;
  shuffled.data_tiles = job.groups.data.shuffled / kTileRows;
  const Condition condition = job.filter.condition;
  ForEach(job.device, 1, [=] JAXOPS_HD(int64_t) {
    *grouping = {condition.holds() && sample_counts[0] > kFarFraction * sample_counts[1], shuffled};
  });
}

// Drops the centres that are nearest to too few rows, in a sample of a quarter of the rows. That
// can only enlarge the other groups.
void DropSmallGroups(const Job& job) {
  const Rows data = job.filter.data;
  const Groups<kPlatform> groups = job.groups;
  const auto count_row = [=] JAXOPS_HD(const Products& products, int64_t i) {
    if (!IsActive(data.states[products.first_tile * kTileRows + i])) return;
    AtomicAdd(groups.row_counts[NearestCentre(products, groups.offsets, i).group], 1);
  };
  job.ForEachOfProducts(data, groups.data.shuffled / kTileRows / 4, Adjacent::kRows, count_row);
  job.ForEachIfGrouping(job.filter.pruning.groups, [=] JAXOPS_HD(int64_t group) {
    if (groups.row_counts[group] < groups.min_rows) groups.offsets[group] = kInfinity<float>;
  });
}

// Inactive rows go to one more group, beyond the tiles of the schedule.
void SortRows(const Job& job, Rows rows, GroupOrder order, GroupedTiles tiles) {
  const GroupSort sort = job.groups.sort;
  const float* offsets = job.groups.offsets;
  const int64_t items = order.shuffled;
  const auto label = [=] JAXOPS_HD(const Products& products, int64_t i) {
    const int64_t item = products.first_tile * kTileRows + i;
    sort.labels[item] =
        IsActive(rows.states[item]) ? NearestCentre(products, offsets, i).group : products.groups;
  };
  job.ForEachOfProducts(rows, items / kTileRows, Adjacent::kRows, label);
  job.ForEachIfGrouping(rows.positions, [=] JAXOPS_HD(int64_t position) {
    order.rows[position] = -1;
    if (position % kTileRows == 0) tiles.summaries[position / kTileRows].group = sort.groups - 1;
  });
  job.ForEachIfGrouping(sort.count_slots(items), [=] JAXOPS_HD(int64_t i) { sort.counts[i] = 0; });
  job.ForEachIfGrouping(CeilDiv(items, sort.chunk),
                        [=] JAXOPS_HD(int64_t i) { sort.CountChunk(i, items); });
  job.ForEachIfGrouping(sort.groups,
                        [=] JAXOPS_HD(int64_t group) { sort.AddUpChunks(group, items); });
  job.ForEachIfGrouping(sort.groups, [=] JAXOPS_HD(int64_t group) { sort.FindFirstTile(group); });
  job.ForEachIfGrouping(items, [=] JAXOPS_HD(int64_t item) {
    const int64_t position = sort.position(item);
    order.rows[position] = rows.row_indices[item];
    if (position % kTileRows == 0) tiles.summaries[position / kTileRows].group = sort.labels[item];
  });
}

// The error of the dot product of rows u and v is at most gamma (half_norm(u) + half_norm(v)).
// Twice that also covers the float32 arithmetic here.
void SummarizeTiles(const Job& job, Rows rows, GroupedTiles tiles, float gamma) {
  const int64_t count = rows.positions / kTileRows;
  job.ForEachIfGrouping(count, [=] JAXOPS_HD(int64_t tile) {
    float half_norm = 0, slack = 0;
    JAXOPS_UNROLL_BY(8)
    for (int64_t position = tile * kTileRows; position < (tile + 1) * kTileRows; ++position) {
      half_norm = Max(half_norm, rows.half_norms[position]);
      slack = Max(slack, rows.half_norms[position] - rows.states[position].bias);
    }
    tiles.summaries[tile] = {tiles.summaries[tile].group, half_norm,
                             slack + gamma * (half_norm + slack), kInfinity<float>};
  });
  const auto project = [=] JAXOPS_HD(const Products& products, int64_t i) {
    const int64_t tile = i / products.groups, group = i % products.groups;
    const int64_t at = products.first_tile + tile;
    const TileSummary summary = tiles.summaries[at];
    if (summary.group == products.groups) return;
    float lowest = kInfinity<float>;
    JAXOPS_UNROLL_BY(8)
    for (int row = 0; row < kTileRows; ++row) {
      const float projection =
          products.at(tile, row, summary.group) - products.at(tile, row, group);
      lowest = rows.row_indices[at * kTileRows + row] < 0 ? lowest : Min(lowest, projection);
    }
    const float* half_norms = products.centres.half_norms;
    tiles.min_projections[at * products.groups + group] =
        lowest -
        2 * gamma * (2 * summary.half_norm + half_norms[summary.group] + half_norms[group]);
  };
  job.ForEachOfProducts(rows, count, Adjacent::kGroups, project);
}

void ComputeCentreDistances(const Job& job, float gamma) {
  const Rows centres = job.groups.centres;
  float* centre_distances = job.filter.pruning.centre_distances;
  const auto store_distances = [=] JAXOPS_HD(const Products& products, int64_t i) {
    const int64_t tile = i / products.groups, group = i % products.groups;
    const int64_t first = (products.first_tile + tile) * kTileRows;
    for (int row = 0; row < Min<int64_t>(kTileRows, products.groups - first); ++row) {
      const float half_norms = centres.half_norms[first + row] + centres.half_norms[group];
      centre_distances[(first + row) * products.groups + group] =
          2 * (half_norms * (1 + 2 * gamma) - products.at(tile, row, group));
    }
  };
  job.ForEachOfProducts(centres, centres.positions / kTileRows, Adjacent::kGroups, store_distances);
}

}  // namespace

void FormGroups(const Device& device, const Filter<kPlatform>& filter,
                const Groups<kPlatform>& groups) {
  const Job job{device, filter, groups};
  const Pruning pruning = filter.pruning;
  const GroupSort sort = groups.sort;
  ChooseCentres(job);
  DecideWhetherToGroup(job);
  DropSmallGroups(job);
  SortRows(job, filter.data, groups.data, pruning.data);
  job.ForEachIfGrouping(pruning.groups, [=] JAXOPS_HD(int64_t group) {
    pruning.home_tiles[group] = sort.first_tiles[group];
    if (group > 0) return;
    Schedule& schedule = pruning.grouping->schedule;
    schedule.query_tiles = schedule.data_tiles = sort.first_tiles[pruning.groups];
    schedule.stride = Schedule::EvenStride(schedule.data_tiles);
  });
  if (filter.schedule.symmetric) return;
  SortRows(job, filter.queries, groups.queries, pruning.queries);
  job.ForEachIfGrouping(1, [=] JAXOPS_HD(int64_t) {
    pruning.grouping->schedule.query_tiles = sort.first_tiles[pruning.groups];
  });
}

void SummarizeGroups(const Device& device, const Filter<kPlatform>& filter,
                     const Groups<kPlatform>& groups, double gamma) {
  const Job job{device, filter, groups};
  ComputeCentreDistances(job, gamma);
  SummarizeTiles(job, filter.data, filter.pruning.data, gamma);
  if (!filter.schedule.symmetric)
    SummarizeTiles(job, filter.queries, filter.pruning.queries, gamma);
}

void UpdateQueryBounds(const Device& device, const Filter<kPlatform>& filter) {
  const Pruning pruning = filter.pruning;
  const Filter<kPlatform> copy = filter;
  const int first_tile = filter.schedule.first_tile;
  ForEachIf(device, filter.condition, filter.schedule.query_tiles, [=] JAXOPS_HD(int64_t i) {
    if (!pruning.is_on()) return;
    const int64_t tile = first_tile + i;
    float query_bound = -kLargest<float>;
    JAXOPS_UNROLL_BY(16)
    for (int64_t position = tile * kTileRows; position < (tile + 1) * kTileRows; ++position) {
      query_bound = Max(query_bound, copy.QueryBound(position));
    }
    pruning.queries.summaries[tile].query_bound = query_bound + std::abs(query_bound) * 0x1p-22f;
  });
}

}  // namespace jaxops::knn
