// Nearest neighbours: the arguments of the op. sizing.h chooses its method and scratch.
#pragma once

#include <optional>

#include "ops/distances/any_metric.h"
#include "ops/distances/stored_rows.h"
#include "ops/knn/approximate/plan.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

struct Knn {
  Array data;     // (rows, dims), or (queries, rows) if precomputed
  Array queries;  // (queries, dims), or absent if each row of the data is a query
  Array where;    // (rows), or absent
  // (queries), or absent. An approximate search need not find rows at these distances or beyond.
  Array horizons;
  distances::AnyMetric metric;
  Self self;
  bool prefers_filter;  // Lets tests reach the filter with few rows.
  approximate::Request request;
  bool prefers_screen = false;  // Lets tests reach the screens with small inputs.
  bool resolves_ties = true;    // As in SearchShape.
  // Unless the rows are float64.
  Storage data_storage = {}, query_storage = {};
  // With one of these, the rest of that operand's rows are padding, which is less than half of them
  // or at most 32. The search is that of the unpadded arrays, and a padding query finds nothing.
  std::optional<int64_t> data_rows = {}, query_rows = {};
  Array distances, indices;  // (queries, k)
  Array candidates;          // (queries)
  Array pruned;  // (): the fraction of the pairs that the filter pruned or no probe reached

  bool IsApproximate(const Cpu&) const;
  bool IsApproximate(const Gpu&) const;
  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::knn
