// Warp-level matmuls with mma.sync, on tiles in shared memory. NVRTC can compile this header.
//
// Half-precision operands are multiplied directly. float32 uses 3xTF32: each value is split into a
// high and a low TF32 part, and the three largest of the four partial products give float32
// accuracy.
#pragma once

#include "common/gpu/shared_rows.cuh"

namespace jaxops {

// An operand split into high and low TF32 parts. A half-precision value fits in the high part.
template <int kCount, class Stored = float>
struct Split {
  uint32_t high[kCount], low[kCount];

  __device__ void Set(int i, float value) {
    high[i] = kIsHalf<Stored> ? __float_as_uint(value) : RoundToTf32(value);
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }

  __device__ void SetPair(int i, uint32_t pair) {
    Set(2 * i, WidenFromPair<Stored>(pair, 0));
    Set(2 * i + 1, WidenFromPair<Stored>(pair, 1));
  }
};

// A 16 x 16 tile of the A operand, as two mma steps of depth 8.
using LeftSplit = Split<8>;

// sum (16 x 16) += a b^T. b holds both depth steps of the first 8 columns, then those of the next
// 8.
//
// Tensor cores round their accumulators toward zero, so the partial products are accumulated from
// zero, smallest first, and added to `sum` afterwards. With kSwapped, the result is bitwise the
// transpose of b a^T computed without it.
template <bool kSwapped = false, class Stored>
__device__ void MultiplyAddSplit(float* sum, const LeftSplit& a, const Split<8, Stored>& b) {
  float products[8] = {};
  const auto add = [&](const uint32_t* x, const uint32_t* y) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      MultiplyAdd<float>(products + i % 2 * 4, x + i / 2 * 4, y + i % 2 * 4 + i / 2 * 2);
  };
  if (!kSwapped) add(a.low, b.high);
  if (!kIsHalf<Stored>) add(a.high, b.low);
  if (kSwapped) add(a.low, b.high);
  add(a.high, b.high);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += products[i];
}

// Converts 16 columns of a fragment to an A operand. The TF32 mma expects a thread's two columns to
// be four apart, but here they are adjacent, so B must be read with the same permutation.
__device__ inline LeftSplit SplitColumns(const float* at) {
  LeftSplit split;
#pragma unroll
  for (int i = 0; i < 8; ++i) split.Set(i, at[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
  return split;
}

// The same tile in half precision.
struct LeftPairs {
  uint32_t pairs[4];
};

// Makes the A operand of type A from 16 columns of a fragment.
template <class A>
__device__ auto LeftOperandOf(const float* at) {
  if constexpr (kIsHalf<A>) {
    LeftPairs left;
#pragma unroll
    for (int i = 0; i < 4; ++i) left.pairs[i] = RoundToPair<A>(at[2 * i], at[2 * i + 1]);
    return left;
  } else {
    return SplitColumns(at);
  }
}

// Loads 16 columns of a tile, for a product with half-precision values.
template <class A, int kDims>
__device__ auto LoadLeftOperand(Rows<A, kDims> a, int dim) {
  if constexpr (kIsHalf<A>) {
    LeftPairs left;
    LoadMatrices(left.pairs, a.At(Lane() % 16, Lane() / 16 * 16)(0, dim));
    return left;
  } else {
    Fragment<16> columns;
    columns.ForEach([&](float& value, int thread_row, int column) {
      const auto lane_address =
          a.At(FragmentRow(0), (FirstFragmentColumn() + column % 2) * sizeof(A));
      value = LoadShared(lane_address(8 * thread_row, dim + column / 8 * 8));
    });
    return SplitColumns(columns.at);
  }
}

// sum (16 x 16) += a b^T, where b holds pairs of the half-precision type B.
template <class B>
__device__ void MultiplyAddPairs(float* sum, const LeftPairs& a, const uint32_t (&b)[4]) {
  MultiplyAdd<B>(sum, a.pairs, b);
  MultiplyAdd<B>(sum + 4, a.pairs, b + 2);
}

template <class B>
__device__ void MultiplyAddPairs(float* sum, const LeftSplit& a, const uint32_t (&b)[4]) {
  Split<8, B> split;
#pragma unroll
  for (int i = 0; i < 4; ++i) split.SetPair(i, b[i]);
  MultiplyAddSplit(sum, a, split);
}

// sum += (16 rows of a) (kColumns rows of b)^T. B is A, or a half type if A is float.
template <bool kSwapped = false, int kColumns, class A, class B, int kDims>
__device__ void AddDotProducts(Fragment<kColumns>& sum, Rows<A, kDims> a, Rows<B, kDims> b) {
  const int lane = Lane();
  const auto in_b = b.At(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16);
#pragma unroll 4
  for (int dim = 0; dim < kDims; dim += 16) {
    uint32_t y[2][4];
    if constexpr (kIsHalf<B>) {
      const auto left = LoadLeftOperand(a, dim);
#pragma unroll
      for (int row = 0; row < kColumns; row += 16) {
        LoadMatrices(y[0], in_b(row, dim));
        MultiplyAddPairs<B>(sum.at + row / 2, left, y[0]);
      }
    } else {
      const auto in_a = a.At(lane % 16, lane / 16 * 16);
      uint32_t x[2][4];
      LoadMatrices(x[0], in_a(0, dim));
      LoadMatrices(x[1], in_a(0, dim + 8));
      LeftSplit left;
#pragma unroll
      for (int i = 0; i < 8; ++i) left.Set(i, __uint_as_float(x[i / 4][i % 4]));
#pragma unroll
      for (int row = 0; row < kColumns; row += 16) {
        LoadMatrices(y[0], in_b(row, dim));
        LoadMatrices(y[1], in_b(row, dim + 8));
        Split<8> right;
#pragma unroll
        for (int i = 0; i < 8; ++i) right.Set(i, __uint_as_float(y[i / 2 % 2][i / 4 * 2 + i % 2]));
        MultiplyAddSplit<kSwapped>(sum.at + row / 2, left, right);
      }
    }
  }
}

// sum += weights (kDepth rows of b, from `first_dim`), with the weights rounded to A.
template <class A, int kColumns, int kDepth, class B, int kDims>
__device__ void AddWeightedRows(Fragment<kColumns>& sum, const Fragment<kDepth>& weights,
                                Rows<B, kDims> b, int first_dim = 0) {
  // The offset is a multiple of 128 bytes, so it does not change the swizzle.
  b.memory += first_dim * sizeof(B);
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
    const auto left = LeftOperandOf<A>(weights.at + row / 2);
#pragma unroll
    for (int dim = 0; dim < kColumns; dim += 16) {
      if constexpr (kIsHalf<B>) {
        uint32_t y[4];
        LoadMatricesTransposed(y, b.At(Lane() % 16, Lane() / 16 * 16)(row, dim));
        MultiplyAddPairs<B>(sum.at + dim / 2, left, y);
      } else {
        Split<8> right;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const auto lane_address = b.At(FirstFragmentColumn() + i % 2, FragmentRow(0) * sizeof(B));
          right.Set(i, LoadShared(lane_address(row + i / 2 % 2 * 8, dim + i / 4 * 8)));
        }
        MultiplyAddSplit(sum.at + dim / 2, left, right);
      }
    }
  }
}

}  // namespace jaxops
