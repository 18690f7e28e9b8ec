// Turns the arrays of an attention call into the Problem that the CPU and GPU kernels take.
#include "ops/attention/attention.h"

namespace jaxops::attention {
namespace {

int CheckedExtent(int64_t extent, int64_t limit = kLargest<int32_t>) {
  if (extent > limit) {
    throw std::length_error("an extent of " + std::to_string(extent) + " is above the limit of " +
                            std::to_string(limit));
  }
  return extent;
}

int64_t WindowExtent(int64_t window) { return window < 0 ? kNoWindow : Min(window, kNoWindow); }

Heads SinksOf(Array sinks) {
  if (sinks.present) sinks.shape = {1, 1, sinks.dim(0)};
  return HeadsOf(sinks);
}

RowIntegers WindowOf(Array window) {
  window.shape = {1, 2};
  return RowIntegersOf(window);
}

Dropout DropoutOf(const Array& seeds, double rate) {
  if (!seeds.present)
    return {.seeds = nullptr, .rows = 0, .heads = 0, .threshold = 0, .keep_scale = 1};
  if (!(0 <= rate && rate < 1)) throw std::invalid_argument("the dropout rate must be in [0, 1)");
  return {.seeds = seeds.as<uint32_t>(),
          .rows = CheckedExtent(seeds.batch * seeds.dim(0)),
          .heads = CheckedExtent(seeds.dim(1)),
          .threshold = static_cast<uint32_t>(rate * 0x1p32),
          .keep_scale = 1 / (1 - rate)};
}

}  // namespace

Heads HeadsOf(const Array& array, ByteType byte_type, const Array& scales) {
  if (!array.present) return {};
  return {.data = static_cast<char*>(array.data),
          .type = byte_type == ByteType::kNone ? FloatTypeOf(array.dtype) : FloatType::kFloat16,
          .rows = CheckedExtent(array.batch * array.dim(0)),
          .tokens = CheckedExtent(array.dim(1), kMaxTokens),
          .heads = CheckedExtent(array.dim(2)),
          .dims = CheckedExtent(array.size_after(2), kMaxCpuHeadDims),
          .byte_type = byte_type,
          .scales = scales.as<float>()};
}

RowIntegers RowIntegersOf(const Array& array) {
  if (!array.present) return {};
  return {.data = array.as<int32_t>(),
          .rows = CheckedExtent(array.batch * array.dim(0)),
          .width = CheckedExtent(array.size_after(0))};
}

PairwiseArray PairwiseArrayOf(const Array& array) {
  if (!array.present) return {};
  return {.data = static_cast<char*>(array.data),
          .elements = CheckedExtent(array.batch),
          .rows = CheckedExtent(array.dim(0)),
          .heads = CheckedExtent(array.dim(1)),
          .queries = CheckedExtent(array.dim(2)),
          .keys = CheckedExtent(array.dim(3))};
}

Problem AttentionInputs::Describe(int64_t batch, ByteType key_value_type) const {
  return {.rows = CheckedExtent(batch * query.dim(0)),
          .rows_per_element = CheckedExtent(query.dim(0)),
          .query = HeadsOf(query),
          .key = HeadsOf(key, key_value_type),
          .value = HeadsOf(value, key_value_type),
          .keys = CheckedExtent(key.dim(1)),
          .bias = PairwiseArrayOf(bias),
          .mask = PairwiseArrayOf(mask),
          .bias_type = FloatTypeOf(bias.present ? bias.dtype : query.dtype),
          .query_lengths = RowIntegersOf(query_lengths),
          .key_lengths = RowIntegersOf(key_lengths),
          .query_offset = RowIntegersOf(query_offset),
          .query_segments = RowIntegersOf(query_segments),
          .key_segments = RowIntegersOf(key_segments),
          .left = WindowExtent(left),
          .right = WindowExtent(right),
          .window = WindowOf(window),
          .scale = scale,
          .softcap = softcap,
          .sinks = SinksOf(sinks),
          .dropout = DropoutOf(dropout_seeds, dropout_rate)};
}

}  // namespace jaxops::attention
