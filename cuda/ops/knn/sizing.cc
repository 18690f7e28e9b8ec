#include "ops/knn/sizing.h"

#include "ops/knn/approximate/search.h"
#include "ops/knn/copies.h"
#include "ops/knn/mapped_search.h"
#include "ops/knn/scan/direct_scan.h"
#include "ops/knn/scan/scan_plan.h"

namespace jaxops::knn {
namespace {

// In few dimensions, the tree is exact and about as fast.
bool Approximates(const Knn& op, const SearchShape& shape) {
  constexpr double kQueryTime = Device::kPlatform == Platform::kGpu ? 40 : 8e3;
  if (!approximate::Plan::IsWorthTrying(Device::kPlatform, shape, op.request)) return false;
  return op.request.leaf_rows || !TreeSupports(shape) ||
         TreeTime(Device::kPlatform, shape) >
             kQueryTime * shape.batch * Max(shape.queries, shape.rows);
}

int64_t PersistentBytes(const Knn& op, const SearchShape& shape) {
  Arena counter;
  PersistentScratch(counter, op, shape);
  return counter.used();
}

int64_t MethodBytes(const Device& device, const Knn& op, const SearchShape& shape, Method method) {
  const int64_t persistent = PersistentBytes(op, shape),
                budget = shape.batch * shape.ScratchBudget();
  const ScanPlan scan{Device::kPlatform, shape.rows, Min(shape.k, shape.rows), shape.real_bytes};
  Arena widened;
  TakeWidened(widened, op);
  const auto with_scan = [&](int64_t bytes) {
    return persistent + Max(bytes, widened.used() + scan.Bytes(1));
  };
  switch (method) {
    case Method::kApproximate:
      return with_scan(approximate::SearchBytes(device, shape, op.request));
    case Method::kTree:
      return with_scan(TreeSearchBytes(device, shape, budget - persistent));
    case Method::kFewRows:
      return op.data_rows || op.query_rows ? with_scan(FewRowsBytes(device, shape))
                                           : FewRowsBytes(device, shape);
    case Method::kStreaming:
      return StreamingBytes(device, shape);
    case Method::kFilter: {
      // A scan with little scratch uses few blocks, or many launches even if it is idle.
      constexpr int64_t kFusedScanBytes = 32 << 20;
      const int64_t bytes = FilteredBytes(device, shape, kLargest<int64_t>);
      // SurplusCopies takes up to 8 bytes a row.
      const int64_t left = Min(shape.ScratchBudget() - persistent - widened.used() - 8 * shape.rows,
                               ScanPlan::kMaxMatrixBytes);
      const int64_t for_scan = TraitsOf(shape.metric).fused_scan
                                   ? Min(bytes, kFusedScanBytes)
                                   : scan.Bytes(scan.QueriesWithin(left, shape.queries));
      return with_scan(Max(bytes, widened.used() + for_scan));
    }
    case Method::kScan:
      break;
  }
  const int64_t free_bytes = Min(budget, ScanPlan::kMaxMatrixBytes) - persistent;
  return persistent + scan.Bytes(scan.QueriesWithin(free_bytes, shape.batch * shape.queries));
}

int64_t BytesFor(const Device& device, const Knn& op, bool has_fast_scan) {
  Arena counter;
  if (NeedsWidening(device, op, has_fast_scan)) {
    const Knn wide = TakeWidened(counter, op);
    return counter.used() + BytesFor(device, wide, has_fast_scan);
  }
  if (IsMapped(op)) return MappedSearchBytes(device, op);
  const SearchShape shape = ShapeOf(device, op, has_fast_scan);
  if (IsDirect(op)) return DirectScanBytes(Device::kPlatform, op, shape);
  if (IsPrecomputed(shape.metric)) {
    const top_k::SelectShape selection{shape.batch * shape.queries, shape.rows,
                                       Min(shape.k, shape.rows)};
    return top_k::SelectScratchBytes(Device::kPlatform, selection, shape.real_bytes);
  }
  const auto bytes_with = [&](Screens screens) {
    SearchShape variant = shape;
    variant.screens = screens;
    return TotalBytes(device, op, variant, PlannedMethod(device, op, variant));
  };
  if (!op.data_rows && !op.query_rows) return bytes_with(shape.screens);
  // A screen's time rises in steps, so the choice can flip between two sizes that were looked at.
  return Max(bytes_with(shape.screens),
             Max(bytes_with(Screens::kNever), bytes_with(Screens::kWhereSupported)));
}

}  // namespace

SearchShape ShapeOf(const Device&, const Knn& op, bool has_fast_scan) {
  const int64_t queries = op.distances.dim(0);
  // The scan of a direct metric reads only the sizes.
  const Metric metric = IsDirect(op) ? Metric::kManhattan : std::get<Metric>(op.metric);
  const bool precomputed = IsPrecomputed(metric);
  const int64_t rows = op.data.dim(precomputed ? 1 : 0);
  SearchShape shape{.metric = metric,
                    .self = op.self,
                    .is_self_search = !op.queries.present && queries == rows,
                    .real_bytes = op.distances.dtype.bytes,
                    .batch = op.distances.batch,
                    .queries = queries,
                    .rows = rows,
                    .dims = precomputed ? 0 : op.data.dim(1),
                    .k = op.distances.dim(1),
                    .considers_scan = has_fast_scan && !op.prefers_filter,
                    .resolves_ties = op.resolves_ties,
                    .screens = op.prefers_screen   ? Screens::kWhereSupported
                               : op.prefers_filter ? Screens::kNever
                                                   : Screens::kWhereFaster,
                    .stored_bytes = op.data.dtype.bytes};
  shape.is_approximate = !IsDirect(op) && Approximates(op, shape);
  shape.resolves_ties &= !shape.is_approximate;
  // A batch of queries against the same rows is folded into one search, unless each element has to
  // meet a recall target.
  if (op.queries.present && op.data.batch == 1 && op.where.batch == 1 && !shape.is_approximate) {
    shape.queries *= shape.batch, shape.batch = 1;
  }
  return shape;
}

Method PlannedMethod(const Device& device, const Knn& op, const SearchShape& shape) {
  return ChooseMethod(device, shape,
                      shape.batch * shape.ScratchBudget() - PersistentBytes(op, shape));
}

int64_t TotalBytes(const Device& device, const Knn& op, const SearchShape& shape, Method method) {
  const int64_t bytes = MethodBytes(device, op, shape, method);
  if (!MasksSurplusCopies(method, shape)) return bytes;
  Arena counter;
  SurplusCopies::Take(counter, shape);
  return counter.used() + Max(bytes, CopyTableBytes(device, shape));
}

// Mapped and direct metrics have no method that reads narrow rows.
bool NeedsWidening(const Device& device, const Knn& op, bool has_fast_scan) {
  if (!HasNarrowRows(op)) return false;
  if (IsMapped(op) || IsDirect(op)) return true;
  return !ReadsStoredRows(PlannedMethod(device, op, ShapeOf(device, op, has_fast_scan)));
}

int64_t BytesFor(const Device& device, const Knn& op) {
  const int64_t bytes = BytesFor(device, op, true);
  // Allow for both fast and slow float64, since there may be no GPU to ask.
  return Device::kPlatform == Platform::kCpu ? bytes : Max(bytes, BytesFor(device, op, false));
}

}  // namespace jaxops::knn
