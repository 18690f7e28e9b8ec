#include "ops/knn/knn.h"

#include "common/slicer.h"
#include "ops/knn/approximate/search.h"
#include "ops/knn/copies.h"
#include "ops/knn/mapped_search.h"
#include "ops/knn/scan/direct_scan.h"
#include "ops/knn/scan/scan.h"
#include "ops/knn/sizing.h"

namespace jaxops::knn {
namespace {

void Widen(const Device& device, const Array& from, Storage storage, const Array& to,
           const int32_t* wanted = nullptr) {
  if (!IsNarrow(from)) return;
  distances::WidenValues(device, StoredRows::Of(from, storage)[0], from.total(), to.as<float>(),
                         wanted);
}

// The scan's estimates hold only where float64 is fast.
bool ScanMayWin() {
#ifdef __CUDACC__
  return DeviceAttribute(cudaDevAttrSingleToDoublePrecisionPerfRatio) <= 2;
#else
  return true;
#endif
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

void RunSearch(const Device& device, const Knn& op, Arena scratch) {
  if (NeedsWidening(device, op, ScanMayWin())) {
    const Knn wide = TakeWidened(scratch, op);
    Widen(device, op.data, op.data_storage, wide.data);
    Widen(device, op.queries, op.query_storage, wide.queries);
    return RunSearch(device, wide, scratch);
  }
  if (IsMapped(op)) return SearchMapped(device, op, scratch);
  WithReal(op.distances.dtype, [&]<class T>(T) {
    Searcher<T>(device, op, ShapeOf(device, op, ScanMayWin())).Run(scratch);
  });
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

bool Knn::IsApproximate(const Device& device) const {
  return ShapeOf(device, *this, false).is_approximate;
}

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
