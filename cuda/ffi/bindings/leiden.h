// The bindings of ops/leiden.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "ffi/call.h"
#include "ops/leiden/constants.h"
#include "ops/leiden/leiden.h"

namespace jaxops::leiden {

struct LeidenBinding {
  static constexpr auto kName = "jaxops_leiden";
  static Leiden Bind(const Call& call) {
    return {.graph = {call.operand(0), call.operand(1), call.operand(2)},
            .seed = call.operand(3),
            .resolution = call.operand(4),
            .iterations = call.operand(5),
            .labels = call.result(0)};
  }
};

// The constants that Python shares with these kernels.
inline nanobind::dict Constants() {
  nanobind::dict constants;
  constants["total_bits"] = kTotalBits;
  constants["rounds_per_level"] = kRoundsPerLevel;
  constants["turn_bits"] = kTurnBits;
  constants["tolerance_bits"] = kToleranceBits;
  return constants;
}

using Bindings = std::tuple<LeidenBinding>;

}  // namespace jaxops::leiden
