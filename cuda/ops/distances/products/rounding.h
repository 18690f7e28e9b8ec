// Turns the float64 dot product of two centred rows into their float32 distance, if the error bound
// leaves only one possibility. docs/internals/pairwise-distances.md derives the bound.
#pragma once

#include "ops/distances/metric.h"

namespace jaxops::distances {

// What one row adds to the estimate of a pair's sum, and to the bound on its error.
struct RowTerms {
  double squares;
  float error;
};

struct Rounding {
  Metric metric;
  bool takes_root;  // Under cosine, this gives the hellinger distance.

  JAXOPS_HD double factor() const { return HasCosineEpilogue(metric) ? 0.5 : 1; }

  // `squares` is the sum of the squares of the centred row.
  JAXOPS_HD RowTerms TermsOf(double squares, double scale, int64_t dims) const {
    if (scale == 0) return {kNaN<double>, 0};  // Under cosine, a zero row is a special case.
    // The floor covers underflow in float32, and kParallelNoise. Rows at the centre have no error,
    // so a row that makes up most of the data is settled with its copies.
    const double error = squares == 0 ? 0 : squares * ((4 * dims + 64) * 0x1p-53) + 0x1p-100;
    return {factor() * squares, static_cast<float>(factor() * error)};
  }

  // The distance, or NaN if it is unsettled. kTakesRoot must equal takes_root.
  template <bool kTakesRoot>
  JAXOPS_HD float Settle(double product, RowTerms x, RowTerms y) const {
    const double sum = (x.squares + y.squares) - 2 * factor() * product;
    // The distance is guess + slope * residual. For a root, that is one Newton step.
    const float rounded = sum;
    const float inverse = kTakesRoot ? InverseRoot(rounded + 0x1p-126f) : 1;
    const float guess = rounded * inverse, slope = kTakesRoot ? inverse / 2 : 1;
    const float residual = sum - (kTakesRoot ? double{guess} * guess : guess);
    const float error = x.error + y.error + std::abs(rounded) * 0x1p-40f;
    const float low = guess + slope * (residual - error), high = guess + slope * (residual + error);
    return low == high ? low : kNaN<float>;
  }

  // The distance for a sum of direct differences, or of products under dot.
  JAXOPS_HD float Finished(double sum, double x_scale, double y_scale) const {
    const double distance = Finish(metric, sum, x_scale, y_scale);
    return takes_root && !TakesSqrt(metric) ? std::sqrt(distance) : distance;
  }

 private:
  // Its relative error is at most 2^-22.
  JAXOPS_HD static float InverseRoot(float x) {
#ifdef __CUDA_ARCH__
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
#else
    return 1 / std::sqrt(x);
#endif
  }
};

}  // namespace jaxops::distances
