// The choice among the methods of a search.
#pragma once

#include "common/driver.h"
#include "ops/knn/filter/filtered.h"
#include "ops/knn/screen/few_rows.h"
#include "ops/knn/screen/streaming.h"
#include "ops/knn/tree/choice.h"
#include "ops/knn/tree/search.h"

namespace jaxops::knn {

enum class Method { kApproximate, kTree, kFewRows, kStreaming, kFilter, kScan };

// The other methods need a float32 copy of rows that have fewer bits.
constexpr bool ReadsStoredRows(Method method) {
  return method == Method::kFewRows || method == Method::kStreaming || method == Method::kFilter;
}

// With few queries a search costs about one read of the rows, so it cannot afford a look at them.
// The centres to which rows are assigned hardly ever repeat.
inline bool MasksSurplusCopies(Method method, const SearchShape& shape) {
  constexpr int64_t kMinRows = 512, kMinQueries = 129, kMinRowBytes = 16;
  const bool assigns = method == Method::kFewRows && shape.k == 1 && !shape.is_self_search;
  return shape.resolves_ties && ReadsStoredRows(method) && !assigns && shape.rows >= kMinRows &&
         shape.queries >= kMinQueries && shape.dims * shape.stored_bytes >= kMinRowBytes;
}

// The filter's rounded copy of the rows pays for itself only over many queries.
inline bool StreamingIsFaster(Platform platform, const SearchShape& shape) {
  const bool is_gpu = platform == Platform::kGpu;
  // The elements of a batch are searched one by one.
  if (is_gpu && shape.batch > 1 && shape.rows * shape.dims < 1 << 24) return false;
  // Unaligned rows are read once for every 32 queries.
  if (is_gpu && shape.dims * shape.stored_bytes % 16 != 0) return shape.queries <= 192;
  return shape.queries <= (is_gpu ? 256 + 3 * shape.dims : 128) ||
         (shape.dims >= 256 && 64 * shape.queries <= shape.rows);
}

// The fastest method that fits in `free_bytes`. The scan always fits.
inline Method ChooseMethod(const Device& device, const SearchShape& shape, int64_t free_bytes) {
  constexpr Platform kPlatform = Device::kPlatform;
  constexpr int64_t kAlwaysAllowed = 8 << 20;
  if (shape.is_approximate) return Method::kApproximate;
  const Method general = TreeSearchBytes(device, shape, free_bytes) > 0        ? Method::kTree
                         : FilteredBytes(device, shape, kLargest<int64_t>) > 0 ? Method::kFilter
                                                                               : Method::kScan;
  if (shape.screens == Screens::kNever) return general;
  const bool is_forced = shape.screens == Screens::kWhereSupported;
  if (StreamingPlan::Supports(shape) &&
      (is_forced || (general != Method::kTree && shape.rows > FewRowsPlan::kMaxRows &&
                     StreamingIsFaster(kPlatform, shape)))) {
    return Method::kStreaming;
  }
  if (!FewRowsPlan::Supports(shape) ||
      FewRowsBytes(device, shape) > Max(free_bytes, kAlwaysAllowed)) {
    return general;
  }
  constexpr double kSlowFloat64 = 8;
  const double time = general == Method::kTree
                          ? (IsPointCloud(shape) ? 0 : TreeTime(kPlatform, shape))
                      : general == Method::kFilter
                          ? FilterTime(kPlatform, shape) + FilterGemmTime(kPlatform, shape)
                          : ScanTime(kPlatform, shape) * (shape.considers_scan ? 1 : kSlowFloat64);
  return is_forced || FewRowsTime(kPlatform, shape) < time ? Method::kFewRows : general;
}

}  // namespace jaxops::knn
