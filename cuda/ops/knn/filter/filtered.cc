// Lays out the filter's scratch and runs its steps: choose a centre and scale, round the rows,
// group them if that is faster, filter and tighten in rounds, and re-rank.
#include "ops/knn/filter/filtered.h"

#include "common/slicer.h"
#include "ops/knn/costs.h"
#include "ops/knn/filter/centring.h"
#include "ops/knn/filter/groups.h"
#include "ops/knn/filter/passes.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

bool CanSumDifferences(const SearchShape& shape) {
  return shape.resolves_ties && TraitsOf(shape.metric).prefilter &&
         shape.real_bytes == sizeof(float) && shape.dims <= distances::kMaxFloat32SumDims;
}

// Without pruning, the second pass gains much only over a scan in slow float64.
bool HasSecondPass(const SearchShape& shape, int groups) {
  return CanSumDifferences(shape) && TraitsOf(shape.metric).filter &&
         (groups > 0 || !shape.considers_scan);
}

// A short search on a GPU cannot afford the idle launches.
bool HasRetry(const SearchShape& shape) {
  constexpr double kMinGpuWork = 1e11;
  const double work = 1.0 * shape.queries * shape.rows * Max<int64_t>(shape.dims, 64);
  return shape.resolves_ties && TraitsOf(shape.metric).filter &&
         (kPlatform == Platform::kCpu || work >= kMinGpuWork || !shape.considers_scan);
}

// For fewer queries, looking for a grid would cost too much beside the search.
bool SeeksGrid(const SearchShape& shape) {
  return shape.resolves_ties && !NormalizesRows(shape.metric) && shape.queries >= 512;
}

bool IsFaster(const SearchShape& shape) {
  constexpr int64_t kMaxNeighbors = 1024;  // A list must fit shared memory.
  constexpr int64_t kMinQueries = 48;      // For fewer, a scan is faster than the rounding.
  // The filter takes the elements of a batch one by one, and the scan all at once.
  const bool considers_scan = shape.batch > 1 || shape.considers_scan;
  if (considers_scan && ScanTime(kPlatform, shape) < FilterTime(kPlatform, shape)) return false;
  return (TraitsOf(shape.metric).filter || CanSumDifferences(shape)) && shape.dims > 0 &&
         shape.k <= kMaxNeighbors && shape.queries >= kMinQueries &&
         shape.rows >= 4 * ListCapacity(shape.k) && Max(shape.queries, shape.rows) <= 1 << 30;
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
  bool has_only_differences = false;
};

// The options that need the least scratch. A round adds 0.4 k candidates to a list, and the first
// needs thresholds from SeedThresholds. Each group pads the rounded rows, so wide rows get fewer.
FilterOptions LeanOptions(const SearchShape& shape) {
  const int groups = Min<int>(GroupPolicy::Groups(kPlatform, shape) / CeilDiv(shape.dims, 384),
                              GroupPolicy::kMaxGroups / 2);
  return {groups < GroupPolicy::kMinGroups ? 0 : groups, 1.4, true};
}

// Near ties are more common in many dimensions, where the error bound is wide.
int ShortCapacity(const SearchShape& shape) {
  return 2 * shape.k + 14 + shape.dims * shape.k / 1024;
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

// Its rounds are usually idle, so they are few.
FilterOptions DifferencesOptions(const SearchShape& shape) {
  return {.growth = shape.k <= 128 ? 8. : 2., .has_only_differences = true};
}

struct FilterScratch {
  CentringScratch centring;
  Filter<kPlatform> filter;
  Groups<kPlatform> groups;
  ValueGrid::Found* grid;
  SecondPass* second_pass;
  double* norms = nullptr;

  FilterScratch(Arena& scratch, const SearchShape& shape, FilterOptions options) {
    const int group_count = options.groups;
    using Rows = RoundedRows<kPlatform>;
    const int64_t start = scratch.used();
    Schedule& schedule = filter.schedule;
    schedule = {GroupPolicy::MaxTiles(shape.queries, group_count),
                GroupPolicy::MaxTiles(shape.rows, group_count),
                shape.is_self_search && !SumsProducts(shape.metric), options.growth};
    centring = CentringScratch::Take(scratch, shape.dims);
    grid = scratch.take<ValueGrid::Found>(1), second_pass = scratch.take<SecondPass>(1);
    const int64_t rounded_dims =
        TraitsOf(shape.metric).filter && !options.has_only_differences ? shape.dims : 0;
    if (rounded_dims == 0)
      norms = scratch.take<double>(shape.rows + (schedule.symmetric ? 0 : shape.queries));
    filter.data = Rows::Take(scratch, schedule.data_tiles, rounded_dims);
    filter.queries =
        schedule.symmetric ? filter.data : Rows::Take(scratch, schedule.query_tiles, rounded_dims);
    filter.k = Max<int64_t>(shape.k - (shape.self == Self::kFirst), 1);
    filter.capacity = options.has_short_lists ? ShortCapacity(shape)
                                              : ListCapacity((schedule.growth - 1) * shape.k);
    filter.skips_own_position = shape.self != Self::kCompetes;
    const int64_t positions = filter.queries.positions;
    filter.margins = scratch.take<float>(positions);
    filter.counts = scratch.take<int32_t>(positions);
    filter.tightened_counts = scratch.take<int32_t>(positions);
    if (HasRetry(shape) && rounded_dims > 0)
      filter.tied_thresholds = scratch.take<float>(positions);
    filter.pruning.groups = group_count;
    if (group_count > 0) {
      groups = Groups<kPlatform>::Take(scratch, shape, filter);
      int first_rows = ListCapacity(shape.k);
      if (!options.has_short_lists) {
        // The lists shrink a little to make up for the tiles that groups leave partly empty.
        const int64_t free_bytes = Budget(shape) - (scratch.used() - start) - Arena::kAlignment;
        first_rows = filter.capacity =
            Clamp<int64_t>(free_bytes / (positions * int{sizeof(Candidate)}),
                           filter.capacity * 7 / 8, filter.capacity);
      }
      schedule.near = GroupPolicy::kFirstRoundsPerGroup * schedule.first(first_rows).end;
    }
    filter.lists = scratch.take<Candidate>(
        Max(positions * filter.capacity, kTileRows * ListCapacity(filter.k)));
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

int PartCapacity(const Filter<kPlatform>& filter) {
  return Max<int>(ListCapacity(filter.k), filter.capacity);
}

// Calls body(part) for parts of the queries, each of which borrows all the memory of the short
// lists for lists of the usual length.
template <class Body>
void ForEachPart(const Filter<kPlatform>& filter, Body body) {
  Filter<kPlatform> part = filter;
  part.capacity = PartCapacity(filter);
  const int all = filter.schedule.query_tiles,
            at_once = Max<int64_t>(int64_t{all} * filter.capacity / part.capacity, 1);
  for (int first = 0; first < all; first += at_once) {
    part.schedule.first_tile = first, part.schedule.query_tiles = Min(at_once, all - first);
    body(part);
  }
}

// Gives each query the threshold of the data tiles around its own, and leaves its list empty.
// Returns how many rows set the thresholds.
int SeedThresholds(const Device& device, const Filter<kPlatform>& filter) {
  // Better thresholds make overflows rarer, but would be a large part of a small search.
  const int doublings = filter.schedule.data_tiles < 512 ? 2 : 3;
  const int capacity = PartCapacity(filter);
  const int first_round = capacity / kTileRows, tiles = first_round << doublings;
  ForEachPart(filter, [&](const Filter<kPlatform>& part) {
    for (int begin = 0, end = first_round; end <= tiles; begin = end, end *= 2) {
      FilterRound(device, part, {begin, end, false, true});
      Tighten(device, part);
    }
    Checkpoint(device, 0);
  });
  ForEachIf(device, filter.condition, filter.queries.positions, [=] JAXOPS_HD(int64_t query) {
    if (filter.counts[query] <= capacity) filter.counts[query] = 0;
    filter.tightened_counts[query] = 0;
  });
  return Min(tiles, filter.schedule.offsets()) * kTileRows;
}

// Rounds and groups the rows.
template <class T>
void Prepare(const Device& device, const FilteredSearch<T>& job, Centring centring, ValueGrid grid,
             Condition condition, FilterScratch& scratch) {
  const Search<T>& search = job.search;
  Filter<kPlatform>& filter = scratch.filter;
  const Schedule schedule = filter.schedule;
  const auto model = ErrorModel::Of<T, kPlatform>(search.metric, search.data.dims);
  filter.slack_factor = model.slack_factor(search.metric);
  const auto round_side = [&](RoundedRows<kPlatform> out, distances::RowsFor<T> points, Mask mask,
                              unsigned roles, const int32_t* order) {
    const Shuffle shuffle(RoundUp(points.count, kTileRows));
    RoundRows(device, Rounding<T, kPlatform>{filter, out, points, mask, shuffle, centring, grid,
                                             model, search.metric, roles, order});
  };
  const auto round_rows = [&](const int32_t* query_order, const int32_t* data_order) {
    round_side(filter.data, job.data, search.data_mask,
               kData | (schedule.symmetric ? kQueries : 0u), data_order);
    if (schedule.symmetric) return;
    round_side(filter.queries, job.queries, search.query_mask, kQueries, query_order);
  };

  filter.condition = condition;
  round_rows(nullptr, nullptr);

  if (filter.pruning.groups > 0) {
    FormGroups(device, filter, scratch.groups);
    round_rows(scratch.groups.queries.rows, scratch.groups.data.rows);
    SummarizeGroups(device, filter, scratch.groups, model.gamma);
  }
}

}  // namespace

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
  const SearchShape& shape = job.shape;
  const Mask mask = job.search.data_mask;
  const FilterOptions options = OptionsThatFit(shape, arena.left());
  FilterScratch scratch(arena, shape, options);
  Filter<kPlatform>& filter = scratch.filter;
  const Centring centring = ChooseCentring(device, job.data, mask, scratch.centring);
  const ValueGrid grid =
      SeeksGrid(shape) ? FindGrid(device, job.data, mask,
                                  filter.schedule.symmetric ? nullptr : &job.queries, scratch.grid)
                       : ValueGrid{};
  if (TraitsOf(shape.metric).filter) {
    Prepare(device, job, centring, grid, {}, scratch);
  } else if constexpr (sizeof(T) == sizeof(float)) {
    BeginDifferences(device, {job.search, job.queries, job.data, centring.scale, grid},
                     scratch.norms, filter);
  }
  const bool has_second_pass = HasSecondPass(shape, filter.pruning.groups);
  const bool has_retry = HasRetry(shape);
  // The later passes are usually idle.
  const double retry_end = has_second_pass ? 0.97 : 1, first_end = retry_end - 0.03 * has_retry;
  RunRounds(PartOf(device, 0, first_end), filter, filter.capacity);
  if (has_retry) MarkTiedForScan(device, filter);
  Finish(device, job, filter);
  if (has_retry)
    RetryTiedQueries(PartOf(device, first_end, retry_end), job, scratch.second_pass, filter);
  if constexpr (sizeof(T) == sizeof(float)) {
    if (!has_second_pass) return;
    RunSecondPass(PartOf(device, retry_end, 1), job,
                  {job.search, job.queries, job.data, centring.scale, grid}, scratch.second_pass,
                  filter);
  }
}

int64_t DifferencesBytes(const Device&, const SearchShape& shape) {
  return Bytes(shape, DifferencesOptions(shape)) +
         RoundUp((shape.queries + 1) * sizeof(int32_t), Arena::kAlignment);
}

void FilterByDifferences(const Device& device, const SearchShape& shape, Search<float> search,
                         distances::StoredRows queries, distances::StoredRows data,
                         const int32_t* wanted, Arena arena) {
  int32_t* const fallback = arena.take<int32_t>(shape.queries + 1);
  FilterScratch scratch(arena, shape, DifferencesOptions(shape));
  Filter<kPlatform>& filter = scratch.filter;
  bool* const runs = &scratch.second_pass->runs;
  double* const scale = scratch.centring.scale;
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { *runs = *wanted, *scale = 1; });
  filter.condition = {runs};
  search.data.dims = search.queries.dims = data.dims;
  if (NormalizesRows(shape.metric)) {
    search.data.scales = data.scales = scratch.norms;
    search.queries.scales = queries.scales = scratch.norms + data.count;
  }
  BeginDifferences(device, {search, queries, data, scale, {}}, scratch.norms, filter);
  RunRounds(device, filter, filter.capacity);
  Finish(device,
         FilteredSearch<float>{shape, search, {}, queries, data, {fallback + 1, fallback}, nullptr},
         filter);
}

LeanSizes LeanFilterSizes(const Device&, const SearchShape& shape) {
  const FilterOptions options = LeanOptions(shape);
  return {options.groups, ShortCapacity(shape), Bytes(shape, options)};
}

template <class T>
void RunLeanFilter(const Device& device, const FilteredSearch<T>& job, LeanConditions conditions,
                   Arena arena) {
  FilterScratch scratch(arena, job.shape, LeanOptions(job.shape));
  Prepare(device, job, ChooseCentring(device, job.data, job.search.data_mask, scratch.centring), {},
          conditions.either, scratch);
  Filter<kPlatform>& filter = scratch.filter;
  filter.condition = conditions.short_lists;
  RunRounds(PartOf(device, 0, 0.5), filter, SeedThresholds(device, filter) / 2);
  Finish(device, job, filter);

  const int tiles = filter.schedule.query_tiles;
  filter.schedule.symmetric = false, filter.schedule.growth = 2,
  filter.condition = conditions.in_parts;
  Grouping* const grouping = filter.pruning.grouping;
  ForEachIf(device, filter.condition, grouping != nullptr,
            [=] JAXOPS_HD(int64_t) { grouping->schedule.symmetric = false; });
  ForEachPart(filter, [&](const Filter<kPlatform>& part) {
    const double first = tiles + part.schedule.first_tile, end = first + part.schedule.query_tiles;
    RunRounds(PartOf(device, first / (2 * tiles), end / (2 * tiles)), part, part.capacity);
    Finish(device, job, part);
  });
}

template void FilterAndRerank(const Device&, const FilteredSearch<float>&, Arena);
template void FilterAndRerank(const Device&, const FilteredSearch<double>&, Arena);
template void RunLeanFilter(const Device&, const FilteredSearch<float>&, LeanConditions, Arena);
template void RunLeanFilter(const Device&, const FilteredSearch<double>&, LeanConditions, Arena);

}  // namespace jaxops::knn
