// Counts the rows within a radius by a scan, for the queries that ask for it. The others cost
// nothing, so a search by knn recounts only those whose list is full.
#pragma once

#include "ops/distances/any_metric.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

struct RadiusCount {
  Array data;     // (rows, dims)
  Array queries;  // (queries, dims), or absent if each row of the data is a query
  // (rows), or absent. Under a direct metric, it must exclude the rows that are not finite.
  Array where;
  Array radii;  // (queries): NaN for a query that is skipped, as one that is not finite must be
  distances::AnyMetric metric;
  Self self;
  Array counts;  // (queries)

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::knn
