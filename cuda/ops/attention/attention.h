// Softmax attention and its gradients, in memory that is linear in the sequence lengths
// (FlashAttention). docs/internals/attention.md gives an overview of the kernels.
//
// Each of B rows (sequences) has T queries in N heads and S keys in K heads. The head size is H for
// queries and keys, and V for values. No extent is 0. The compute dtype is float64 for a float64
// query, and float32 otherwise.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

struct AttentionInputs {
  Array query, key, value;                         // (B, T, N, H), (B, S, K, H), (B, S, K, V)
  Array bias, mask;                                // Four axes that broadcast to (B, N, T, S).
  Array query_lengths, key_lengths, query_offset;  // (B,) int32
  Array query_segments, key_segments;              // (B, T) and (B, S) int32
  double scale, softcap;
  // The sliding window; -1 is no limit. A causal mask sets right to 0.
  int64_t left, right;
  Array window = {};         // (2,) int32, which replaces left and right.
  Array sinks = {};          // (N,), in the query's dtype or the compute dtype.
  Array dropout_seeds = {};  // (B, N, 2) uint32
  double dropout_rate = 0;

  Problem Describe(int64_t batch, ByteType key_value_type = ByteType::kNone) const;
};

// The forward pass, which cached attention also uses. Keys and values whose page is outside the
// pool read as zeros. They have the query's dtype or 8 bits, or they may have any smaller dtype if
// the query is float32 or float64. Packed slots that no row owns are not written.
int64_t ForwardScratchBytes(const Cpu&, const Problem&);
int64_t ForwardScratchBytes(const Gpu&, const Problem&);
void Forward(const Cpu&, const Problem&, const ForwardResults&, Arena);
void Forward(const Gpu&, const Problem&, const ForwardResults&, Arena);

// These make views of arrays, and throw if an extent is too large.
// An array with three axes gets a head size of 1.
Heads HeadsOf(const Array& array, ByteType byte_type = ByteType::kNone, const Array& scales = {});
RowIntegers RowIntegersOf(const Array& array);
PairwiseArray PairwiseArrayOf(const Array& array);

struct Attention {
  AttentionInputs inputs;
  Array out, log_sum_exp, normalizers;

  int64_t ScratchBytes(const auto& device) const {
    return ForwardScratchBytes(device, inputs.Describe(out.batch));
  }

  void Run(const auto& device, Arena scratch) const {
    const ForwardResults results{HeadsOf(out), log_sum_exp.data, normalizers.data};
    Forward(device, inputs.Describe(out.batch), results, scratch);
  }
};

struct AttentionBackward {
  AttentionInputs inputs;
  Array out, normalizers;
  Array d_out, d_log_sum_exp;  // d_log_sum_exp may be absent.
  Array d_query, d_key, d_value;
  // In the compute dtype, and absent unless requested. Like every result, it has all vmapped
  // elements.
  Array d_bias;
  // (B, T, N), in the compute dtype, and present with sinks: each query's term of their gradient.
  Array d_sinks = {};

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena) const;
  void Run(const Gpu&, Arena) const;
};

}  // namespace jaxops::attention
