// The bindings of ops/distances.
#pragma once

#include <nanobind/nanobind.h>

#include <iterator>
#include <stdexcept>
#include <string>
#include <tuple>
#include <variant>

#include "ffi/call.h"
#include "ops/distances/direct.h"
#include "ops/distances/mapped.h"
#include "ops/distances/pairwise.h"
#include "ops/distances/products/backward.h"

namespace jaxops::distances {

// The metrics that are not sums. Their numbers follow those of TraitsOf.
struct OtherMetric {
  const char* name;
  AnyMetric metric;
  int degree;
  bool translation_invariant;
};

inline constexpr OtherMetric kOtherMetrics[] = {
    {"correlation", MappedMetric::kCorrelation, 0, false},
    {"hellinger", MappedMetric::kHellinger, 0, false},
    {"haversine", MappedMetric::kHaversine, 0, false},
    {"chebyshev", DirectMetric::kChebyshev, 1, true},
    {"hamming", DirectMetric::kHamming, 0, true},
    {"jaccard", DirectMetric::kJaccard, 0, false},
};

// A mapped metric has the search methods of its base metric.
inline MetricTraits TraitsOf(const OtherMetric& other) {
  const auto* mapped = std::get_if<MappedMetric>(&other.metric);
  MetricTraits traits = mapped ? TraitsOf(BaseOf(*mapped)) : MetricTraits{};
  traits.name = other.name;
  traits.term = TermKind::kNone;
  traits.degree = other.degree;
  traits.translation_invariant = other.translation_invariant;
  traits.normalizes_rows = traits.prefilter = false;
  return traits;
}

inline AnyMetric MetricOf(const Call& call) {
  const int64_t number = call.integer("metric");
  if (number < 0 || number >= kMetricCount + std::ssize(kOtherMetrics)) {
    throw std::invalid_argument("there is no metric number " + std::to_string(number));
  }
  if (number >= kMetricCount) return kOtherMetrics[number - kMetricCount].metric;
  return static_cast<Metric>(number);
}

// Each family of metrics has an op of its own.
struct AnyPairwise {
  std::variant<PairwiseDistances, MappedPairwise, DirectPairwise> op;

  int64_t ScratchBytes(const auto& device) const {
    return std::visit([&](const auto& one) { return one.ScratchBytes(device); }, op);
  }
  void Run(const auto& device, Arena scratch) const {
    std::visit([&](const auto& one) { one.Run(device, scratch); }, op);
  }
};

struct PairwiseDistancesBinding {
  static constexpr auto kName = "jaxops_pairwise_distances";
  static AnyPairwise Bind(const Call& call) {
    const AnyMetric any = MetricOf(call);
    const Array &x = call.operand(0), &y = call.operand(1), &out = call.result(0);
    if (auto* metric = std::get_if<MappedMetric>(&any)) return {MappedPairwise{x, y, *metric, out}};
    if (auto* metric = std::get_if<DirectMetric>(&any)) return {DirectPairwise{x, y, *metric, out}};
    const Metric metric = std::get<Metric>(any);
    if (IsPrecomputed(metric)) throw std::invalid_argument("the metric cannot be precomputed");
    return {PairwiseDistances{x, y, metric, out}};
  }
};

struct PairwiseBackwardBinding {
  static constexpr auto kName = "jaxops_pairwise_distances_backward";
  static PairwiseBackward Bind(const Call& call) {
    const AnyMetric metric = MetricOf(call);
    if (metric != AnyMetric{Metric::kEuclidean} && metric != AnyMetric{Metric::kSqEuclidean}) {
      throw std::invalid_argument("the metric must be euclidean or sqeuclidean");
    }
    return {.x = call.operand(0),
            .y = call.operand(1),
            .distances = call.operand(2),
            .cotangent = call.operand(3),
            .metric = std::get<Metric>(metric),
            .of_y = call.integer("of_y") != 0,
            .gradient = call.result(0)};
  }
};

// The constants that Python shares with these kernels.
inline nanobind::dict Constants() {
  nanobind::dict metrics;
  for (int number = 0; number < kMetricCount + std::ssize(kOtherMetrics); ++number) {
    const MetricTraits traits = number < kMetricCount
                                    ? TraitsOf(Metric{number})
                                    : TraitsOf(kOtherMetrics[number - kMetricCount]);
    nanobind::dict entry;
    entry["number"] = number;
    entry["degree"] = traits.degree;
    entry["sums_squares"] = traits.term == TermKind::kSquaredDifference;
    entry["sums_differences"] =
        traits.term == TermKind::kSquaredDifference || traits.term == TermKind::kAbsoluteDifference;
    entry["normalizes_rows"] = traits.normalizes_rows;
    entry["translation_invariant"] = traits.translation_invariant;
    entry["filter"] = traits.filter;
    entry["tree"] = traits.tree;
    entry["prefilter"] = traits.prefilter;
    metrics[traits.name] = entry;
  }
  nanobind::dict constants;
  constants["metrics"] = metrics;
  constants["max_counted_dims"] = kMaxCountedDims;
  return constants;
}

using Bindings = std::tuple<PairwiseDistancesBinding, PairwiseBackwardBinding>;

}  // namespace jaxops::distances
