// What all methods of farthest point sampling share.
//
// A row's *score* is its squared distance to the nearest sample so far. Each step samples the row
// with the highest score, and lowers the other rows' scores. Every method and device adds the
// squares in the same order, so all give the same samples.
#pragma once

#include "ops/knn/farthest/codes.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::knn {

// The score of a row that is excluded or already sampled.
inline constexpr double kUnavailable = -1;

// Up to this many squares are added in order. Column j of a wider row goes into partial sum
// j % kNarrowDims, and a butterfly adds those.
inline constexpr int kNarrowDims = 8;

// Point clouds get their own instances of the kernels for narrow rows.
inline constexpr int kPointCloudDims = 3;

JAXOPS_HD inline double AddSquare(double sum, double difference) {
#ifdef __CUDA_ARCH__
  return __dadd_rn(sum, __dmul_rn(difference, difference));
#else
  return sum + difference * difference;  // The host compiles with -ffp-contract=off.
#endif
}

// The squares of the differences in every kStride-th column, added in order.
template <int kStride, class T>
JAXOPS_HD double SumOfSquares(const T* x, const T* y, int64_t dims) {
  double sum = 0;
  JAXOPS_UNROLL_BY(8)
  for (int64_t j = 0; j < dims; j += kStride) sum = AddSquare(sum, double{x[j]} - double{y[j]});
  return sum;
}

struct Scored {
  double score = kUnavailable;
  int32_t row = -1;

  JAXOPS_HD int32_t row_if_available() const { return score < 0 ? -1 : row; }

  JAXOPS_HD bool LosesTo(Scored other) const {
    return (other.score > score) | ((other.score == score) & (other.row < row));
  }

  JAXOPS_HD void Consider(Scored other) {
    if (LosesTo(other)) *this = other;
  }
};

#ifdef __CUDACC__
__device__ inline float AddFloat32Square(float sum, float difference) {
  return fmaf(difference, difference, sum);
}

// The *screen*: a row whose float32 sum of squared differences is not at most this keeps its score.
// No term cancels, so that sum is off by at most dims + 2 roundoffs in any order, plus underflow.
__device__ inline float ScreenLimit(double score, float dims) {
  return fmaf(static_cast<float>(score), 1 + (dims + 8) * 0x1p-23f, (dims + 1) * 0x1p-126f);
}

// The best of the lanes' rows. Scores order like their bits, since only one is negative.
__device__ inline Scored WarpBest(Scored own) {
  const int high = __reduce_max_sync(~0u, __double2hiint(own.score));
  const bool ties = __double2hiint(own.score) == high;
  const unsigned own_low = __double2loint(own.score);
  const unsigned low = __reduce_max_sync(~0u, ties ? own_low : 0u);
  return {__hiloint2double(high, low),
          __reduce_min_sync(~0u, ties && own_low == low ? own.row : kLargest<int32_t>)};
}
#endif

template <class T>
struct Sampling {
  Points<T> data;
  Mask mask;
  Batched<const int32_t> start;
  int64_t batch, count;
  double* scores;    // (batch, padded_rows()): by row in a scan, and by position in a tree.
  int32_t* indices;  // (batch, count), filled with -1 beforehand.
  RowCodes codes;    // Only a scan of wide rows may have them.

  JAXOPS_HD int64_t padded_rows() const { return RoundUp(data.count, kFanOut); }
  JAXOPS_HD int32_t steps() const { return Min(count, data.count); }

  JAXOPS_HD Sampling from(int64_t element) const {
    return {data.from(element),
            mask.from(element),
            {start[element], start.stride},
            1,
            count,
            scores + element * padded_rows(),
            indices + element * count,
            codes.from(element)};
  }

  JAXOPS_HD const T* row(int64_t index) const { return data.values + index * data.dims; }

  // The start outranks the other rows. If it is out of range, there is nothing to sample.
  JAXOPS_HD double InitialScore(int64_t index, bool is_usable) const {
    const int32_t first = *start.data;
    if (!is_usable || first < 0 || first >= data.count) return kUnavailable;
    return index == first ? kInfinity<double> : kLargest<double>;
  }
};

// A NaN distance, which only an excluded row has, leaves the score as it is.
JAXOPS_HD inline double Lowered(double score, double squared_distance, bool is_the_sample) {
  return is_the_sample ? kUnavailable : Min(score, squared_distance);
}

}  // namespace jaxops::knn
