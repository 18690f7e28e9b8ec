// The entry points of the GPU's decode kernels, for a few queries per row. If the problem appends,
// they also store the new tokens.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

// Split-KV decoding (FlashDecoding). Of packed rows, it takes only those of up to kMaxDecodeTokens.
bool UsesSplitKv(const Problem&, const Arena& scratch);
int64_t SplitKvScratchBytes(const Problem&);
void SplitKvDecode(const Gpu&, const Problem&, const ForwardResults&, Arena);

// Its first phase for many queries on wide heads, on Hopper.
struct Decoding;
void HopperWideSplits(const Gpu&, Decoding);

// Split-KV is the faster kernel for this many queries of any row.
inline constexpr int kMaxDecodeTokens = 8;

// A single-launch kernel for Hopper, for the common case of one new token in a small cache.
bool UsesShortDecode(const Gpu&, const Problem&, const ForwardResults&);
void ShortDecode(const Gpu&, const Problem&, const Heads& out);

}  // namespace jaxops::attention
