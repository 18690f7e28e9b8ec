// The bindings of ops/attention.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "ffi/call.h"
#include "ops/attention/attention.h"
#include "ops/attention/block_mask.h"
#include "ops/attention/constants.h"

namespace jaxops::attention {

inline AttentionInputs LeadingAttentionInputs(const Call& call) {
  return {.query = call.operand(0),
          .key = call.operand(1),
          .value = call.operand(2),
          .bias = call.operand(3),
          .mask = call.operand(4),
          .query_lengths = call.operand(5),
          .key_lengths = call.operand(6),
          .query_offset = call.operand(7),
          .query_segments = call.operand(8),
          .key_segments = call.operand(9),
          .scale = call.real("scale"),
          .softcap = call.real("softcap"),
          .left = call.integer("left"),
          .right = call.integer("right"),
          .window = call.operand(10),
          .sinks = call.operand(11),
          .dropout_seeds = call.operand(12),
          .dropout_rate = call.real("dropout_rate")};
}

struct AttentionBinding {
  static constexpr auto kName = "jaxops_attention";
  static Attention Bind(const Call& call) {
    return {.inputs = LeadingAttentionInputs(call),
            .out = call.result(0),
            .log_sum_exp = call.result(1),
            .normalizers = call.result(2)};
  }
};

struct AttentionBackwardBinding {
  static constexpr auto kName = "jaxops_attention_backward";
  static AttentionBackward Bind(const Call& call) {
    const AttentionInputs inputs = LeadingAttentionInputs(call);
    const bool with_bias = call.integer("with_bias");
    return {.inputs = inputs,
            .out = call.operand(13),
            .normalizers = call.operand(14),
            .d_out = call.operand(15),
            .d_log_sum_exp = call.operand(16),
            .d_query = call.result(0),
            .d_key = call.result(1),
            .d_value = call.result(2),
            .d_bias = with_bias ? call.result(3) : Array{},
            .d_sinks = inputs.sinks.present ? call.result(3 + with_bias) : Array{}};
  }
};

// The constants that Python shares with these kernels.
inline nanobind::dict Constants() {
  nanobind::dict constants;
  nanobind::list byte_types;
  for (const char* name : kByteTypeNames) byte_types.append(name);
  constants["byte_types"] = byte_types;
  constants["max_tokens"] = kMaxTokens;
  constants["max_cpu_head_dims"] = kMaxCpuHeadDims;
  constants["max_gpu_head_dims"] = kMaxGpuHeadDims;
  constants["max_gpu_backward_head_dims"] = kMaxGpuBackwardHeadDims;
  constants["max_small_gpu_float32_dims"] = kMaxSmallGpuFloat32Dims;
  constants["gpu_tile_limit"] = kGpuTileLimit;
  constants["mask_block"] = kMaskBlock;
  constants["decode_step_keys"] = kDecodeStepKeys;
  constants["decode_stages"] = kDecodeStages;
  constants["decode_byte_step_keys"] = kDecodeByteStepKeys;
  constants["decode_query_tile"] = kDecodeQueryTile;
  constants["softmax_stats_floats"] = kSoftmaxStatsFloats;
  constants["head_alignment"] = kHeadAlignment;
  constants["min_folded_scale"] = kMinFoldedScale;
  constants["max_folded_scale"] = kMaxFoldedScale;
  constants["max_short_decode_group"] = kMaxShortDecodeGroup;
  constants["max_short_decode_dims"] = kMaxShortDecodeDims;
  return constants;
}

using Bindings = std::tuple<AttentionBinding, AttentionBackwardBinding>;

}  // namespace jaxops::attention
