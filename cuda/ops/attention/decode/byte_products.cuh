// The two matmuls of split-KV decoding on 8-bit keys and values. NVRTC can compile this header.
//
// The bytes stay as they are in shared memory, and are widened to float16 in registers. A lane gets
// four adjacent bytes from ldmatrix, so within each 16 dimensions, dimension 4 t + j is column
// 2 t + j / 2 + 8 (j % 2) of the fragments. The scales multiply the scores and the weights, which
// are far fewer than the elements.
#pragma once

#include "common/gpu/bytes.cuh"
#include "common/gpu/products.cuh"
#include "ops/attention/softmax.cuh"

namespace jaxops::attention {

template <class Query>
using ByteOperand = typename Conditional<kIsHalf<Query>, Fp16, float>::Type;

// T is a ByteOperand. Each query and its weights are counted in units that keep them within the
// range of float16.
template <class T, int kDims, int kKeys>
class ByteProducts {
 public:
  using Tile = Rows<Byte, kDims>;

  __device__ explicit ByteProducts(bool is_scaled) {
    sum_units_.ForEach([&](float& unit, int, int) { unit = is_scaled ? 0 : 1; });
  }

  // Lane i holds the address of query i, or null. Each has `dims` elements left.
  __device__ void FetchQueries(Rows<T, kDims> to, const char* lane_head, FloatType type, int dims) {
    constexpr int kLaneGroups = kWarp / kFetchLanes, kCount = kDims / kFetchLanes;
#pragma unroll 1
    for (int base = 0; base < kFragmentRows; base += kLaneGroups) {
      const int row = base + Lane() / kFetchLanes, first = Lane() % kFetchLanes * kCount;
      const char* head = AddressInLane(lane_head, row);
      float values[kCount], largest = 0;
      WithElements(type, head, [&](auto* elements) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          values[i] = head && first + i < dims ? Widen(elements[first + i]) : 0;
      });
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
      const float unit = UnitBelow(GroupMax(largest, kFetchLanes), 14);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int column = first + i / 16 * 16 + i % 16 / 4 * 2 + i % 4 / 2 + i % 2 * 8;
        *reinterpret_cast<T*>(to.memory + row * to.kBytes + Swizzle(row, column * sizeof(T))) =
            RoundTo<T>(values[i] * Inverse(unit));
      }
      const float own = __shfl_sync(kAllLanes, unit, FragmentRow(0) % kLaneGroups * kFetchLanes);
      if (FragmentRow(0) / kLaneGroups * kLaneGroups == base) query_units_[0] = own;
      if (FragmentRow(1) / kLaneGroups * kLaneGroups == base) query_units_[1] = own;
    }
  }

  // `scales` has one for each key, or is null.
  __device__ void Score(Fragment<kKeys>& scores, Rows<T, kDims> queries, Tile keys, ByteType type,
                        int dims, const float* scales) const {
    const auto in_keys = keys.At(Lane() / 8 % 2 * 8 + Lane() % 8, Lane() / 16 * 16);
    WithByteType(type, [&](auto as) {
#pragma unroll
      for (int dim = 0; dim < kDims; dim += 32) {
        if (dim > 0 && dim % 64 == 0 && dim >= dims) break;
        const decltype(LoadLeftOperand(queries, 0)) left[] = {LoadLeftOperand(queries, dim),
                                                              LoadLeftOperand(queries, dim + 16)};
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          uint32_t bytes[4];
          LoadMatrices(bytes, in_keys(key, dim));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto upper = as.EvenAndOdd(bytes[2 * half]),
                       lower = as.EvenAndOdd(bytes[2 * half + 1]);
            MultiplyAddPairs<Fp16>(scores.at + key / 2, left[half],
                                   {upper.at[0], upper.at[1], lower.at[0], lower.at[1]});
          }
        }
      }
    });
    scores.ForEach([&](float& score, int thread_row, int) { score *= query_units_[thread_row]; });
    if (scales)
      scores.ForEach([&](float& score, int, int column) { score *= OfColumn(scales, column); });
  }

  // This also does the softmax's rescaling.
  __device__ void AddValues(Fragment<kDims>& sums, Fragment<kKeys>& weights,
                            const OnlineSoftmax<T>& softmax, Tile values, ByteType type, int dims,
                            const float* scales) {
    if (scales) {
      softmax.Rescale(sum_units_);
      ScaleWeights(sums, weights, scales);
    } else {
      softmax.Rescale(sums);
    }
    decltype(LeftOperandOf<T>(weights.at)) left[kKeys / 16];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) left[i] = LeftOperandOf<T>(weights.at + 8 * i);
    const auto in_values = values.At(Lane() % 16, Lane() / 16 * 16);
    WithByteType(type, [&](auto as) {
#pragma unroll
      for (int dim = 0; dim < kDims; dim += 32) {
        if (dim > 0 && dim % 64 == 0 && dim >= dims) break;
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          uint32_t bytes[4];
          LoadMatricesTransposed(bytes, in_values(key, dim));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto upper = as.EvenAndOdd(bytes[2 * half]),
                       lower = as.EvenAndOdd(bytes[2 * half + 1]);
            MultiplyAddPairs<Fp16>(sums.at + dim / 2 + 8 * half, left[key / 16],
                                   {upper.at[0], lower.at[0], upper.at[1], lower.at[1]});
          }
        }
      }
    });
  }

  // Writes the first `count` dimensions of a row of sums, a multiple of 4.
  __device__ void Store(const Fragment<kDims>& sums, int thread_row, float* to, int count) const {
    const float unit = sum_units_.at[2 * thread_row];
#pragma unroll
    for (int dim = 0; dim < kDims; dim += 16) {
      const float* at = sums.at + dim / 2 + 2 * thread_row;
      if (const int first = dim + 2 * FirstFragmentColumn(); first < count) {
        *reinterpret_cast<float4*>(to + first) = {at[0] * unit, at[4] * unit, at[1] * unit,
                                                  at[5] * unit};
      }
    }
  }

 private:
  // The power of two that leaves `magnitude` below 2^(bits + 1) when divided by it.
  __device__ static float UnitBelow(float magnitude, int bits) {
    return __int_as_float(Max((__float_as_int(magnitude) >> 23) - bits, 1) << 23);
  }
  __device__ static float Inverse(float power) {
    return __int_as_float((254 << 23) - __float_as_int(power));
  }

  // A query's unit follows the largest product of a weight and a scale so far.
  __device__ void ScaleWeights(Fragment<kDims>& sums, Fragment<kKeys>& weights,
                               const float* scales) {
    constexpr float kLimit = 0x1p15f, kSmallestUnit = 0x1p-126f;
    float largest[2] = {}, factors[2];
    weights.ForEach([&](float& weight, int thread_row, int column) {
      weight *= OfColumn(scales, column);
      largest[thread_row] = fmaxf(largest[thread_row], fabsf(weight));
    });
    const auto unit = [&](int thread_row) -> float& { return sum_units_.at[2 * thread_row]; };
    const auto fits = [&](int i) {
      return largest[i] < kLimit * unit(i) && unit(i) >= kSmallestUnit;
    };
    if (!__all_sync(kAllLanes, fits(0) && fits(1))) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // This leaves room for the products to grow eightfold.
        const float wanted = UnitBelow(GroupMax(largest[i], kQuad), 11);
        factors[i] = unit(i) < wanted ? unit(i) * Inverse(wanted) : 1;
        unit(i) = fmaxf(unit(i), wanted);
      }
      sums.ForEach([&](float& sum, int thread_row, int) { sum *= factors[thread_row]; });
    }
    factors[0] = __fdividef(1, unit(0)), factors[1] = __fdividef(1, unit(1));
    weights.ForEach([&](float& weight, int thread_row, int) { weight *= factors[thread_row]; });
  }

  float query_units_[2] = {};
  Fragment<8> sum_units_;  // Only the first column is used.
};

}  // namespace jaxops::attention
