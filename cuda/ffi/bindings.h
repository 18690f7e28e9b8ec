// One binding for each op: its target's name, and where its arguments stand in a call.
#pragma once

#include <tuple>

#include "ffi/call.h"
#include "ops/attention/attention.h"
#include "ops/attention/cached.h"
#include "ops/distances/pairwise.h"
#include "ops/knn/knn.h"
#include "ops/masks/count.h"
#include "ops/masks/fill.h"
#include "ops/masks/prefix_sum.h"
#include "ops/masks/scatter.h"
#include "ops/masks/select.h"
#include "ops/slices/assign.h"
#include "ops/slices/take.h"
#include "ops/top_k/top_k.h"
#include "ops/transformer/linear.h"
#include "ops/transformer/norm.h"
#include "ops/transformer/rope.h"
#include "ops/transformer/swiglu.h"
#include "ops/umap/components.h"
#include "ops/umap/eigenvectors.h"
#include "ops/umap/layout.h"
#include "ops/umap/memberships.h"
#include "ops/umap/partners.h"
#include "ops/umap/placement.h"

namespace jaxops {

struct TopKBinding {
  static constexpr auto kName = "jaxops_top_k";
  static TopK Bind(const Call& call) {
    return {.x = call.operand(0),
            .largest = call.integer("largest") != 0,
            .values = call.result(0),
            .indices = call.result(1)};
  }
};

struct PairwiseDistancesBinding {
  static constexpr auto kName = "jaxops_pairwise_distances";
  static PairwiseDistances Bind(const Call& call) {
    return {.x = call.operand(0),
            .y = call.operand(1),
            .metric = static_cast<Metric>(call.integer("metric")),
            .distances = call.result(0)};
  }
};

struct KnnBinding {
  static constexpr auto kName = "jaxops_knn";
  static Knn Bind(const Call& call) {
    return {.data = call.operand(0),
            .queries = call.operand(1),
            .where = call.operand(2),
            .metric = static_cast<Metric>(call.integer("metric")),
            .self = static_cast<Self>(call.integer("self_rule")),
            .prefers_filter = call.has("prefers_filter"),
            .distances = call.result(0),
            .indices = call.result(1),
            .candidates = call.result(2),
            .pruned = call.result(3)};
  }
};

struct MembershipsBinding {
  static constexpr auto kName = "jaxops_memberships";
  static Memberships Bind(const Call& call) {
    return {.distances = call.operand(0),
            .indices = call.operand(1),
            .n_neighbors = call.integer("n_neighbors"),
            .tails = call.result(0),
            .weights = call.result(1),
            .mutual = call.result(2)};
  }
};

inline GraphArrays LeadingGraph(const Call& call) {
  return {.offsets = call.operand(0), .tails = call.operand(1), .weights = call.operand(2)};
}

struct ComponentsBinding {
  static constexpr auto kName = "jaxops_components";
  static Components Bind(const Call& call) {
    return {.graph = LeadingGraph(call), .labels = call.result(0)};
  }
};

struct EigenvectorsBinding {
  static constexpr auto kName = "jaxops_eigenvectors";
  static Eigenvectors Bind(const Call& call) {
    return {.graph = LeadingGraph(call),
            .labels = call.operand(3),
            .order = call.operand(4),
            .ordered_offsets = call.operand(5),
            .block = call.operand(6),
            .vectors = call.result(0)};
  }
};

struct PartnersBinding {
  static constexpr auto kName = "jaxops_partners";
  static Partners Bind(const Call& call) {
    return {.graph = LeadingGraph(call), .seed = call.operand(3), .partners = call.result(0)};
  }
};

inline umap::Settings LayoutSettingsOf(const Call& call) {
  return {.epochs = call.integer("epochs"),
          .negative_samples = call.integer("negative_samples"),
          .a = call.real("a"),
          .b = call.real("b"),
          .learning_rate = call.real("learning_rate"),
          .repulsion = call.real("repulsion")};
}

struct LayoutBinding {
  static constexpr auto kName = "jaxops_layout";
  static Layout Bind(const Call& call) {
    return {.partners = call.operand(0),
            .start = call.operand(1),
            .members = call.operand(2),
            .member_count = call.operand(3),
            .seed = call.operand(4),
            .settings = LayoutSettingsOf(call),
            .embedding = call.result(0)};
  }
};

struct PlacementBinding {
  static constexpr auto kName = "jaxops_placement";
  static Placement Bind(const Call& call) {
    return {.distances = call.operand(0),
            .indices = call.operand(1),
            .points = call.operand(2),
            .point_count = call.operand(3),
            .seed = call.operand(4),
            .total_strength = call.real("total_strength"),
            .steps = call.integer("steps"),
            .settings = LayoutSettingsOf(call),
            .placed = call.result(0)};
  }
};

struct MaskedFillBinding {
  static constexpr auto kName = "jaxops_masked_fill";
  static MaskedFill Bind(const Call& call) {
    return {.x = call.operand(0),
            .mask = call.operand(1),
            .value = call.operand(2),
            .filled = call.result(0)};
  }
};

struct MaskedCountBinding {
  static constexpr auto kName = "jaxops_masked_count";
  static MaskedCount Bind(const Call& call) {
    return {.mask = call.operand(0), .counts = call.result(0)};
  }
};

struct MaskedPrefixSumBinding {
  static constexpr auto kName = "jaxops_masked_prefix_sum";
  static MaskedPrefixSum Bind(const Call& call) {
    return {.mask = call.operand(0), .sums = call.result(0)};
  }
};

struct MaskedSelectBinding {
  static constexpr auto kName = "jaxops_masked_select";
  static MaskedSelect Bind(const Call& call) {
    return {.x = call.operand(0),
            .mask = call.operand(1),
            .fill = call.operand(2),
            .axis = call.integer("axis"),
            .count = call.result(0),
            .values = call.result(1)};
  }
};

struct FlatnonzeroBinding {
  static constexpr auto kName = "jaxops_flatnonzero";
  static MaskedSelect Bind(const Call& call) {
    return {.x = {},
            .mask = call.operand(0),
            .fill = call.operand(1),
            .axis = kFlat,
            .count = call.result(0),
            .values = call.result(1)};
  }
};

struct MaskedScatterBinding {
  static constexpr auto kName = "jaxops_masked_scatter";
  static MaskedScatter Bind(const Call& call) {
    return {.x = call.operand(0),
            .mask = call.operand(1),
            .source = call.operand(2),
            .axis = call.integer("axis"),
            .scattered = call.result(0)};
  }
};

struct SliceAssignBinding {
  static constexpr auto kName = "jaxops_slice_assign";
  static SliceAssign Bind(const Call& call) {
    return {.dst = call.operand(0),
            .src = call.operand(1),
            .start = call.operand(2),
            .axis = call.integer("axis"),
            .assigned = call.result(0)};
  }
};

struct TakeBinding {
  static constexpr auto kName = "jaxops_take";
  static Take Bind(const Call& call) {
    return {.x = call.operand(0),
            .indices = call.operand(1),
            .where = {},
            .fill = call.operand(2),
            .axis = call.integer("axis"),
            .wrap_negative = call.integer("wrap_negative") != 0,
            .taken = call.result(0)};
  }
};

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
          .right = call.integer("right")};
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
    return {.inputs = LeadingAttentionInputs(call),
            .out = call.operand(10),
            .normalizers = call.operand(11),
            .d_out = call.operand(12),
            .d_log_sum_exp = call.operand(13),
            .d_query = call.result(0),
            .d_key = call.result(1),
            .d_value = call.result(2),
            .d_bias = call.integer("with_bias") ? call.result(3) : Array{}};
  }
};

struct CachedAttentionBinding {
  static constexpr auto kName = "jaxops_cached_attention";
  static CachedAttention Bind(const Call& call) {
    return {.query = call.operand(0),
            .key = call.operand(1),
            .value = call.operand(2),
            .old_keys = call.operand(3),
            .old_values = call.operand(4),
            .lengths = call.operand(5),
            .page_table = call.operand(6),
            .new_lengths = call.operand(7),
            .scale = call.real("scale"),
            .softcap = call.real("softcap"),
            .left = call.integer("left"),
            .out = call.result(0),
            .keys = call.result(1),
            .values = call.result(2)};
  }
};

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
    // The CPU could read any bias, and would hide a mistake from its tests.
    if (bias.present && bias.dtype.bytes < x.dtype.bytes) {
      throw std::invalid_argument("the bias is narrower than x");
    }
    return {.x = x,
            .weight = call.operand(1),
            .bias = bias,
            .out = call.result(0),
            .tile = call.has("tile") ? call.integer("tile") : 0};
  }
};

using Bindings =
    std::tuple<TopKBinding, PairwiseDistancesBinding, KnnBinding, MembershipsBinding,
               ComponentsBinding, EigenvectorsBinding, PartnersBinding, LayoutBinding,
               PlacementBinding, MaskedFillBinding, MaskedCountBinding, MaskedPrefixSumBinding,
               MaskedSelectBinding, FlatnonzeroBinding, MaskedScatterBinding, SliceAssignBinding,
               TakeBinding, AttentionBinding, AttentionBackwardBinding, CachedAttentionBinding,
               RmsNormBinding, AddRmsNormBinding, RmsNormBackwardBinding, SwigluBinding,
               SwigluBackwardBinding, RopeBinding, LinearBinding>;

}  // namespace jaxops
