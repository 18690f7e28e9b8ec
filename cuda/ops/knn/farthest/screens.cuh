// Cheap proofs that a sample leaves the score of a wide row as it is: first from the int8 codes,
// and then from a float32 sum. A group of kNarrowDims lanes shares a row.
#pragma once

#include "common/gpu/pack.cuh"
#include "common/gpu/warp.cuh"
#include "ops/knn/farthest/sampling.h"

namespace jaxops::knn {

// Calls visit(x, y) for each of this lane's elements of two rows, and for some zeros. It issues
// kLoads loads of `row` before it uses any.
template <int kSize, int kLoads, class T, class Visit>
__device__ void ForEachOfLane(const T* row, const T* sample, int64_t count, Visit visit) {
  constexpr int kStep = kNarrowDims * kSize;
  using Elements = Pack<T, kSize>;
#pragma unroll 1
  for (int64_t first = Lane() % kNarrowDims * kSize; first < count; first += kLoads * kStep) {
    const int left = Min<int64_t>(count - first, kLoads * kStep);
    Elements loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      loaded[i] = Elements::LoadOrZeros(row + first + i * kStep, i * kStep < left);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Elements other = Elements::LoadOrZeros(sample + first + i * kStep, i * kStep < left);
#pragma unroll
      for (int j = 0; j < kSize; ++j) visit(loaded[i][j], other[j]);
    }
  }
}

__device__ inline bool PassesCodes(const RowCodes& codes, int64_t row, int32_t sample, double score,
                                   unsigned group) {
  const auto words = [&](int64_t i) { return reinterpret_cast<const uint32_t*>(codes.of(i)); };
  const CodeTerms own = codes.terms[row], other = codes.terms[sample];
  int32_t product = 0;
  ForEachOfLane<kFullPack<uint32_t>, 4>(
      words(row), words(sample), codes.stride / sizeof(uint32_t),
      [&](int32_t x, int32_t y) { product = __dp4a(x, y, product); });
  return MayBeWithin(score, own, other, GroupSum(product, kNarrowDims, group));
}

__device__ inline bool PassesFloat32(const float* row, const float* sample, int64_t dims,
                                     double score, unsigned group) {
  constexpr int kSize = kFullPack<float>;
  float sum = 0;
  const auto add = [&](float x, float y) { sum = AddFloat32Square(sum, x - y); };
  if (dims % kSize == 0 && Pack<float>::IsAt(row)) {
    ForEachOfLane<kSize, 4>(row, sample, dims, add);
  } else {
    ForEachOfLane<1, 12>(row, sample, dims, add);
  }
  return GroupSum(sum, kNarrowDims, group) <= ScreenLimit(score, dims);
}

// Whether the row needs its float64 distance from the sample. The sample itself does.
template <class T>
__device__ bool MayFall(const Sampling<T>& sampling, int64_t row, int32_t sample, double score,
                        unsigned group) {
  // The score is tested second, so that the codes' loads need not wait for it.
  const RowCodes& codes = sampling.codes;
  if (codes.present() && (!PassesCodes(codes, row, sample, score, group) || score < 0))
    return false;
  if constexpr (kIsSame<T, float>) {
    return PassesFloat32(sampling.row(row), sampling.row(sample), sampling.data.dims, score, group);
  } else {
    return true;
  }
}

}  // namespace jaxops::knn
