// How far the scores of rounded rows can mislead. docs/internals/kmeans.md derives the formulas.
//
// The score of a row x and a centre c is |c|^2 / 2 - x . c, after both were centred, scaled and
// rounded to 16 bits. It orders the centres as their distances do.
#pragma once

#include "common/atomics.h"

namespace jaxops::kmeans {

// Values are clipped to this before they are rounded. It is the largest float16.
inline constexpr float kLimit = 65504;

// What rounding made of one row.
struct alignas(8) Lengths {
  float rounded;   // NaN for a row or a centre that takes no part.
  float residual;  // At least the length of what rounding changed.

  // From sums of squares in float32. The centring has a rounding error of its own.
  JAXOPS_HD static Lengths Of(float rounded_squares, float residual_squares, float gamma) {
    const float rounded = std::sqrt(rounded_squares);
    return {rounded, std::sqrt(residual_squares) * (1 + gamma) + 0x1p-21f * rounded};
  }

  JAXOPS_HD bool takes_part() const { return rounded == rounded; }
};

struct ErrorModel {
  float gamma;  // Relative to |x| |c|: the error of a float32 dot product, and of what follows it.
  float floor;  // More than a row can lose to underflow.

  static ErrorModel Of(int64_t dims) {
    return {1.25f * (RoundUp(dims, 16) + 32) * 0x1p-23f, std::sqrt(1.f * dims) * 0x1p-24f};
  }
};

// Maxima over all centres, which start as zeros. Floats that are not negative compare as their
// bits do.
class CentreExtremes {
 public:
  JAXOPS_HD void Add(Lengths centre, ErrorModel model) {
    if (!centre.takes_part()) return;
    const float excess = centre.residual - model.floor;
    AtomicMax(longest_, BitCast<uint32_t>(centre.rounded));
    AtomicMax(shortest_, ~BitCast<uint32_t>(centre.rounded));
    if (excess > 0) AtomicMax(roundoff_, BitCast<uint32_t>(excess / centre.rounded));
  }

  JAXOPS_HD float longest() const { return BitCast<float>(longest_); }
  JAXOPS_HD float shortest() const { return BitCast<float>(~shortest_); }
  JAXOPS_HD float roundoff() const { return BitCast<float>(roundoff_); }

 private:
  uint32_t longest_, shortest_, roundoff_;
};

// A centre cannot be the nearest to a row if its score exceeds the lowest by more than a margin.
class Margins {
 public:
  JAXOPS_HD Margins(Lengths row, CentreExtremes centres, ErrorModel model)
      : length_(row.rounded), moved_(row.residual + model.floor), gamma_(model.gamma) {
    farthest_ = length_ + centres.shortest() + 2 * (moved_ + model.floor);
    reach_ = 1.25f * (length_ + farthest_);
    is_bounded_ = reach_ < kLimit / 2 && gamma_ < 1 / 16.f && centres.roundoff() < 1 / 64.f;
    longest_ = Min(centres.longest(), reach_);
    centre_moved_ = centres.roundoff() * longest_ + model.floor;
  }

  // If not, the row or its nearest centre may have been clipped, and no centre is ruled out.
  JAXOPS_HD bool is_bounded() const { return is_bounded_; }

  // It holds for any lowest score.
  JAXOPS_HD float widest() const { return Within(farthest_ * (1 + gamma_)); }

  JAXOPS_HD float after(float lowest) const { return Within(RoundedDistance(lowest, 1)); }

  // An upper bound on the true distance of the nearest centre, given the score of any centre.
  float AtMost(float score) const {
    return (Min(RoundedDistance(score, 1), farthest_) + moved_ + centre_moved_) * (1 + gamma_);
  }

  // A lower bound on the true distance of a centre that has at least this score.
  float AtLeast(float score) const {
    const float beyond_reach = 0.9f * reach_ - length_;
    return Min(RoundedDistance(score, -1), beyond_reach) * (1 - gamma_) - moved_ - centre_moved_;
  }

 private:
  // Errs upwards if `side` is 1, and downwards if it is -1.
  JAXOPS_HD float RoundedDistance(float score, float side) const {
    const float squares =
        2 * (score + side * ScoreError(longest_)) + length_ * length_ * (1 + side * gamma_);
    return std::sqrt(Max(squares, 0.f));
  }

  JAXOPS_HD float ScoreError(float centre) const {
    return gamma_ * centre * (length_ + centre / 2) + 0x1p-100f;
  }

  // The margin if a rounded centre lies within `distance` of the rounded row.
  JAXOPS_HD float Within(float distance) const {
    const float far = distance + 3 * (moved_ + centre_moved_),
                centre = Min(longest_, length_ + far);
    const float error =
        moved_ * Min(far, centre + centre_moved_) + centre_moved_ * far + ScoreError(centre);
    return 2.01f * (1 + gamma_) * error;
  }

  // No centre whose length exceeds reach_ can be the nearest, or have the lowest score.
  float length_, moved_, gamma_, farthest_, reach_, longest_, centre_moved_;
  bool is_bounded_;
};

}  // namespace jaxops::kmeans
