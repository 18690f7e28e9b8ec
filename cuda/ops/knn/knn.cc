#include "ops/knn/knn.h"

#include "common/slicer.h"
#include "ops/knn/approximate/search.h"
#include "ops/knn/copies.h"
#include "ops/knn/mapped_search.h"
#include "ops/knn/method.h"
#include "ops/knn/scan/direct_scan.h"
#include "ops/knn/scan/scan.h"

namespace jaxops::knn {
namespace {

using distances::Storage;

bool IsMapped(const Knn& op) { return std::holds_alternative<distances::MappedMetric>(op.metric); }
bool IsDirect(const Knn& op) { return std::holds_alternative<distances::DirectMetric>(op.metric); }

// In few dimensions, the tree is exact and about as fast.
bool Approximates(const Knn& op, const SearchShape& shape) {
  constexpr double kQueryTime = Device::kPlatform == Platform::kGpu ? 40 : 8e3;
  if (!approximate::Plan::IsWorthTrying(Device::kPlatform, shape, op.request)) return false;
  return op.request.leaf_rows || !TreeSupports(shape) ||
         TreeTime(Device::kPlatform, shape) >
             kQueryTime * shape.batch * Max(shape.queries, shape.rows);
}

SearchShape ShapeOf(const Knn& op, bool has_fast_scan) {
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

bool IsNarrow(const Array& rows) { return rows.present && rows.dtype.bytes < 4; }
bool HasNarrowRows(const Knn& op) { return IsNarrow(op.data) || IsNarrow(op.queries); }

// The same search on float32 copies of its narrow rows, for which it takes scratch.
Knn TakeWidened(Arena& scratch, Knn op) {
  for (Array* rows : {&op.data, &op.queries}) {
    if (IsNarrow(*rows))
      rows->dtype = {Kind::kFloat, 4}, rows->data = scratch.take<float>(rows->total());
  }
  op.data_storage = op.query_storage = Storage::kFloat32;
  return op;
}

void Widen(const Device& device, const Array& from, Storage storage, const Array& to,
           const int32_t* wanted = nullptr) {
  if (!IsNarrow(from)) return;
  distances::WidenValues(device, StoredRows::Of(from, storage)[0], from.total(), to.as<float>(),
                         wanted);
}

// The scratch that outlives the filter. The scan reuses all the scratch after it.
struct PersistentScratch {
  double *data_scales, *query_scales;
  FallbackQueries fallback;

  PersistentScratch(Arena& scratch, const Knn& op, const SearchShape& shape) {
    const bool normalizes = NormalizesRows(shape.metric), dot = SumsProducts(shape.metric);
    data_scales =
        distances::TakeScales(scratch, op.data, normalizes || (dot && !op.queries.present));
    query_scales = distances::TakeScales(scratch, op.queries, normalizes || dot);
    fallback = {scratch.take<int32_t>(shape.queries), scratch.take<int32_t>(1)};
  }
};

// The scan's estimates hold only where float64 is fast.
bool ScanMayWin() {
#ifdef __CUDACC__
  return DeviceAttribute(cudaDevAttrSingleToDoublePrecisionPerfRatio) <= 2;
#else
  return true;
#endif
}

int64_t PersistentBytes(const Knn& op, const SearchShape& shape) {
  Arena counter;
  PersistentScratch(counter, op, shape);
  return counter.used();
}

// The method that the scratch is sized for.
Method PlannedMethod(const Device& device, const Knn& op, const SearchShape& shape) {
  return ChooseMethod(device, shape,
                      shape.batch * shape.ScratchBudget() - PersistentBytes(op, shape));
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

int64_t TotalBytes(const Device& device, const Knn& op, const SearchShape& shape, Method method) {
  const int64_t bytes = MethodBytes(device, op, shape, method);
  if (!MasksSurplusCopies(method, shape)) return bytes;
  Arena counter;
  SurplusCopies::Take(counter, shape);
  return counter.used() + Max(bytes, CopyTableBytes(device, shape));
}

// The rows of an operand with their inverse norms, unless `scales` is null.
template <class T>
distances::RowsFor<T> ScaledRows(const Device& device, const Array& array, Storage storage,
                                 double* scales) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return distances::ScaledPoints<T>(device, array, scales);
  } else {
    StoredRows rows = StoredRows::Of(array, storage);
    if (scales) distances::ComputeInverseNorms(device, rows, array.batch * rows.count, scales);
    rows.scales = scales;
    return rows;
  }
}

// One search, and the steps around its method.
template <class T>
class Searcher {
 public:
  Searcher(const Device& device, const Knn& op, const SearchShape& shape)
      : device_(device),
        op_(op),
        shape_(shape),
        search_{shape.metric,
                op.self,
                shape.batch,
                shape.k,
                {nullptr, shape.queries, 0, 0},
                {nullptr, shape.rows, 0, 0},
                {},
                {},
                0,
                op.distances.as<T>(),
                Indices(op.indices),
                op.candidates.as<int32_t>()} {
    SetMask({op.where.batched<const uint8_t>()});
  }

  void Run(Arena scratch) {
    if (IsDirect(op_) || IsPrecomputed(shape_.metric)) {
      BeginScan(device_, search_);
      if (IsDirect(op_)) return DirectScan(device_, op_, shape_, search_, scratch);
      const DistanceRows<T> rows{search_, {0, shape_.queries}, op_.data.batched<const T>()};
      return top_k::Select(device_, rows, scratch);
    }
    Method method = PlannedMethod(device_, op_, shape_);
    // With padding, the scratch was sized for other numbers of rows.
    if (!shape_.is_approximate && TotalBytes(device_, op_, shape_, method) > scratch.left())
      method = Method::kScan;
    if (!MasksSurplusCopies(method, shape_)) return RunMethod(method, scratch);
    const SurplusCopies copies = SurplusCopies::Take(scratch, shape_);
    SetMask(MaskSurplusCopies(device_, shape_, RawRows::Of(op_.data), search_.data_mask, copies,
                              scratch));
    RunMethod(method, scratch);
    if (shape_.is_self_search) AnswerSurplusCopies(device_, search_, Integers(op_.indices), copies);
  }

 private:
  void SetMask(Mask mask) {
    search_.data_mask = mask, search_.query_mask = shape_.is_self_search ? mask : Mask{};
  }

  void RunMethod(Method method, Arena scratch) {
    if (method == Method::kFewRows || method == Method::kStreaming) {
      if constexpr (sizeof(T) == sizeof(float)) Screen(method, scratch);
      return;
    }
    const PersistentScratch persistent(scratch, op_, shape_);
    if (method == Method::kFilter || method == Method::kApproximate)
      return Filter(method, persistent, scratch);
    // A scan for a few queries computes the rows' norms as it reads them, which saves a pass.
    constexpr int64_t kFewQueries = 32;
    const bool reads_once = method == Method::kScan && !prefilters() && op_.queries.present &&
                            shape_.queries <= kFewQueries;
    search_.data = distances::ScaledPoints<T>(device_, op_.data,
                                              reads_once ? nullptr : persistent.data_scales);
    search_.queries = op_.queries.present ? distances::ScaledPoints<T>(device_, op_.queries,
                                                                       persistent.query_scales)
                                          : search_.data;
    search_.queries.count = shape_.queries;
    if (method == Method::kTree) return SearchByTree(device_, shape_, search_, scratch);
    BeginScan(device_, search_);
    if (SumsProducts(shape_.metric)) search_.data.scales = search_.queries.scales = nullptr;
    Scan(device_, search_, {0, shape_.queries}, prefilters(), scratch);
  }

  bool prefilters() const {
    return Device::kPlatform == Platform::kCpu && PrefilterIsFaster(shape_);
  }

  void Screen(Method method, Arena scratch) const {
    const StoredRows data = StoredRows::Of(op_.data, op_.data_storage);
    ScreenedSearch job{
        search_, op_.queries.present ? StoredRows::Of(op_.queries, op_.query_storage) : data, data};
    job.queries.count = shape_.queries;
    if (method == Method::kFewRows) return SearchFewRows(device_, shape_, job, scratch);
    for (int64_t element = 0; element < shape_.batch; ++element) {
      SearchStreaming(device_, shape_, job.from(element), scratch);
    }
  }

  // Narrow rows are widened only if a query falls back to the scan, into the filter's scratch.
  void Filter(Method method, const PersistentScratch& persistent, Arena scratch) {
    auto data = ScaledRows<T>(device_, op_.data, op_.data_storage, persistent.data_scales);
    auto queries = op_.queries.present ? ScaledRows<T>(device_, op_.queries, op_.query_storage,
                                                       persistent.query_scales)
                                       : data;
    queries.count = shape_.queries;
    const bool is_dot = SumsProducts(shape_.metric);
    if (is_dot) data.scales = nullptr;

    Arena scan_scratch = scratch;
    const Knn wide = TakeWidened(scan_scratch, op_);
    Points<T> unit_queries = Points<T>::Of(op_.queries.present ? wide.queries : wide.data);
    unit_queries.count = shape_.queries, unit_queries.scales = queries.scales;
    search_.data = Points<T>::Of(wide.data), search_.data.scales = data.scales;
    search_.queries = unit_queries;
    if (is_dot) search_.queries.scales = nullptr;
    BeginScan(device_, search_);

    const FallbackQueries fallback = persistent.fallback;
    for (int64_t element = 0; element < shape_.batch; ++element) {
      const Search<T> one = search_.slice(element, 1);
      // Usually few queries fall back to the scan, but they can take most of the time.
      constexpr double kFilterFraction = 0.9;
      const FilteredSearch<T> job{shape_,
                                  one,
                                  unit_queries.from(element),
                                  queries.from(element),
                                  data.from(element),
                                  fallback,
                                  op_.pruned.as<float>() + element};
      const Device part = PartOf(device_, 0, kFilterFraction);
      if (method == Method::kFilter) {
        FilterAndRerank(part, job, scratch);
      } else {
        approximate::Run(part, job, op_.request, op_.horizons.batched<const T>()[element], scratch);
      }
      Widen(device_, op_.data, op_.data_storage, wide.data, fallback.count);
      Widen(device_, op_.queries, op_.query_storage, wide.queries, fallback.count);
      Scan(PartOf(device_, kFilterFraction, 1), one,
           {0, shape_.queries, fallback.queries, fallback.count}, prefilters(), scan_scratch);
    }
  }

  const Device& device_;
  const Knn& op_;
  const SearchShape shape_;
  Search<T> search_;
};

// Mapped and direct metrics have no method that reads narrow rows.
bool NeedsWidening(const Device& device, const Knn& op, bool has_fast_scan) {
  if (!HasNarrowRows(op)) return false;
  if (IsMapped(op) || IsDirect(op)) return true;
  return !ReadsStoredRows(PlannedMethod(device, op, ShapeOf(op, has_fast_scan)));
}

int64_t BytesFor(const Device& device, const Knn& op, bool has_fast_scan) {
  Arena counter;
  if (NeedsWidening(device, op, has_fast_scan)) {
    const Knn wide = TakeWidened(counter, op);
    return counter.used() + BytesFor(device, wide, has_fast_scan);
  }
  if (IsMapped(op)) return MappedSearchBytes(device, op);
  const SearchShape shape = ShapeOf(op, has_fast_scan);
  if (IsDirect(op)) return DirectScanBytes(Device::kPlatform, op, shape);
  if (IsPrecomputed(shape.metric)) {
    const top_k::SelectShape selection{shape.batch * shape.queries, shape.rows,
                                       Min(shape.k, shape.rows)};
    return top_k::SelectScratchBytes(Device::kPlatform, selection, shape.real_bytes);
  }
  return TotalBytes(device, op, shape, PlannedMethod(device, op, shape));
}

int64_t BytesFor(const Device& device, const Knn& op) {
  const int64_t bytes = BytesFor(device, op, true);
  // Allow for both fast and slow float64, since there may be no GPU to ask.
  return Device::kPlatform == Platform::kCpu ? bytes : Max(bytes, BytesFor(device, op, false));
}

void RunSearch(const Device& device, const Knn& op, Arena scratch) {
  if (NeedsWidening(device, op, ScanMayWin())) {
    const Knn wide = TakeWidened(scratch, op);
    Widen(device, op.data, op.data_storage, wide.data);
    Widen(device, op.queries, op.query_storage, wide.queries);
    return RunSearch(device, wide, scratch);
  }
  if (IsMapped(op)) return SearchMapped(device, op, scratch);
  WithReal(op.distances.dtype,
           [&]<class T>(T) { Searcher<T>(device, op, ShapeOf(op, ScanMayWin())).Run(scratch); });
}

template <class T>
void EmptySlots(const Device& device, T* distances, Indices indices, int64_t begin, int64_t end) {
  if (begin == end) return;
  ForEach(device, end - begin, [=] JAXOPS_HD(int64_t i) {
    distances[begin + i] = kInfinity<T>;
    indices.set(begin + i, -1);
  });
}

Knn Unpadded(Knn op) {
  const auto shorten = [](Array& array, std::optional<int64_t> rows) {
    if (!array.present || !rows) return;
    if (array.batch > 1 || *rows < 1 || *rows > array.dim(0)) {
      throw std::invalid_argument("cannot take " + std::to_string(*rows) + " rows of this array");
    }
    array.shape[0] = *rows;
  };
  shorten(op.data, op.data_rows);
  shorten(op.where, op.data_rows);
  for (Array* array : {&op.queries, &op.horizons, &op.distances, &op.indices, &op.candidates}) {
    shorten(*array, op.queries.present ? op.query_rows : op.data_rows);
  }
  return op;
}

}  // namespace

bool Knn::IsApproximate(const Device&) const { return ShapeOf(*this, false).is_approximate; }

int64_t Knn::ScratchBytes(const Device& device) const {
  if (!data_rows && !query_rows) return BytesFor(device, *this);
  // Fewer rows can take another method, which needs more. The margin covers the sizes in between.
  constexpr int kSizes = 32;
  const auto size = [](const Array& array, int i) {
    return array.dim(0) - array.dim(0) * i / (2 * kSizes);
  };
  int64_t bytes = 0;
  Knn op = *this;
  for (int i = 0; i <= (data_rows ? kSizes : 0); ++i) {
    for (int j = 0; j <= (query_rows ? kSizes : 0); ++j) {
      if (data_rows) op.data_rows = size(data, i);
      if (query_rows) op.query_rows = size(queries, j);
      bytes = Max(bytes, BytesFor(device, Unpadded(op)));
    }
  }
  return bytes + bytes / 16;
}

void Knn::Run(const Device& device, Arena scratch) const {
  const Knn op = Unpadded(*this);
  Clear(device, pruned.as<float>(), pruned.total() * sizeof(float));
  RunSearch(device, op, scratch);
  WithReal(distances.dtype, [&]<class T>(T) {
    EmptySlots(device, distances.as<T>(), Indices(indices), op.distances.total(),
               distances.total());
  });
}

}  // namespace jaxops::knn
