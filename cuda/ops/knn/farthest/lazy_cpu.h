// Lazy evaluation of the scores of wide rows. Call it inside WithSimd.
//
// Scores only fall, so one that lacks the latest samples is an upper bound. A row catches up with
// those samples only for as long as it could be the best, and most rows soon never can.
#pragma once

#include <algorithm>

#include "common/cpu/vector.h"
#include "ops/knn/farthest/sampling.h"

namespace jaxops::knn {

template <class T>
class LazyScores {
 public:
  // A row's score accounts for the first seen[row] of the `samples` that there are so far.
  LazyScores(const Sampling<T>& sampling, int32_t* seen, int32_t samples)
      : sampling_(sampling), seen_(seen), samples_(samples) {}

  // The best of the rows [begin, end).
  Scored Best(int64_t begin, int64_t end) {
    constexpr int kTile = 32;
    const double* scores = sampling_.scores;
    // The highest bound goes first, so that the others meet a strong rival in any order of rows.
    int64_t top = begin;
    double highest = kUnavailable;
    for (int64_t first = begin; first < end; first += kTile) {
      const double bound = Highest(first, Min(first + kTile, end));
      if (bound > highest) highest = bound, top = first;
    }
    if (highest < 0) return {};
    Offer(std::find(scores + top, scores + end, highest) - scores);
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t last = Min(first + kTile, end);
      if (Highest(first, last) < best_.score) continue;
      for (int64_t row = first; row < last; ++row) Offer(row);
    }
    return best_;
  }

 private:
  double Highest(int64_t begin, int64_t end) const {
    // Scores order like their bits, and a maximum of integers vectorizes.
    int64_t highest = BitCast<int64_t>(kUnavailable);
    for (int64_t row = begin; row < end; ++row)
      highest = Max(highest, BitCast<int64_t>(sampling_.scores[row]));
    return BitCast<double>(highest);
  }

  void Offer(int32_t row) {
    while (best_.LosesTo({sampling_.scores[row], row})) {
      const int32_t missing = samples_ - seen_[row];
      if (missing == 0) {
        best_ = {sampling_.scores[row], row};
      } else if (sampling_.codes.present()) {
        MayFall(row) ? CatchUp<1>(row) : void(++seen_[row]);
      } else {
        missing >= 3 ? CatchUp<3>(row) : CatchUp<1>(row);
      }
    }
  }

  // Whether the codes allow that the first missing sample lowers the score.
  bool MayFall(int32_t row) const {
    const RowCodes& codes = sampling_.codes;
    const int32_t sample = sampling_.indices[seen_[row]];
    const int8_t *x = codes.of(row), *y = codes.of(sample);
    int32_t product = 0;
    for (int64_t j = 0; j < codes.stride; ++j) product += x[j] * y[j];
    return MayBeWithin(sampling_.scores[row], codes.terms[row], codes.terms[sample], product);
  }

  // The additions for kCount samples overlap, and they share the row's conversion.
  template <int kCount>
  void CatchUp(int32_t row) {
    const int64_t dims = sampling_.data.dims;
    const T *own = sampling_.row(row), *samples[kCount];
    for (const T*& sample : samples) sample = sampling_.row(sampling_.indices[seen_[row]++]);
    double parts[kCount][kNarrowDims] = {};
    const auto add = [&](int64_t first, int count) {
#pragma omp simd
      for (int j = 0; j < count; ++j) {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i)
          parts[i][j] =
              AddSquare(parts[i][j], double{own[first + j]} - double{samples[i][first + j]});
      }
    };
    const int64_t whole = dims / kNarrowDims * kNarrowDims;
    for (int64_t j = 0; j < whole; j += kNarrowDims) add(j, kNarrowDims);
    add(whole, dims - whole);
    constexpr int kBytes = sizeof parts[0];
    for (const auto& part : parts) {
      const double sum =
          SumOfLanes<double, kBytes>(*reinterpret_cast<const Simd<double, kBytes>*>(part));
      sampling_.scores[row] = Lowered(sampling_.scores[row], sum, false);
    }
  }

  const Sampling<T>& sampling_;
  int32_t* const seen_;
  const int32_t samples_;
  Scored best_;
};

}  // namespace jaxops::knn
