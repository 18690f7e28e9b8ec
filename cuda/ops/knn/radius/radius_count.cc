// Lists the queries that ask for a count, prepares the rows as their metric needs, and scans them.
// Under haversine the mapped rows are points in three dimensions, so a tree counts instead.
#include "ops/knn/radius/radius_count.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/atomics.h"
#include "common/driver.h"
#include "ops/knn/radius/count_scan.h"
#include "ops/knn/radius/radius_search.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::knn {
namespace {

using distances::MappedMetric;
using Family = CountedMetric::Family;

CountedMetric Counted(distances::AnyMetric any) {
  CountedMetric metric{};
  if (const auto* mapped = std::get_if<MappedMetric>(&any)) {
    metric.family = Family::kMapped, metric.mapped = *mapped, metric.sum = BaseOf(*mapped);
  } else if (const auto* direct = std::get_if<distances::DirectMetric>(&any)) {
    metric.family = Family::kDirect, metric.direct = *direct;
  } else if (IsPrecomputed(metric.sum = std::get<Metric>(any))) {
    throw std::invalid_argument("the metric cannot be precomputed");
  }
  return metric;
}

// A batch of queries against the same rows is counted as one, so that they fill the tiles.
RadiusCount Folded(RadiusCount op) {
  const int64_t batch = op.counts.batch;
  if (op.counts.total() > kLargest<int32_t>) return op;
  if (!op.queries.present || op.data.batch > 1 || op.where.batch > 1) return op;
  if (op.queries.batch != batch || op.radii.batch != batch) return op;
  for (Array* array : {&op.queries, &op.radii, &op.counts}) {
    array->shape[0] *= std::exchange(array->batch, 1);
  }
  return op;
}

struct CountScratch {
  CountedMetric metric;
  Array data, queries;  // Mapped, if the metric is.
  double *data_scales, *query_scales;
  ListedQuery* listed;
  int32_t* lengths;

  CountScratch(Arena& scratch, const RadiusCount& op)
      : metric(Counted(op.metric)), data(op.data), queries(op.queries) {
    if (metric.family == Family::kMapped) {
      data = TakeMapped(scratch, metric.mapped, data);
      queries = TakeMapped(scratch, metric.mapped, queries);
    }
    data_scales = distances::TakeScales(scratch, data, NormalizesRows(metric.sum));
    query_scales = distances::TakeScales(scratch, queries, NormalizesRows(metric.sum));
    listed = scratch.take<ListedQuery>(op.counts.total());
    lengths = scratch.take<int32_t>(op.counts.batch);
  }
};

// A scan for a few queries takes less time than building a tree.
bool UsesTree(const RadiusCount& op) {
  return op.metric == distances::AnyMetric{MappedMetric::kHaversine} && op.counts.dim(0) > 64 &&
         op.counts.batch * RoundUp(Max(op.data.dim(0), op.counts.dim(0)), kFanOut) <=
             kMaxTreePositions;
}

// The search of the points on the sphere. Its lists have one slot, and are not read.
RadiusSearch ChordSearch(Arena& scratch, const RadiusCount& op, const CountScratch& parts) {
  Array slots = op.counts;
  slots.shape.push_back(1);
  RadiusSearch search{.data = parts.data,
                      .queries = parts.queries,
                      .where = op.where,
                      .radii = distances::TakeFloat64(scratch, op.radii),
                      .box = {},
                      .metric = Metric::kEuclidean,
                      .self = op.self == Self::kLeftOut ? op.self : Self::kCompetes,
                      .distances = distances::TakeFloat64(scratch, slots),
                      .indices = slots,
                      .counts = op.counts,
                      .lattice = {.dtype = {}, .shape = {0}}};
  search.indices.data = scratch.take<int32_t>(slots.total());
  return search;
}

// For each radius, finds by bisection the longest chord whose rounded arc is within it.
template <class T>
void FindChords(const Device& device, const Array& array, double* chords) {
  const T* radii = array.as<T>();
  ForEach(device, array.total(), [=] JAXOPS_HD(int64_t i) {
    uint64_t within = 0, beyond = radii[i] >= 0 ? BitCast<uint64_t>(4.0) : 0;
    while (within + 1 < beyond) {
      const uint64_t middle = (within + beyond) / 2;
      const T arc = FromBase(MappedMetric::kHaversine, BitCast<double>(middle));
      (arc <= radii[i] ? within : beyond) = middle;
    }
    chords[i] = radii[i] >= 0 ? BitCast<double>(within) : kNaN<double>;
  });
}

template <class T>
void ListQueries(const Device& device, const RadiusCount& op, ListedQuery* listed,
                 int32_t* lengths) {
  const Batched<const T> radii = op.radii.batched<const T>();
  const int64_t queries = op.counts.dim(0);
  Clear(device, lengths, op.counts.batch * sizeof(int32_t));
  int32_t* counts = op.counts.as<int32_t>();
  ForEach(device, op.counts.total(), [=] JAXOPS_HD(int64_t i) {
    const int64_t element = i / queries, query = i % queries;
    const T radius = radii[element][query];
    counts[i] = 0;
    if (radius != radius) return;
    listed[element * queries + AtomicAdd(lengths[element], 1)] = {query, Min(radius, kLargest<T>)};
  });
}

template <class T>
void Scan(const Device& device, const RadiusCount& op, const CountScratch& parts) {
  const auto data = distances::ScaledPoints<T>(device, parts.data, parts.data_scales);
  const auto queries = op.queries.present
                           ? distances::ScaledPoints<T>(device, parts.queries, parts.query_scales)
                           : data;
  CountByScan(device, CountScan<T>{.metric = parts.metric,
                                   .rounds_to_float32 = op.data.dtype.bytes == sizeof(float),
                                   .skips_self = op.self == Self::kLeftOut,
                                   .batch = op.counts.batch,
                                   .queries = queries,
                                   .data = data,
                                   .where = {op.where.batched<const uint8_t>()},
                                   .listed = parts.listed,
                                   .lengths = parts.lengths,
                                   .counts = op.counts.as<int32_t>()});
}

int64_t BytesFor(const Device& device, const RadiusCount& op) {
  Arena counter;
  const CountScratch parts(counter, op);
  if (!UsesTree(op)) return counter.used();
  const RadiusSearch search = ChordSearch(counter, op, parts);
  return counter.used() + search.ScratchBytes(device);
}

template <class T>
void Count(const Device& device, const RadiusCount& op, Arena scratch) {
  // A shard of the batch may prefer a tree for which the whole batch has left no room.
  const bool uses_tree = UsesTree(op) && BytesFor(device, op) <= scratch.left();
  const CountScratch parts(scratch, op);
  ListQueries<T>(device, op, parts.listed, parts.lengths);
  if constexpr (Device::kPlatform == Platform::kCpu) {
    if (std::all_of(parts.lengths, parts.lengths + op.counts.batch, std::logical_not{})) return;
  }
  if (parts.metric.family != Family::kMapped) return Scan<T>(device, op, parts);
  MapRows(device, parts.metric.mapped, op.data, parts.data);
  MapRows(device, parts.metric.mapped, op.queries, parts.queries);
  if (!uses_tree) return Scan<double>(device, op, parts);
  const RadiusSearch search = ChordSearch(scratch, op, parts);
  FindChords<T>(device, op.radii, search.radii.as<double>());
  search.Run(device, scratch);
}

}  // namespace

int64_t RadiusCount::ScratchBytes(const Device& device) const {
  return BytesFor(device, Folded(*this));
}

void RadiusCount::Run(const Device& device, Arena scratch) const {
  WithReal(data.dtype, [&]<class T>(T) { Count<T>(device, Folded(*this), scratch); });
}

}  // namespace jaxops::knn
