// The limits of the attention kernels that Python also needs. NVRTC can compile this header.
#pragma once

namespace jaxops::attention {

// Tokens per row. The sum of two positions, or of a position and a tile size, then fits an int.
inline constexpr int kMaxTokens = 1 << 29;

inline constexpr int kMaxCpuHeadDims = 1 << 24, kMaxGpuHeadDims = 576;
inline constexpr int kMaxGpuBackwardHeadDims = 256;
// The largest head of a float32 query on a GPU that has only 99 KB of shared memory per block.
inline constexpr int kMaxSmallGpuFloat32Dims = 256;

// Wider values do not fit the accumulators of two warpgroups.
inline constexpr int kMaxHopperValueDims = 512;

// A GPU kernel must have fewer work tiles than this. Python counts them in tiles of kMaskBlock.
inline constexpr int kGpuTileLimit = 1 << 30;

// The fast GPU paths need heads that are aligned to this many bytes, and a multiple of it in size.
inline constexpr int kHeadAlignment = 16;

// Only a scale strictly between these is folded into the exponent of the softmax.
inline constexpr double kMinFoldedScale = 1e-30, kMaxFoldedScale = 1e30;

// A warp of a GPU's decode kernel takes this many keys in each step, for a tile of query rows.
inline constexpr int kDecodeStepKeys = 16, kDecodeQueryTile = 16;
// 8-bit keys take twice as many, or the instructions of a step would last longer than its loads.
inline constexpr int kDecodeByteStepKeys = 32;
// The steps that a warp keeps in flight.
inline constexpr int kDecodeStages = 2;
// The size of SoftmaxStats.
inline constexpr int kSoftmaxStatsFloats = 2;

// The largest GQA group and head size of decode/short_decode.cuh.
inline constexpr int kMaxShortDecodeGroup = 8, kMaxShortDecodeDims = 128;

}  // namespace jaxops::attention
