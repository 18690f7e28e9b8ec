// Divides the rows into leaves, and lists the queries that visit each leaf in each probe.
#pragma once

#include "ops/knn/approximate/controller.h"
#include "ops/knn/approximate/probe.h"

namespace jaxops::knn::approximate {

// The scratch that lasts for the whole search.
struct Partition {
  Plan plan;
  int64_t max_ranked;
  Leaves leaves;
  // One leaf whose rows are the centres of `leaves`. Probing it ranks the leaves for a query.
  Leaves root;

  float* floors;  // The distance of each query's last ranked leaf.
  Task* root_tasks;
  TaskQueue* root_queue;

  // For each probe of a batch.
  int64_t query_count, max_tasks;
  int32_t *visitors, *cursors, *first_tasks;
  Task* tasks;
  TaskQueue* queues;
  int64_t* pairs;  // For each probe of every batch.
  // The visitors of the first probe, and then the queries that have no leaf to visit.
  int32_t* ordered_queries;
  int32_t *visitor_count, *leafless_count;

  static Partition Take(Arena& scratch, Platform platform, const SearchShape& shape, Plan plan) {
    const int64_t queries = shape.queries, ranked = plan.MaxRanked(shape);
    const int64_t max_tasks = queries / kTileRows + plan.leaves;
    return {plan,
            ranked,
            Leaves::Take(scratch, platform, plan.leaves, shape.rows, shape.dims),
            Leaves::Take(scratch, platform, 1, plan.leaves, shape.dims),

            scratch.take<float>(ranked),
            scratch.take<Task>(CeilDiv(ranked, kTileRows)),
            scratch.take<TaskQueue>(1),
            queries,
            max_tasks,
            scratch.take<int32_t>(plan.batch * queries),
            scratch.take<int32_t>(plan.batch * (plan.leaves + 1)),
            scratch.take<int32_t>(plan.batch * plan.leaves),
            scratch.take<Task>(plan.batch * max_tasks),
            scratch.take<TaskQueue>(plan.batch),
            scratch.take<int64_t>(RoundUp(plan.max_probes, plan.batch)),
            scratch.take<int32_t>(queries),
            scratch.take<int32_t>(1),
            scratch.take<int32_t>(1)};
  }

  Visits visits(int probe) const {
    const int slot = probe % plan.batch;
    return {visitors + slot * query_count, tasks + slot * max_tasks, queues + slot};
  }
};

template <class T>
struct Sides {
  FloatRows<T> data, queries;
  Mask data_mask, query_mask;
  bool is_dot;
  bool is_symmetric;  // Whether a row's own leaf is also the first that it probes.
};

// The rows that train the centres are nearer to them than the others, so the two samples must be
// independent.
enum class Purpose { kTraining, kMeasuring };

// A fixed pseudo-random sample of the rows that are active and finite. Each slot looks through its
// own share of the rows, and gets -1 if there is none.
template <class T>
void SampleRows(const Cpu&, Points<T> rows, Mask mask, Purpose, int64_t slots, int32_t* sample);
template <class T>
void SampleRows(const Gpu&, Points<T> rows, Mask mask, Purpose, int64_t slots, int32_t* sample);

// The scratch that the functions below need while they run.
int64_t PartitionBytes(const Cpu&, const Partition& partition);
int64_t PartitionBytes(const Gpu&, const Partition& partition);

// Fills in the centres of the leaves.
template <class T>
void TrainCentres(const Cpu&, const Partition&, const Sides<T>&, Arena scratch);
template <class T>
void TrainCentres(const Gpu&, const Partition&, const Sides<T>&, Arena scratch);

// Counts what the first probes will do for a sample of the queries. A query that has no leaf will
// be scanned, and so miss nothing. It is replaced by -1.
struct Sample {
  int32_t* queries;          // (samples), with -1 for none.
  const int32_t* neighbors;  // (samples, others), likewise.
  Forecast* forecast;
};

template <class T>
void MakeForecast(const Cpu&, const Partition&, const Sides<T>&, Sample, Arena scratch);
template <class T>
void MakeForecast(const Gpu&, const Partition&, const Sides<T>&, Sample, Arena scratch);

// Fills in the members of the leaves, and the visits of the first batch of probes.
template <class T>
void FillLeaves(const Cpu&, Condition, const Partition&, const Sides<T>&, Arena scratch);
template <class T>
void FillLeaves(const Gpu&, Condition, const Partition&, const Sides<T>&, Arena scratch);

// Fills in the visits of the batch that starts with probe `first`.
template <class T>
void PlanNextVisits(const Cpu&, Condition, const Partition&, const Sides<T>&, int first,
                    Arena scratch);
template <class T>
void PlanNextVisits(const Gpu&, Condition, const Partition&, const Sides<T>&, int first,
                    Arena scratch);

}  // namespace jaxops::knn::approximate
