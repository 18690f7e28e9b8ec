// A few rounds of k-means on a sample give the centres. Every search for a row's nearest centres is
// a probe of the root.
#include "ops/knn/approximate/partition.h"

#include "common/slicer.h"
#include "ops/knn/approximate/copies.h"
#include "ops/knn/label_sort.h"

namespace jaxops::knn::approximate {
namespace {

// The shortest lists that a probe can fill.
constexpr int kMinLength = 4;

struct Scratch {
  uint16_t* workspace;
  Entry* rankings;
  Entry* sample_rankings;
  int32_t* training_rows;
  LabelSort training_sort, sort;
  Copies copies;
  int64_t end;

  Scratch(Arena scratch, const Partition& partition) {
    const Plan& plan = partition.plan;
    const int64_t rows = partition.leaves.capacity;
    workspace =
        TakeWorkspace(scratch, Device::kPlatform, partition.max_ranked, partition.leaves.depth);
    rankings = scratch.take<Entry>(
        Max(partition.query_count * plan.batch, partition.max_ranked * kMinLength));
    sample_rankings = scratch.take<Entry>(plan.samples * plan.batch);
    training_rows = scratch.take<int32_t>(plan.training_rows);
    training_sort =
        LabelSort::Take(scratch, Device::kPlatform, plan.training_rows, plan.leaves + 1);
    sort = LabelSort::Take(scratch, Device::kPlatform, rows, plan.leaves + 1);
    copies = Copies::Take(scratch, rows, plan.leaves);
    end = scratch.used();
  }
};

void PackRoot(const Device& device, const Partition& partition, bool is_dot) {
  const Leaves& leaves = partition.leaves;
  PackLeaves(
      device,
      Packing<float>{partition.root, {{leaves.centres, leaves.count, leaves.depth, 0}}, is_dot});
}

// Lists the nearest leaves beyond their floors for `count` rows, or for that many of `subset`.
template <class T>
void RankLeaves(const Device& device, Condition condition, const Partition& partition,
                const Scratch& scratch, FloatRows<T> rows, const int32_t* subset, int64_t count,
                Lists rankings, bool is_dot) {
  Task* const tasks = partition.root_tasks;
  TaskQueue* const queue = partition.root_queue;
  ForEachIf(device, condition, count * rankings.length, [=] JAXOPS_HD(int64_t i) {
    rankings.entries[i] = {};
    if (i == 0) *queue = {static_cast<int32_t>(CeilDiv(count, kTileRows)), 0};
    if (const int64_t first = i * kTileRows; first < count) {
      tasks[i] = {0, static_cast<int32_t>(first),
                  static_cast<int32_t>(Min<int64_t>(count - first, kTileRows))};
    }
  });
  RunProbe(device,
           Probe<T>{.leaves = partition.root,
                    .queries = rows,
                    .subset = subset,
                    .visits = {nullptr, tasks, queue},
                    .lists = rankings,
                    .floors = subset ? nullptr : partition.floors,
                    .is_dot = is_dot,
                    .skips_own_row = false,
                    .may_repeat = false,
                    .workspace = scratch.workspace,
                    .condition = condition},
           count);
}

// An infinite floor keeps a row from choosing any leaf.
void ResetFloors(const Device& device, float* floors, Mask mask, int64_t count) {
  ForEach(device, count, [=] JAXOPS_HD(int64_t row) {
    floors[row] = mask[row] ? -kInfinity<float> : kInfinity<float>;
  });
}

// Fills in the members from sort.labels, in the order of the items.
template <class RowOfItem>
void SortMembers(const Device& device, Condition condition, Leaves leaves, LabelSort sort,
                 RowOfItem row_of_item) {
  sort.starts = leaves.starts;
  SortByLabel(device, condition, sort);
  ForEachIf(device, condition, sort.items, [=] JAXOPS_HD(int64_t item) {
    leaves.members[sort.position(item)] =
        sort.labels[item] < leaves.count ? static_cast<int32_t>(row_of_item(item)) : -1;
  });
}

// Sorts the queries by the leaves of their rankings, and divides each leaf's visitors into tasks.
void ListVisits(const Device& device, Condition condition, const Partition partition,
                Lists rankings, int first_probe) {
  int64_t* const pairs = partition.pairs + first_probe;
  const int leaves = partition.plan.leaves, batch = partition.plan.batch;
  const auto cursors = [=]
      JAXOPS_HD(int64_t probe) { return partition.cursors + probe * (leaves + 1); };
  ForEachIf(device, condition, batch * (leaves + 1),
            [=] JAXOPS_HD(int64_t i) { partition.cursors[i] = 0; });
  const int64_t queries = partition.query_count;
  ForEachIf(device, condition, queries * batch, [=] JAXOPS_HD(int64_t i) {
    const Entry entry = rankings.entries[i];
    if (entry.row >= 0) AtomicAdd(cursors(i % batch)[entry.row + 1], 1);
    if (i % batch == batch - 1) partition.floors[i / batch] = entry.distance;
  });
  // Afterwards, cursor leaf + 1 is where the visitors of the leaf start.
  ForEachIf(device, condition, batch, [=] JAXOPS_HD(int64_t probe) {
    constexpr int kAtOnce = 16;  // Loads that overlap.
    int32_t visitors = 0, tasks = 0;
    for (int first = 0; first < leaves; first += kAtOnce) {
      int32_t counts[kAtOnce];
      JAXOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        counts[i] = first + i < leaves ? cursors(probe)[first + i + 1] : 0;
      JAXOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= leaves) continue;
        cursors(probe)[first + i + 1] = visitors,
                                   partition.first_tasks[probe * leaves + first + i] = tasks;
        visitors += counts[i], tasks += (counts[i] + kTileRows - 1) / kTileRows;
      }
    }
    partition.queues[probe] = {tasks, 0}, pairs[probe] = 0;
  });
  ForEachIf(device, condition, queries * batch, [=] JAXOPS_HD(int64_t i) {
    const int32_t leaf = rankings.entries[i].row, probe = i % batch;
    if (leaf >= 0)
      partition.visitors[probe * queries + AtomicAdd(cursors(probe)[leaf + 1], 1)] = i / batch;
  });
  ForEachIf(device, condition, batch * leaves, [=] JAXOPS_HD(int64_t i) {
    const int32_t probe = i / leaves, leaf = i % leaves, end = cursors(probe)[leaf + 1];
    AtomicAdd(pairs[probe], int64_t{end - cursors(probe)[leaf]} * partition.leaves.size(leaf));
    Task* task = partition.tasks + probe * partition.max_tasks + partition.first_tasks[i];
    for (int32_t first = cursors(probe)[leaf]; first < end; first += kTileRows) {
      *task++ = {leaf, first, Min(end - first, kTileRows)};
    }
  });
}

}  // namespace

template <class T>
void SampleRows(const Device& device, Points<T> rows, Mask mask, Purpose purpose, int64_t slots,
                int32_t* sample) {
  const Shuffle shuffle(rows.count);
  ForEach(device, slots, [=] JAXOPS_HD(int64_t slot) {
    sample[slot] = -1;
    for (int64_t i = slot; i < rows.count && sample[slot] < 0; i += slots) {
      const uint32_t row = purpose == Purpose::kTraining ? shuffle(i) : shuffle(shuffle(i));
      if (mask[row] && IsFiniteRow(rows, row)) sample[slot] = row;
    }
  });
}

int64_t PartitionBytes(const Device&, const Partition& partition) {
  return Scratch({}, partition).end;
}

// A centre that attracts no row is dropped. That removes the copies of a repeated row's centre.
template <class T>
void TrainCentres(const Device& device, const Partition& partition, const Sides<T>& sides,
                  Arena arena) {
  const Scratch scratch(arena, partition);
  const Plan& plan = partition.plan;
  const Leaves leaves = partition.leaves, root = partition.root;
  const FloatRows<T> data = sides.data;
  const int64_t dims = data.points.dims, elements = int64_t{leaves.count} * leaves.depth;
  int32_t* const sample = scratch.training_rows;
  SampleRows(device, data.points, sides.data_mask, Purpose::kTraining, plan.leaves, sample);
  ForEach(device, elements, [=] JAXOPS_HD(int64_t i) {
    const int64_t leaf = i / leaves.depth, j = i % leaves.depth;
    leaves.centres[i] = sample[leaf] < 0 ? kNaN<float>
                        : j < dims       ? data.at(data[sample[leaf]], j)
                                         : 0;
    if (leaf == 0) root.centres[j] = j < dims ? data.origin(j) : 0;
    if (j == 0) root.members[leaf] = leaf;
    if (i < 2) root.starts[i] = i * leaves.count;
  });
  SampleRows(device, data.points, sides.data_mask, Purpose::kTraining, plan.training_rows, sample);
  const Lists nearest{scratch.rankings, kMinLength};
  const LabelSort sort = scratch.training_sort;
  for (int round = 0; round < plan.training_rounds; ++round) {
    PackRoot(device, partition, false);
    RankLeaves(device, {}, partition, scratch, data, sample, plan.training_rows, nearest, false);
    ForEach(device, plan.training_rows, [=] JAXOPS_HD(int64_t item) {
      sort.labels[item] = nearest[item]->row < 0 ? leaves.count : nearest[item]->row;
    });
    SortMembers(device, {}, leaves, sort, [=] JAXOPS_HD(int64_t item) { return sample[item]; });
    constexpr int kPart = Device::kPlatform == Platform::kGpu ? 1 : 32, kMaxRows = 256;
    ForEach(device, elements / kPart, [=] JAXOPS_HD(int64_t i) {
      const int64_t leaf = i * kPart / leaves.depth, first = i * kPart % leaves.depth;
      const int size = Min(leaves.size(leaf), kMaxRows), width = Min<int64_t>(dims - first, kPart);
      float* centre = leaves.centres + i * kPart;
      float sums[kPart] = {};
      for (int member = 0; member < size; ++member) {
        const auto row = data[leaves.members[leaves.starts[leaf] + member]];
        for (int j = 0; j < width; ++j) sums[j] += data.at(row, first + j) - centre[j];
      }
      for (int j = 0; j < width; ++j)
        centre[j] = size > 0 ? centre[j] + sums[j] / size : kNaN<float>;
    });
  }
}

template <class T>
void MakeForecast(const Device& device, const Partition& partition, const Sides<T>& sides,
                  Sample sample, Arena arena) {
  const Scratch scratch(arena, partition);
  const int others = partition.plan.others, samples = partition.plan.samples;
  const Lists homes{scratch.rankings, kMinLength},
      rankings{scratch.sample_rankings, partition.plan.batch};
  PackRoot(device, partition, false);
  RankLeaves(device, {}, partition, scratch, sides.data, sample.neighbors, samples * others, homes,
             false);
  if (sides.is_dot) PackRoot(device, partition, true);
  RankLeaves(device, {}, partition, scratch, sides.queries, sample.queries, samples, rankings,
             sides.is_dot);
  Forecast* const forecast = sample.forecast;
  const Leaves leaves = partition.leaves;
  // The leaves still hold the rows that trained them.
  ForEach(device, samples * rankings.length, [=] JAXOPS_HD(int64_t i) {
    const int32_t leaf = rankings.entries[i].row, probe = i % rankings.length;
    if (leaf >= 0) AtomicAdd(forecast->training_rows[probe], leaves.size(leaf));
    if (leaf < 0 && probe == 0) sample.queries[i / rankings.length] = -1;
    if (i == 0) forecast->all_training_rows = leaves.starts[leaves.count];
  });
  ForEach(device, samples * others, [=] JAXOPS_HD(int64_t i) {
    if (sample.neighbors[i] < 0 || sample.queries[i / others] < 0) return;
    int probe = 0;
    while (probe < rankings.length &&
           (homes[i]->row < 0 || rankings[i / others][probe].row != homes[i]->row))
      ++probe;
    AtomicAdd(forecast->neighbors[probe], 1);
  });
  // Pruning skips about those rows whose centre is this much farther, squared, than the query's
  // own.
  constexpr float kFarSquares = 8;
  constexpr int kComparisons = 1 << 13;
  const FloatRows<T> queries = sides.queries;
  ForEach(device, sides.is_dot ? 0 : kComparisons, [=] JAXOPS_HD(int64_t i) {
    if (sample.queries[i % samples] < 0) return;
    const auto query = queries[sample.queries[i % samples]];
    const float* centre = leaves.centre(Scramble(i) % leaves.count);
    float squares = 0;
    JAXOPS_UNROLL_BY(8)
    for (int j = 0; j < queries.points.dims; ++j)
      squares += (queries.at(query, j) - centre[j]) * (queries.at(query, j) - centre[j]);
    if (IsFinite(squares))
      AtomicAdd(squares / 2 > kFarSquares * rankings[i % samples]->distance ? forecast->far_leaves
                                                                            : forecast->near_leaves,
                1);
  });
}

template <class T>
void FillLeaves(const Device& device, Condition condition, const Partition& partition,
                const Sides<T>& sides, Arena arena) {
  const Scratch scratch(arena, partition);
  const Leaves leaves = partition.leaves;
  const int64_t rows = leaves.capacity;
  const Lists rankings{scratch.rankings, sides.is_symmetric ? partition.plan.batch : kMinLength};
  if (sides.is_dot) PackRoot(device, partition, false);
  ResetFloors(device, partition.floors, sides.data_mask, rows);
  RankLeaves(device, condition, partition, scratch, sides.data, nullptr, rows, rankings, false);
  Checkpoint(device, 0.7);
  // The members of a leaf are in random order, so that sorted input is no slower.
  const Shuffle shuffle(rows);
  const LabelSort sort = scratch.sort;
  ForEachIf(device, condition, rows, [=] JAXOPS_HD(int64_t item) {
    const int32_t leaf = rankings[shuffle(item)]->row;
    sort.labels[item] = leaf < 0 ? leaves.count : leaf;
  });
  ThinCopies(device, condition, scratch.copies, sides.data, shuffle, sort.labels, leaves.count,
             4 * partition.plan.list_length + 32);
  SortMembers(device, condition, leaves, sort, shuffle);
  PackLeaves(device, Packing<T>{leaves, sides.data, sides.is_dot, condition});

  if (sides.is_symmetric) {
    ListVisits(device, condition, partition, rankings, 0);
  } else {
    if (sides.is_dot) PackRoot(device, partition, true);
    ResetFloors(device, partition.floors, sides.query_mask, partition.query_count);
    PlanNextVisits(device, condition, partition, sides, 0, arena);
  }
  const Lists first_batch{scratch.rankings, partition.plan.batch};
  Clear(device, partition.leafless_count, sizeof(int32_t));
  ForEachIf(device, condition, partition.query_count, [=] JAXOPS_HD(int64_t i) {
    const int32_t count = partition.cursors[leaves.count];
    if (i == 0) *partition.visitor_count = count;
    if (i < count) partition.ordered_queries[i] = partition.visitors[i];
    if (first_batch[i]->row < 0)
      partition.ordered_queries[count + AtomicAdd(*partition.leafless_count, 1)] = i;
  });
}

template <class T>
void PlanNextVisits(const Device& device, Condition condition, const Partition& partition,
                    const Sides<T>& sides, int first, Arena arena) {
  const Scratch scratch(arena, partition);
  const Lists rankings{scratch.rankings, partition.plan.batch};
  RankLeaves(device, condition, partition, scratch, sides.queries, nullptr, partition.query_count,
             rankings, sides.is_dot);
  ListVisits(device, condition, partition, rankings, first);
}

template void SampleRows(const Device&, Points<float>, Mask, Purpose, int64_t, int32_t*);
template void SampleRows(const Device&, Points<double>, Mask, Purpose, int64_t, int32_t*);
template void TrainCentres(const Device&, const Partition&, const Sides<float>&, Arena);
template void TrainCentres(const Device&, const Partition&, const Sides<double>&, Arena);
template void MakeForecast(const Device&, const Partition&, const Sides<float>&, Sample, Arena);
template void MakeForecast(const Device&, const Partition&, const Sides<double>&, Sample, Arena);
template void FillLeaves(const Device&, Condition, const Partition&, const Sides<float>&, Arena);
template void FillLeaves(const Device&, Condition, const Partition&, const Sides<double>&, Arena);
template void PlanNextVisits(const Device&, Condition, const Partition&, const Sides<float>&, int,
                             Arena);
template void PlanNextVisits(const Device&, Condition, const Partition&, const Sides<double>&, int,
                             Arena);

}  // namespace jaxops::knn::approximate
