// Lays out the filter's scratch and runs its steps: choose a centre and scale, round the rows,
// group them if that is faster, filter and tighten in rounds, and re-rank.
#include "ops/knn/filter/filtered.h"

#include "common/slicer.h"
#include "ops/knn/costs.h"
#include "ops/knn/filter/centring.h"
#include "ops/knn/filter/groups.h"
#include "ops/knn/filter/lists.h"
#include "ops/knn/rerank.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

bool IsFaster(const SearchShape& shape) {
  constexpr int64_t kMaxNeighbors = 1024;  // A list must fit shared memory.
  constexpr int64_t kMinQueries = 48;      // For fewer, a scan is faster than the rounding.
  // The filter takes the elements of a batch one by one, and the scan all at once.
  const bool considers_scan = shape.batch > 1 || shape.considers_scan;
  if (considers_scan && ScanTime(kPlatform, shape) < FilterTime(kPlatform, shape)) return false;
  return TraitsOf(shape.metric).filter && shape.dims > 0 && shape.k <= kMaxNeighbors &&
         shape.queries >= kMinQueries && shape.rows >= 4 * ListCapacity(shape.k) &&
         Max(shape.queries, shape.rows) <= 1 << 30;
}

// The scratch budget, minus the inverse norms that outlive the filter.
int64_t Budget(const SearchShape& shape) {
  const bool has_norms = NormalizesRows(shape.metric) || SumsProducts(shape.metric);
  const int64_t rows = shape.rows + (shape.is_self_search ? 0 : shape.queries);
  return shape.ScratchBudget() - (has_norms ? rows * int{sizeof(double)} : 0);
}

// The options that trade more scratch for speed.
struct FilterOptions {
  int groups = 0;  // With none, the rows stay shuffled.
  double growth = 2;
  bool has_short_lists = false;
};

// A round adds k / 2 candidates to these lists. The first needs thresholds from SeedThresholds.
constexpr FilterOptions kShortLists{.growth = 1.5, .has_short_lists = true};

// Near ties are more common in very many dimensions, where the error bound is wide.
int ShortCapacity(const SearchShape& shape) {
  return 2 * shape.k + 22 + Max<int64_t>(shape.dims - 1024, 0) * shape.k / 512;
}

FilterOptions FastestOptions(const SearchShape& shape) {
  if (const int groups = GroupPolicy::Groups(kPlatform, shape)) return {.groups = groups};
  // With few queries a round costs little more than its launches, so there are fewer and longer
  // ones. The longer lists are then small beside the data.
  constexpr int kFastGrowth = 8, kMaxNeighbors = 128;
  const int64_t list_bytes =
      RoundUp(shape.queries, kTileRows) * ListCapacity(kFastGrowth * shape.k) * sizeof(Candidate);
  const bool is_few =
      shape.k <= kMaxNeighbors && 8 * list_bytes <= shape.rows * shape.dims * shape.real_bytes;
  return is_few ? FilterOptions{.growth = kFastGrowth} : FilterOptions{};
}

struct FilterScratch {
  CentringScratch centring;
  Filter<kPlatform> filter;
  Groups<kPlatform> groups;

  FilterScratch(Arena& scratch, const SearchShape& shape, FilterOptions options) {
    const int group_count = options.groups;
    using Rows = RoundedRows<kPlatform>;
    const int64_t start = scratch.used();
    Schedule& schedule = filter.schedule;
    schedule = {GroupPolicy::MaxTiles(shape.queries, group_count),
                GroupPolicy::MaxTiles(shape.rows, group_count),
                shape.is_self_search && !SumsProducts(shape.metric), options.growth};
    centring = CentringScratch::Take(scratch, shape.dims);
    filter.data = Rows::Take(scratch, schedule.data_tiles, shape.dims);
    filter.queries =
        schedule.symmetric ? filter.data : Rows::Take(scratch, schedule.query_tiles, shape.dims);
    filter.k = Max<int64_t>(shape.k - (shape.self == Self::kFirst), 1);
    filter.capacity = options.has_short_lists ? ShortCapacity(shape)
                                              : ListCapacity((schedule.growth - 1) * shape.k);
    filter.skips_own_position = shape.self != Self::kCompetes;
    const int64_t positions = filter.queries.positions;
    filter.margins = scratch.take<float>(positions);
    filter.counts = scratch.take<int32_t>(positions);
    filter.tightened_counts = scratch.take<int32_t>(positions);
    filter.pruning.groups = group_count;
    if (group_count > 0) {
      groups = Groups<kPlatform>::Take(scratch, shape, filter);
      // The lists shrink a little to make up for the tiles that groups leave partly empty.
      const int64_t free_bytes = Budget(shape) - (scratch.used() - start) - Arena::kAlignment;
      filter.capacity = Clamp<int64_t>(free_bytes / (positions * int{sizeof(Candidate)}),
                                       filter.capacity * 7 / 8, filter.capacity);
      schedule.near = GroupPolicy::kFirstRoundsPerGroup * schedule.first(filter.capacity).end;
    }
    filter.lists = scratch.take<Candidate>(
        Max(positions * filter.capacity, kTileRows * ListCapacity(filter.k + 1)));
  }
};

int64_t Bytes(const SearchShape& shape, FilterOptions options) {
  Arena counter;
  FilterScratch(counter, shape, options);
  return counter.used();
}

FilterOptions OptionsThatFit(const SearchShape& shape, int64_t free_bytes) {
  const FilterOptions fastest = FastestOptions(shape);
  return Bytes(shape, fastest) <= Min(free_bytes, Budget(shape)) ? fastest : FilterOptions{};
}

// Without thresholds every pair passes, and `first_rows` must then fit a list.
void RunRounds(const Device& device, const Filter<kPlatform>& filter, int first_rows) {
  const Schedule& schedule = filter.schedule;
  // Tensor cores do some twenty operations in the time of an ordinary one.
  constexpr double kTileOperations =
      kTileRows * kTileRows / (kPlatform == Platform::kGpu ? 20. : 1.);
  constexpr int kMinOffsets = 8;  // With fewer, each query tile would be read too often.
  Slicer slicer(kTileOperations * schedule.query_tiles * filter.data.depth, kMinOffsets);
  const double offsets = schedule.near + schedule.offsets();
  for (Round round = schedule.first(first_rows); round.begin < schedule.offsets();
       round = schedule.after(round)) {
    if (round.far) UpdateQueryBounds(device, filter);
    const int before = round.far ? schedule.near : 0;
    const Device part =
        PartOf(device, (before + round.begin) / offsets, (before + round.end) / offsets);
    slicer.Run(part, round.end - round.begin, [&](int first, int count) {
      FilterRound(device, filter, {round.begin + first, round.begin + first + count, round.far});
    });
    Tighten(device, filter);
  }
}

// Gives each query the threshold of the first data tiles, and leaves its list empty. A part of the
// queries at a time borrows all the lists' memory. Returns how many rows set the thresholds.
int SeedThresholds(const Device& device, const Filter<kPlatform>& filter) {
  constexpr int kSeedRounds = 3;
  Filter<kPlatform> part = filter;
  part.k += 1, part.skips_own_position = false;  // A part's positions are not those of the data.
  part.capacity = ListCapacity(part.k);
  const int tiles = Min(part.capacity / kTileRows << kSeedRounds, filter.schedule.data_tiles);
  const int at_once =
      Max<int64_t>(int64_t{filter.schedule.query_tiles} * filter.capacity / part.capacity, 1);
  for (int first = 0; first < filter.schedule.query_tiles; first += at_once) {
    part.schedule = {Min(at_once, filter.schedule.query_tiles - first), tiles, false};
    part.queries = filter.queries.from(first, part.schedule.query_tiles);
    part.margins = filter.margins + first * kTileRows;
    part.counts = filter.counts + first * kTileRows;
    part.tightened_counts = filter.tightened_counts + first * kTileRows;
    RunRounds(PartOf(device, 0, 0), part, part.capacity);
  }
  ForEachIf(device, filter.condition, filter.queries.positions, [=] JAXOPS_HD(int64_t query) {
    if (filter.counts[query] <= part.capacity) filter.counts[query] = 0;
    filter.tightened_counts[query] = 0;
  });
  return tiles * kTileRows;
}

}  // namespace

int64_t ConditionalFilterBytes(const Device&, const SearchShape& shape) {
  return Bytes(shape, kShortLists);
}

int64_t FilteredBytes(const Device&, const SearchShape& shape, int64_t free_bytes) {
  if (!IsFaster(shape)) return 0;
  // With few dimensions, the padding can make the rounded copy larger than the input.
  constexpr int64_t kAlwaysAllowed = 8 << 20;
  const int64_t bytes = Bytes(shape, OptionsThatFit(shape, free_bytes));
  SearchShape padded = shape;
  padded.queries = RoundUp(shape.queries, kTileRows);
  return bytes <= Min(free_bytes, Max(Budget(padded), kAlwaysAllowed)) ? bytes : 0;
}

template <class T>
void FilterAndRerank(const Device& device, const FilteredSearch<T>& job, Arena arena) {
  const Search<T>& search = job.search;
  const FilterOptions options =
      job.condition.flag ? kShortLists : OptionsThatFit(job.shape, arena.left());
  FilterScratch scratch(arena, job.shape, options);
  Filter<kPlatform>& filter = scratch.filter;
  const Schedule schedule = filter.schedule;
  filter.condition = job.condition;
  const auto model = ErrorModel::Of<T, kPlatform>(search.metric, search.data.dims);
  filter.slack_factor = model.slack_factor(search.metric);
  const Centring centring = ChooseCentring(device, search.data, search.data_mask, scratch.centring);
  const auto round_side = [&](RoundedRows<kPlatform> out, Points<T> points, Mask mask,
                              unsigned roles, const int32_t* order) {
    const Shuffle shuffle(RoundUp(points.count, kTileRows));
    RoundRows(device, Rounding<T, kPlatform>{filter, out, points, mask, shuffle, centring, model,
                                             search.metric, roles, order});
  };
  const auto round_rows = [&](const int32_t* query_order, const int32_t* data_order) {
    round_side(filter.data, search.data, search.data_mask,
               kData | (schedule.symmetric ? kQueries : 0u), data_order);
    if (schedule.symmetric) return;
    round_side(filter.queries, job.unit_queries, search.query_mask, kQueries, query_order);
  };

  round_rows(nullptr, nullptr);
  if (options.groups > 0) {
    FormGroups(device, filter, scratch.groups);
    round_rows(scratch.groups.queries.rows, scratch.groups.data.rows);
    SummarizeGroups(device, filter, scratch.groups, model.gamma);
  }
  RunRounds(device, filter,
            options.has_short_lists ? SeedThresholds(device, filter) * 3 / 4 : filter.capacity);
  const Pruning pruning = filter.pruning;
  int32_t* const fallback_count = job.fallback.count;
  float* const pruned = job.pruned;
  ForEachIf(device, job.condition, 1, [=] JAXOPS_HD(int64_t) {
    *fallback_count = 0;
    if (pruning.grouping) *pruned = pruning.PrunedFraction();
  });
  Rerank(device,
         Reranking<T, FilteredLists<kPlatform>>{{filter}, search, job.fallback, job.condition});
}

template void FilterAndRerank(const Device&, const FilteredSearch<float>&, Arena);
template void FilterAndRerank(const Device&, const FilteredSearch<double>&, Arena);

}  // namespace jaxops::knn
