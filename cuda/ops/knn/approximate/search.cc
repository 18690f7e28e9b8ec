// Lays out the scratch of the approximate search, and runs its steps. The host never learns how
// many are needed. It launches all that might be, and the controller's flags leave the others idle.
#include "ops/knn/approximate/search.h"

#include "common/slicer.h"
#include "ops/knn/approximate/join.h"
#include "ops/knn/approximate/partition.h"
#include "ops/knn/approximate/truth.h"
#include "ops/knn/filter/centring.h"

namespace jaxops::knn::approximate {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

// The search of the sample comes before all that `rest` holds, and the exact search after it.
struct Scratch {
  Controller* controller;
  Truth truth;
  Arena rest;
  CentringScratch centring;
  Partition partition;
  Lists lists;
  Arena temporary;  // Probes, joins and the partition take turns with it.

  Scratch(Arena scratch, const SearchShape& shape, const Plan& plan)
      : controller(scratch.take<Controller>(1)),
        truth(Truth::Take(scratch, plan.samples, plan.others)),
        rest(scratch),
        centring(CentringScratch::Take(scratch, shape.dims)),
        partition(Partition::Take(scratch, kPlatform, shape, plan)),
        lists{scratch.take<Entry>(shape.queries * plan.list_length), plan.list_length},
        temporary(scratch) {}
};

Neighborhoods TakeOffers(Arena& scratch, Lists lists, int buckets, int64_t rows, uint32_t salt) {
  Neighborhoods offers{
      {lists, scratch.take<float>(rows), buckets, scratch.take<uint64_t>(rows * buckets), salt},
      nullptr};
  offers.reverse = scratch.take<uint32_t>(rows * offers.reverse_slots());
  return offers;
}

template <class T>
void RunJoin(const Device& device, const Join<T>& join) {
  const Neighborhoods offers = join.offers;
  const int32_t* joiners = join.joiners;
  const int64_t rows = join.rows.points.count;
  const auto for_each = [&](int64_t count, auto body) {
    ForEachIf(device, join.condition, count, body);
  };
  for_each(rows * Max(offers.buckets, offers.reverse_slots()), [=] JAXOPS_HD(int64_t i) {
    if (i < rows) offers.limits[i] = offers.lists.limit(i);
    if (i < rows * offers.buckets) offers.inboxes[i] = 0;
    if (i < rows * offers.reverse_slots()) offers.reverse[i] = 0;
  });
  // A reverse edge joins the neighbourhood unless it is mutual. A short one is offered as well.
  for_each(rows * offers.forward_slots(), [=] JAXOPS_HD(int64_t i) {
    const int32_t row = joiners[i / offers.forward_slots()];
    const Entry entry = row < 0 ? Entry{} : offers.forward(row, i % offers.forward_slots());
    if (entry.row < 0) return;
    const bool is_short = entry.distance < offers.limits[entry.row];
    if (!is_short || offers.Offer(entry.row, {entry.distance, row}))
      offers.AddReverse(entry.row, row);
  });
  OfferPairs(device, join);
  for_each(rows, [=] JAXOPS_HD(int64_t row) { offers.Accept(row, row, false); });
}

// Runs a probe whose pairs are also offered to the rows of the leaves.
template <class T>
void RunMirroredProbe(const Device& device, Probe<T> probe, Offers offers, bool are_inboxes_empty) {
  const Leaves leaves = probe.leaves;
  ForEachIf(device, probe.condition, leaves.capacity, [=] JAXOPS_HD(int64_t position) {
    if (leaves.members[position] >= 0)
      offers.limits[position] = offers.lists.limit(leaves.members[position]);
    for (int i = 0; !are_inboxes_empty && i < offers.buckets; ++i)
      offers.inboxes[position * offers.buckets + i] = 0;
  });
  probe.mirror = offers;
  RunProbe(device, probe, leaves.capacity);
  ForEachIf(device, probe.condition, leaves.capacity, [=] JAXOPS_HD(int64_t position) {
    offers.Accept(position, leaves.members[position], true);
  });
}

void Afford(const Device& device, Controller* controller, const Partition partition, int probe) {
  ForEachIf(device, {&controller->probes}, 1, [=] JAXOPS_HD(int64_t) {
    controller->Afford(partition.plan, partition.pairs[probe], *partition.visitor_count,
                       partition.leaves.starts[partition.leaves.count]);
  });
}

void Decide(const Device& device, Condition condition, Controller* controller,
            const Partition partition, int done) {
  ForEachIf(device, condition, 1, [=] JAXOPS_HD(int64_t) {
    controller->Decide(partition.plan, partition.pairs, done, *partition.visitor_count,
                       partition.leaves.starts[partition.leaves.count]);
  });
}

// Probes and joins until the controller stops them.
template <class T>
void Improve(const Device& device, const Scratch& scratch, const Sides<T>& sides,
             const Search<T>& search) {
  const Partition partition = scratch.partition;
  const Plan plan = partition.plan;
  Controller* const controller = scratch.controller;
  const Condition probes{&controller->probes}, joins{&controller->joins};
  const auto decide = [&](Condition condition, int done) {
    Measure(device, condition, scratch.truth, scratch.lists, plan.others, search,
            &controller->tally);
    Decide(device, condition, controller, partition, done);
  };
  const auto checkpoint = [&](int done) { Checkpoint(device, done / (done + 8.0)); };
  const auto offers = [&](uint32_t step) {
    Arena temporary = scratch.temporary;
    return TakeOffers(temporary, scratch.lists, plan.buckets, partition.query_count,
                      Scramble(step));
  };
  Arena temporary = scratch.temporary;
  Probe<T> probe{.leaves = partition.leaves,
                 .queries = sides.queries,
                 .subset = nullptr,
                 .visits = {},
                 .lists = scratch.lists,
                 .floors = nullptr,
                 .is_dot = sides.is_dot,
                 .skips_own_row = search.self != Self::kCompetes,
                 .may_repeat = false,
                 .workspace = TakeWorkspace(temporary, kPlatform, partition.query_count,
                                            partition.leaves.depth),
                 .condition = probes};
  for (int done = 0, next_decision = 1; done < plan.max_probes;) {
    const bool starts_batch = done > 0 && done % plan.batch == 0;
    if (starts_batch) {
      PlanNextVisits(device, probes, partition, sides, done, scratch.temporary);
      checkpoint(done);
    }
    if (done < plan.batch) Afford(device, controller, partition, done);
    probe.visits = partition.visits(done), probe.may_repeat = plan.can_join && done > 1;
    // The first probe is of a row's own leaf, which has each pair in both directions anyway.
    if (plan.mirrors && done > 0) {
      RunMirroredProbe(device, probe, offers(2 * done), done > 1 && !starts_batch);
    } else {
      RunProbe(device, probe, partition.query_count);
    }
    if (++done < Min(next_decision, plan.max_probes)) continue;
    next_decision = done + Max(done / 5, 1);
    decide(probes, done);
    if (plan.can_join && done > 1) {
      RunJoin(device, Join<T>{sides.data, offers(2 * done + 1), partition.leaves.members, joins});
      decide(joins, done);
    }
    checkpoint(done);
  }
}

// A query without a leaf has no neighbours if it is masked or not finite. Otherwise it is so far
// from the other rows that its squares overflow, and its empty list sends it to the scan.
template <class T>
void Finish(const Device& device, const Scratch& scratch, const FilteredSearch<T>& job) {
  const Controller* controller = scratch.controller;
  const Condition succeeded{&controller->has_succeeded};
  const Partition partition = scratch.partition;
  const Search<T> search = job.search;
  const FallbackQueries fallback = job.fallback;
  float* const pruned = job.pruned;
  ForEachIf(device, succeeded, 1,
            [=] JAXOPS_HD(int64_t) { *fallback.count = 0, *pruned = 1 - controller->share(); });
  ForEachIf(device, succeeded, partition.query_count, [=] JAXOPS_HD(int64_t i) {
    if (i < *partition.visitor_count) return;
    const int32_t query = partition.ordered_queries[i];
    if (search.query_mask[query] && IsFiniteRow(search.queries, query)) return;
    for (int slot = 0; slot < search.k; ++slot) search.write_empty(query, slot);
    search.candidates[search.first_output + query] = kApproximated;
    partition.ordered_queries[i] = -1;
  });
  const ChosenLists lists{scratch.lists, partition.query_count, partition.ordered_queries,
                          partition.plan.others, true};
  Rerank(device, Reranking<T, ChosenLists>{lists, search, fallback, succeeded});
}

}  // namespace

int64_t SearchBytes(const Device& device, const SearchShape& shape, Request request) {
  const Plan plan = Plan::Of(kPlatform, shape, request);
  const Scratch scratch({}, shape, plan);
  Arena joining = scratch.temporary;
  TakeOffers(joining, scratch.lists, plan.buckets, plan.can_join ? shape.queries : 0, 0);
  const int64_t exact_bytes =
      Max(TruthBytes(device, shape, plan), LeanFilterSizes(device, shape).bytes);
  return Max(
      Max(joining.used(), scratch.temporary.used() + PartitionBytes(device, scratch.partition)),
      scratch.rest.used() + exact_bytes);
}

template <class T>
void Run(const Device& device, const FilteredSearch<T>& job, Request request, const T* horizons,
         Arena arena) {
  const Search<T>& search = job.search;
  const Plan plan = Plan::Of(kPlatform, job.shape, request);
  const Scratch scratch(arena, job.shape, plan);
  Controller* const controller = scratch.controller;

  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { *controller = {}; });
  FindTruth(PartOf(device, 0, 0.05), scratch.truth, job.shape, plan, search, horizons,
            &controller->samples, scratch.rest);

  const Centring centring = ChooseCentring(device, job.data, search.data_mask, scratch.centring);
  const bool is_dot = SumsProducts(search.metric);
  const Sides<T> sides{{search.data, centring},
                       {job.unit_queries, is_dot ? Centring{} : centring},
                       search.data_mask,
                       search.query_mask,
                       is_dot,
                       plan.can_join};
  TrainCentres(device, scratch.partition, sides, scratch.temporary);
  MakeForecast(device, scratch.partition, sides,
               {scratch.truth.queries, scratch.truth.neighbors, &controller->forecast},
               scratch.temporary);
  const int groups = LeanFilterSizes(device, job.shape).groups;
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { controller->Begin(plan, groups); });
  Checkpoint(device, 0.1);

  const Condition probes{&controller->probes};
  const Lists lists = scratch.lists;
  FillLeaves(PartOf(device, 0.1, 0.2), probes, scratch.partition, sides, scratch.temporary);
  ForEachIf(device, probes, job.shape.queries * lists.length,
            [=] JAXOPS_HD(int64_t i) { lists.entries[i] = {}; });
  Improve(PartOf(device, 0.2, 0.7), scratch, sides, search);
  Finish(device, scratch, job);

  ForEach(device, 1, [=] JAXOPS_HD(int64_t) { controller->ChooseExactForm(); });
  RunLeanFilter(
      PartOf(device, 0.7, 1), job,
      {{&controller->has_given_up}, {&controller->uses_short_lists}, {&controller->works_in_parts}},
      scratch.rest);
}

template void Run(const Device&, const FilteredSearch<float>&, Request, const float*, Arena);
template void Run(const Device&, const FilteredSearch<double>&, Request, const double*, Arena);

}  // namespace jaxops::knn::approximate
