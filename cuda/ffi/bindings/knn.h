// The bindings of ops/knn.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "ffi/bindings/distances.h"
#include "ffi/call.h"
#include "ops/knn/farthest/farthest_points.h"
#include "ops/knn/knn.h"
#include "ops/knn/radius/lattice.h"
#include "ops/knn/radius/radius_count.h"
#include "ops/knn/radius/radius_search.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::knn {

inline Self SelfRuleOf(const Call& call) {
  const int64_t number = call.integer("self_rule");
  if (number < 0 || number > static_cast<int>(Self::kFirst)) {
    throw std::invalid_argument("there is no self_rule number " + std::to_string(number));
  }
  return static_cast<Self>(number);
}

inline Storage StorageOf(const Call& call, std::string_view name) {
  const int64_t number = call.has(name) ? call.integer(name) : 0;
  if (number < 0 || number >= std::ssize(kStorageNames)) {
    throw std::invalid_argument("there is no storage number " + std::to_string(number));
  }
  return static_cast<Storage>(number);
}

struct KnnBinding {
  static constexpr auto kName = "jaxops_knn";
  static Knn Bind(const Call& call) {
    const auto optional = [&](std::string_view name) {
      return call.has(name) ? std::optional(call.integer(name)) : std::nullopt;
    };
    return {.data = call.operand(0),
            .queries = call.operand(1),
            .where = call.operand(2),
            .horizons = call.operands.size() > 3 ? call.operand(3) : Array{},
            .metric = distances::MetricOf(call),
            .self = SelfRuleOf(call),
            .prefers_filter = call.has("prefers_filter"),
            .request = {call.has("recall_target") ? call.real("recall_target") : 1,
                        static_cast<int>(call.has("leaf_rows") ? call.integer("leaf_rows") : 0)},
            .prefers_screen = call.has("prefers_screen"),
            .resolves_ties = !call.has("scans_ties"),
            .data_storage = StorageOf(call, "data_storage"),
            .query_storage = StorageOf(call, "query_storage"),
            .data_rows = optional("data_rows"),
            .query_rows = optional("query_rows"),
            .distances = call.result(0),
            .indices = call.result(1),
            .candidates = call.result(2),
            .pruned = call.result(3)};
  }
};

struct FarthestPointsBinding {
  static constexpr auto kName = "jaxops_farthest_points";
  static FarthestPoints Bind(const Call& call) {
    return {.data = call.operand(0),
            .start = call.operand(1),
            .where = call.operand(2),
            .method = call.has("method")
                          ? std::optional(static_cast<SamplingMethod>(call.integer("method")))
                          : std::nullopt,
            .indices = call.result(0)};
  }
};

struct RadiusSearchBinding {
  static constexpr auto kName = "jaxops_radius_search";
  static RadiusSearch Bind(const Call& call) {
    return {.data = call.operand(0),
            .queries = call.operand(1),
            .where = call.operand(2),
            .radii = call.operand(3),
            .box = call.operand(4),
            .metric = distances::MetricOf(call),
            .self = SelfRuleOf(call),
            .distances = call.result(0),
            .indices = call.result(1),
            .counts = call.result(2),
            .lattice = call.result(3)};
  }
};

struct RadiusCountBinding {
  static constexpr auto kName = "jaxops_radius_count";
  static RadiusCount Bind(const Call& call) {
    return {.data = call.operand(0),
            .queries = call.operand(1),
            .where = call.operand(2),
            .radii = call.operand(3),
            .metric = distances::MetricOf(call),
            .self = SelfRuleOf(call),
            .counts = call.result(0)};
  }
};

// The constants that Python shares with these kernels.
inline nanobind::dict Constants() {
  nanobind::dict constants;
  constants["self_competes"] = static_cast<int>(Self::kCompetes);
  constants["self_left_out"] = static_cast<int>(Self::kLeftOut);
  constants["self_first"] = static_cast<int>(Self::kFirst);
  constants["scanned"] = kScanned;
  constants["tree_searched"] = kTreeSearched;
  constants["approximated"] = kApproximated;
  nanobind::dict methods;
  methods["scan"] = static_cast<int>(SamplingMethod::kScan);
  methods["tree"] = static_cast<int>(SamplingMethod::kTree);
  methods["resident"] = static_cast<int>(SamplingMethod::kResident);
  constants["sampling_methods"] = methods;
  constants["max_tree_positions"] = kMaxTreePositions;
  constants["max_box_dims"] = kMaxBoxDims;
  constants["max_cell_dims"] = Lattice::kMaxDims;
  constants["flat_cell"] = Lattice::kFlat;
  nanobind::dict storages;
  for (const auto& name : kStorageNames) storages[name] = &name - kStorageNames;
  constants["storages"] = storages;
  return constants;
}

using Bindings =
    std::tuple<KnnBinding, FarthestPointsBinding, RadiusSearchBinding, RadiusCountBinding>;

}  // namespace jaxops::knn
