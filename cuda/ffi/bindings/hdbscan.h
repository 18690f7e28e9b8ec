// The bindings of ops/hdbscan.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "ffi/bindings/distances.h"
#include "ffi/call.h"
#include "ops/hdbscan/hierarchy.h"
#include "ops/hdbscan/spanning_tree.h"

namespace jaxops::hdbscan {

struct SpanningTreeBinding {
  static constexpr auto kName = "jaxops_spanning_tree";
  static SpanningTree Bind(const Call& call) {
    return {.data = call.operand(0),
            .rows = call.integer("rows"),
            .metric = std::get<distances::Metric>(distances::MetricOf(call)),
            .min_samples = call.integer("min_samples"),
            .alpha = call.real("alpha"),
            .cores = call.result(0),
            .weights = call.result(1),
            .ends = call.result(2)};
  }
};

using Bindings = std::tuple<SpanningTreeBinding>;

template <class T>
using HostArray = nanobind::ndarray<T, nanobind::c_contig, nanobind::device::cpu>;

// A plain function and not an op, because JAX may have been started without its CPU backend.
inline void AddExtractClusters(nanobind::module_& module) {
  module.def("extract_clusters", [](HostArray<const int32_t> ends, HostArray<const double> weights,
                                    std::tuple<int64_t, int64_t, double, bool, bool> selection,
                                    HostArray<int32_t> labels, HostArray<double> probabilities) {
    const nanobind::gil_scoped_release released;
    const auto span = [](const auto& array) { return std::span(array.data(), array.size()); };
    std::vector<double> lifetimes;
    for (const Lifetime lifetime :
         ExtractClusters(span(ends), span(weights), std::make_from_tuple<Selection>(selection),
                         span(labels), span(probabilities))) {
      lifetimes.insert(lifetimes.end(), {lifetime.birth, lifetime.death});
    }
    return lifetimes;
  });
}

}  // namespace jaxops::hdbscan
