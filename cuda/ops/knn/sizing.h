// From the arguments of a search to its shape, its method and the size of its scratch.
#pragma once

#include "ops/knn/knn.h"
#include "ops/knn/method.h"

namespace jaxops::knn {

inline bool IsMapped(const Knn& op) {
  return std::holds_alternative<distances::MappedMetric>(op.metric);
}
inline bool IsDirect(const Knn& op) {
  return std::holds_alternative<distances::DirectMetric>(op.metric);
}

inline bool IsNarrow(const Array& rows) { return rows.present && rows.dtype.bytes < 4; }
inline bool HasNarrowRows(const Knn& op) { return IsNarrow(op.data) || IsNarrow(op.queries); }

// The same search on float32 copies of its narrow rows, for which it takes scratch.
inline Knn TakeWidened(Arena& scratch, Knn op) {
  for (Array* rows : {&op.data, &op.queries}) {
    if (IsNarrow(*rows))
      rows->dtype = {Kind::kFloat, 4}, rows->data = scratch.take<float>(rows->total());
  }
  op.data_storage = op.query_storage = Storage::kFloat32;
  return op;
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

// `has_fast_scan` says whether the device is fast in float64.
SearchShape ShapeOf(const Device&, const Knn& op, bool has_fast_scan);

// The method that the scratch is sized for.
Method PlannedMethod(const Device&, const Knn& op, const SearchShape& shape);

// Whether the search must start with a float32 copy of its narrow rows.
bool NeedsWidening(const Device&, const Knn& op, bool has_fast_scan);

int64_t TotalBytes(const Device&, const Knn& op, const SearchShape& shape, Method method);

// For any device of the platform.
int64_t BytesFor(const Device&, const Knn& op);

}  // namespace jaxops::knn
