// The bindings of ops/transformer.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "ffi/call.h"
#include "ops/transformer/linear.h"
#include "ops/transformer/norm.h"
#include "ops/transformer/quantize.h"
#include "ops/transformer/quantizer.h"
#include "ops/transformer/rope.h"
#include "ops/transformer/swiglu.h"

namespace jaxops::transformer {

struct RmsNormBinding {
  static constexpr auto kName = "jaxops_rms_norm";
  static RmsNorm Bind(const Call& call) {
    return {.x = call.operand(0),
            .residual = call.operand(1),
            .weight = call.operand(2),
            .eps = call.real("eps"),
            .normed = call.result(0),
            .sum = call.operand(1).present ? call.result(1) : Array{}};
  }
};

struct AddRmsNormBinding : RmsNormBinding {
  static constexpr auto kName = "jaxops_add_rms_norm";
};

struct RmsNormBackwardBinding {
  static constexpr auto kName = "jaxops_rms_norm_backward";
  static RmsNormBackward Bind(const Call& call) {
    return {.x = call.operand(0),
            .weight = call.operand(1),
            .d_normed = call.operand(2),
            .d_sum = call.operand(3),
            .eps = call.real("eps"),
            .d_x = call.result(0),
            .d_weight = call.integer("with_weight") ? call.result(1) : Array{}};
  }
};

struct SwigluBinding {
  static constexpr auto kName = "jaxops_swiglu";
  static Swiglu Bind(const Call& call) {
    return {.gate = call.operand(0), .up = call.operand(1), .out = call.result(0)};
  }
};

struct SwigluBackwardBinding {
  static constexpr auto kName = "jaxops_swiglu_backward";
  static SwigluBackward Bind(const Call& call) {
    return {.gate = call.operand(0),
            .up = call.operand(1),
            .d_out = call.operand(2),
            .d_gate = call.result(0),
            .d_up = call.result(1)};
  }
};

struct RopeBinding {
  static constexpr auto kName = "jaxops_rope";
  static Rope Bind(const Call& call) {
    return {.x = call.operand(0),
            .position = call.operand(1),
            .frequencies = call.operand(2),
            .residues = call.operand(3),
            .interleaved = call.integer("interleaved") != 0,
            .inverse = call.integer("inverse") != 0,
            .rotated = call.result(0)};
  }
};

struct LinearBinding {
  static constexpr auto kName = "jaxops_linear";
  static Linear Bind(const Call& call) {
    const Array &x = call.operand(0), &bias = call.operand(2);
    // The GPU kernels cannot read such a bias. The CPU kernel could, and would hide the mistake
    // from the tests.
    if (bias.present && bias.dtype.bytes < x.dtype.bytes) {
      throw std::invalid_argument("the bias has a smaller dtype than x");
    }
    return {.x = x,
            .weight = call.operand(1),
            .bias = bias,
            .out = call.result(0),
            .tile = call.has("tile") ? call.integer("tile") : 0};
  }
};

struct QuantizeBinding {
  static constexpr auto kName = "jaxops_quantize";
  static Quantize Bind(const Call& call) {
    return {.x = call.operand(0),
            .largest = static_cast<int>(call.integer("largest")),
            .values = call.result(0),
            .scales = call.result(1)};
  }
};

// The constants that Python shares with these kernels.
inline nanobind::dict Constants() {
  nanobind::list tiles;
  for (const GemvTile& tile : kGemvTiles) {
    tiles.append(nanobind::make_tuple(tile.rows, tile.columns));
  }
  nanobind::dict constants;
  constants["gemv_tiles"] = tiles;
  constants["max_gemv_rows"] = kMaxGemvRows;
  constants["max_weight_gradient_shared_bytes"] = kMaxWeightGradientSharedBytes;
  constants["min_quantized_scale"] = kMinScale;
  constants["max_quantized_peak"] = kMaxPeak;
  return constants;
}

using Bindings =
    std::tuple<RmsNormBinding, AddRmsNormBinding, RmsNormBackwardBinding, SwigluBinding,
               SwigluBackwardBinding, RopeBinding, LinearBinding, QuantizeBinding>;

}  // namespace jaxops::transformer
