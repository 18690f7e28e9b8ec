// The bindings of ops/kmeans.
#pragma once

#include <tuple>

#include "ffi/call.h"
#include "ops/kmeans/lloyd.h"
#include "ops/kmeans/seeding.h"

namespace jaxops::kmeans {

struct SeedingBinding {
  static constexpr auto kName = "jaxops_kmeans_seeding";
  static Seeding Bind(const Call& call) {
    return {.x = call.operand(0),
            .weights = call.operand(1),
            .where = call.operand(2),
            .seed = call.operand(3),
            .centres = call.result(0)};
  }
};

struct LloydBinding {
  static constexpr auto kName = "jaxops_kmeans_iterations";
  static Lloyd Bind(const Call& call) {
    if (call.result(1).size() * sizeof(int32_t) != sizeof(Course))
      throw std::invalid_argument("the course has the wrong size");
    return {.old_course = call.operand(2),
            .old_centres = call.operand(3),
            .x = call.operand(0),
            .weights = call.operand(4),
            .where = call.operand(5),
            .seed = call.operand(6),
            .max_iterations = static_cast<int32_t>(call.integer("max_iter")),
            .tolerance = call.real("tol"),
            .fills_empty_clusters = call.integer("fills_empty_clusters") != 0,
            .continues = call.result(0),
            .course = call.result(1),
            .centres = call.result(2),
            .inertia = call.result(3),
            .labels = call.result(4)};
  }
};

using Bindings = std::tuple<SeedingBinding, LloydBinding>;

}  // namespace jaxops::kmeans
