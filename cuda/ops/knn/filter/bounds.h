// Rounds rows for the filter, and bounds the error of that rounding and of the dot product.
// docs/internals/exact-knn.md derives the formulas, with the same names.
#pragma once

#include "ops/knn/filter/filter.h"
#include "ops/knn/filter/grid.h"

namespace jaxops::knn {

static_assert(
    TraitImplies(&MetricTraits::filter, {TermKind::kSquaredDifference, TermKind::kProduct},
                 {Epilogue::kIdentity, Epilogue::kSqrt, Epilogue::kCosine, Epilogue::kNegate}),
    "the filter has no error bounds for this metric");

// Rows become (row - centre) * scale. The choice affects the speed, never the answer.
struct Centring {
  const double* centre;  // (batch, dims)
  const double* scale;   // (batch), each a power of two.
};

// The length of every query under dot, where scaling a query does not change its ranking.
inline constexpr double kDotQueryLength = 256;

// More than a sum of float32 products can lose to underflow.
inline constexpr double kUnderflow = 0x1p-100;

struct ErrorModel {
  double gamma;     // Relative to |q| * |x|: the error of a dot product and the additions after it.
  double epsilon;   // Trades an error relative to the distance against one from rounding the rows.
  double roundoff;  // Of one element, relative.
  double tie;       // Distances near zero that differ by this little can round to the same.

  template <class T, Platform kPlatform>
  static ErrorModel Of(Metric metric, int64_t dims) {
    const double single = TakesSqrt(metric) ? 0x1p-274 : 0x1p-147;
    const double subnormal = sizeof(T) == 4 ? single : (dims + 1) * 0x1p-1022;
    return {.gamma = (RoundUp(dims, 16) + 32) * 0x1p-23,
            .epsilon = Clamp(0.125 / dims, 0x1p-10, 0x1p-4),
            .roundoff = Format<kPlatform>::kRoundoff * 1.01,
            .tie = HasCosineEpilogue(metric) ? 2 * distances::kParallelNoise : subnormal};
  }

  JAXOPS_HD double slack_factor(Metric metric) const {
    return SumsProducts(metric) ? 1.0 : (1 + epsilon) * (1 + epsilon) * (1 + 0x1p-20);
  }
};

// Sums over the dimensions of one row.
struct RowSums {
  double rounded = 0;   // Squares of the rounded row.
  double residual = 0;  // Squares of what rounding changed.
  double clipped = 0;   // What was clipped to the format's range; NaN if the row is not finite.
  double offset = 0;    // Squares of the scaled centre.
};

// A row's terms in the bounds of filter.h.
struct RowBounds {
  static constexpr double kUnbounded = 0x1p120;  // Beyond every score, yet finite in float32.

  double bias, width, margin;

  // As a data row it always passes, and as a query it rules nothing out.
  JAXOPS_HD static RowBounds Unbounded() {
    return {-kUnbounded, kInfinity<double>, kInfinity<double>};
  }

  // `scale` is that of the centring, and `row_scale` that of the row's Point.
  JAXOPS_HD static RowBounds Of(const ErrorModel& model, Metric metric, const RowSums& sums,
                                double scale, double row_scale, TieBreak tie) {
    return SumsProducts(metric) ? OfDot(model, sums, scale, row_scale, tie)
                                : OfL2(model, metric, sums, scale, row_scale == 0, tie);
  }

 private:
  // Clipping never moves rows further apart, so `low` stays valid and only `high` is lost. Under
  // cosine, a zero row is the unit vector of one more dimension.
  JAXOPS_HD static RowBounds OfL2(const ErrorModel& model, Metric metric, const RowSums& sums,
                                  double scale, bool zero, TieBreak tie) {
    const double slack_factor = model.slack_factor(metric);
    const double half_norm = (sums.rounded + (zero ? scale * scale : 0)) / 2;
    const double error = model.gamma * (half_norm + tie.step / 2) +
                         (1 + 1 / model.epsilon) * sums.residual + kUnderflow;
    if (!(half_norm + error < kUnbounded)) return Unbounded();
    const double bias = half_norm + tie.bias / 2 - error;
    if (sums.clipped > 0) return {bias, kInfinity<double>, kInfinity<double>};
    const double margin =
        (slack_factor - 1) * half_norm + (slack_factor + 1) * error + 2 * model.tie * scale * scale;
    return {bias, 2 * error, zero ? kInfinity<double> : margin};
  }

  JAXOPS_HD static RowBounds OfDot(const ErrorModel& model, const RowSums& sums, double scale,
                                   double row_scale, TieBreak tie) {
    const double relative = model.roundoff + 2 * model.gamma;
    const double moved = (std::sqrt(sums.residual) + sums.clipped) * (1 + model.gamma);
    const double error =
        kDotQueryLength * (moved + relative * std::sqrt(sums.rounded) + model.gamma * tie.step) +
        kUnderflow;
    const double ties = 0x1p-21 * std::sqrt(sums.offset) + model.tie * scale * row_scale;
    const double margin = row_scale == 0 ? kInfinity<double> : kDotQueryLength * ties;
    if (!(error < kUnbounded)) return {-kUnbounded, kInfinity<double>, margin};
    return {kDotQueryLength * tie.bias - error, 2 * error, margin};
  }
};

enum Role : unsigned { kData = 1, kQueries = 2 };

// Starts a position of `out` afresh. `roles` are those in which its row is active.
template <Platform kPlatform>
JAXOPS_HD void SetBounds(const Filter<kPlatform>& filter, const RoundedRows<kPlatform>& out,
                         int64_t position, bool has_queries, unsigned roles, RowBounds bounds) {
  out.widths[position] = bounds.width;
  out.states[position] = {roles & kData ? static_cast<float>(bounds.bias) : kInfinity<float>,
                          roles & kQueries ? kLargest<float> : -kInfinity<float>};
  if (!has_queries) return;
  filter.margins[position] = bounds.margin * (1 + 0x1p-22);
  filter.counts[position] = filter.tightened_counts[position] = 0;
  if (filter.tied_thresholds) filter.tied_thresholds[position] = kNaN<float>;
  if (roles & kQueries && !(bounds.margin < RowBounds::kUnbounded)) filter.MarkForScan(position);
}

// The arithmetic that rounds one operand of the GEMM. The kernels only divide the work.
template <class T, Platform kPlatform>
struct Rounding {
  Filter<kPlatform> filter;
  RoundedRows<kPlatform> out;
  distances::RowsFor<T> points;
  Mask mask;
  Shuffle shuffle;
  Centring centring;
  ValueGrid grid;
  ErrorModel model;
  Metric metric;
  unsigned roles;
  const int32_t* grouped = nullptr;  // The row at each position, instead of the shuffle.

  struct Source {
    decltype(points[0]) point;
    double scale;
    int32_t row_index;
    bool is_active;
  };

  JAXOPS_HD bool dot_queries() const { return SumsProducts(metric) && roles == kQueries; }

  JAXOPS_HD bool is_idle() const {
    return !filter.condition.holds() || (grouped && !filter.pruning.is_on());
  }

  JAXOPS_HD Source source(int64_t position) const {
    const bool is_shuffled = !grouped && position < RoundUp(points.count, kTileRows);
    const int32_t row = is_shuffled ? int32_t(shuffle(position)) : grouped ? grouped[position] : -1;
    const int32_t row_index = row < points.count ? row : -1;
    if (row_index >= 0 && mask[row]) return {points[row], *centring.scale, row, true};
    Source inactive{points[0], 1, row_index, false};
    inactive.point.scale = 1;
    return inactive;
  }

  // Returns round(value), where `round` gives a number that the format holds exactly. Padding has a
  // `raw` and a `centre` of 0.
  template <class Round>
  JAXOPS_HD float Element(const Source& source, double raw, double centre, RowSums& sums,
                          Round round) const {
    const double value = dot_queries() ? raw * kDotQueryLength : (raw - centre) * source.scale;
    const double limited = Clamp(value, -Format<kPlatform>::kLimit, Format<kPlatform>::kLimit);
    const float rounded = round(limited);
    sums.rounded += double{rounded} * rounded;
    sums.residual += (limited - rounded) * (limited - rounded);
    sums.clipped += std::abs(value - limited) + raw * 0;
    if (dot_queries()) sums.offset += centre * source.scale * (centre * source.scale);
    return rounded;
  }

  JAXOPS_HD void Finish(int64_t position, const Source& source, const RowSums& sums) const {
    const bool active = source.is_active && !std::isnan(sums.clipped);
    const int64_t index = active && roles & kData ? source.row_index : 0;
    const TieBreak tie = SumsProducts(metric) ? grid.OfDot(index, points.count, source.scale)
                                              : grid.Of(index, points.count, source.scale, 2);
    out.row_indices[position] = source.row_index;
    out.half_norms[position] = sums.rounded / 2 * (1 + 0x1p-22) + kUnderflow;
    SetBounds(filter, out, position, roles & kQueries, active ? roles : 0,
              RowBounds::Of(model, metric, sums, source.scale, source.point.scale, tie));
  }
};

template <class T>
void RoundRows(const Cpu&, const Rounding<T, Platform::kCpu>& rounding);
template <class T>
void RoundRows(const Gpu&, const Rounding<T, Platform::kGpu>& rounding);

}  // namespace jaxops::knn
