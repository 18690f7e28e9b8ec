// The screen for few rows, with any number of queries and any batch. The rows are rounded once, and
// each tile of queries as it is used. A query's threshold is the k-th smallest of the minima of
// disjoint subsets of its upper bounds. The rows whose lower bounds pass it are ranked exactly.
#pragma once

#include "ops/knn/filter/bounds.h"
#include "ops/knn/screen/screen.h"

namespace jaxops::knn {

struct FewRowsPlan {
  static constexpr int64_t kMaxRows = 1 << 14, kMaxNeighbors = 128;
  // A GPU's thread sees this many rows of a tile, and folds its subsets into at most kMaxSubsets.
  static constexpr int kThreadRows = 32, kMaxSubsetsPerTile = 8, kMaxSubsets = 64;
  static constexpr int kMaxNarrowK = 40;  // Up to here, half as many subsets are enough.
  static constexpr int kMaxBlocks = 288;  // Two for each multiprocessor of the largest Hopper.

  int64_t query_tiles, data_tiles;
  int k;                 // The rows that must lie within a threshold, the query's own included.
  int subsets_per_tile;  // For each thread of a quad.

  static int64_t RowsWithin(const SearchShape& shape) {
    return shape.k + (shape.self == Self::kLeftOut);
  }

  static bool Supports(const SearchShape& shape) {
    const int64_t k = RowsWithin(shape);
    return TraitsOf(shape.metric).filter && shape.real_bytes == sizeof(float) && shape.dims > 0 &&
           shape.dims <= 1 << 16 && shape.rows <= kMaxRows && k <= kMaxNeighbors &&
           shape.rows >= (k == 1 ? 1 : 6 * k) && shape.batch * shape.queries <= 1 << 30;
  }

  static FewRowsPlan Of(const SearchShape& shape) {
    FewRowsPlan plan{CeilDiv(shape.queries, kTileRows), CeilDiv(shape.rows, kTileRows),
                     static_cast<int>(RowsWithin(shape)), 1};
    // With k of g subsets, about g ln(g / (g - k)) rows pass.
    const int wanted = plan.k <= kMaxNarrowK ? kMaxSubsets / 2 : kMaxSubsets;
    while (plan.subsets_per_tile < kMaxSubsetsPerTile && plan.subsets() < wanted) {
      plan.subsets_per_tile *= 2;
    }
    return plan;
  }

  JAXOPS_HD int subsets() const { return data_tiles * subsets_per_tile; }
  JAXOPS_HD bool folds_widely() const { return k > kMaxNarrowK && subsets() > kMaxSubsets / 2; }
  JAXOPS_HD int64_t positions() const { return data_tiles * kTileRows; }
};

// As RowSums, in float32.
struct QuickSums {
  float rounded = 0, residual = 0;

  // The residual becomes NaN if the raw value is not finite.
  JAXOPS_HD void Add(float raw, float value, float as_rounded) {
    residual += raw * 0;
    rounded += as_rounded * as_rounded, residual += (value - as_rounded) * (value - as_rounded);
  }
};

template <Platform kPlatform>
struct FewRows {
  using F = Format<kPlatform>;

  ScreenedSearch job;  // Under dot, its queries have scales too.
  FewRowsPlan plan;
  Shuffle shuffle;
  const double* scales;  // (batch), of the centring.
  float* centres;        // (batch, depth)
  ErrorModel model;
  int64_t depth;
  // These four have the positions of one element of the batch after those of another.
  typename F::Element* elements;
  float *low_biases, *high_biases;
  int32_t* row_indices;  // -1 for a row that may not be returned.

  // The GPU's scratch. A block has a tile of rounded queries, and its threads' minima.
  typename F::Element* query_elements = nullptr;
  Vector<float, 4>* minima = nullptr;
  uint32_t* passing = nullptr;  // (batch, queries, positions / 32), in the order of `row_indices`.
  int32_t* first_tiles = nullptr;  // (batch, queries): at k = 1, the bits before it are outdated.

  JAXOPS_HD int64_t first_position(int64_t element) const { return element * plan.positions(); }
  JAXOPS_HD RoundedRows<kPlatform> tiles_at(typename F::Element* first) const {
    return {0, depth, first, nullptr, nullptr, nullptr, nullptr};
  }

  JAXOPS_HD float Threshold(float kth_high, float margin) const {
    return ThresholdFor(model.slack_factor(job.search.metric), kth_high, margin);
  }
};

// Rounds the rows of one role in one element of the batch. It follows Rounding, but computes in
// float32, and so widens the bounds by the error of that.
template <Platform kPlatform>
class QuickRounding {
 public:
  struct Source {
    const char* bytes;
    double norm_scale;
    float factor;
    bool is_active;
  };

  JAXOPS_HD QuickRounding(const FewRows<kPlatform>& screen, int64_t element, Role role)
      : model_(screen.model),
        metric_(screen.job.search.metric),
        rows_((role == kData ? screen.job.data : screen.job.queries).from(element)),
        mask_((role == kData ? screen.job.search.data_mask : screen.job.search.query_mask)
                  .from(element)),
        centre_(screen.centres + element * screen.depth),
        scale_(Clamp(screen.scales[element], 0x1p-126, 0x1p126)),
        dot_queries_(SumsProducts(metric_) && role == kQueries),
        is_scaled_(dot_queries_ || NormalizesRows(metric_)) {}

  JAXOPS_HD const StoredRows& rows() const { return rows_; }
  JAXOPS_HD const float* centre() const { return centre_; }

  // An inactive row is read as the first one, so that the loads need no branch.
  JAXOPS_HD Source source(int64_t row) const {
    if (row >= rows_.count || !mask_[row]) return {rows_.bytes, 1, 1, false};
    const double norm_scale = is_scaled_ ? rows_.scales[row] : 1;
    const bool fits = norm_scale >= 0x1p-126 && norm_scale < 0x1p126;
    return {rows_[row].bytes, norm_scale, fits ? static_cast<float>(norm_scale) : 0, true};
  }

  // The value to round. What is clipped to the format's range counts as rounded off.
  JAXOPS_HD float Value(float factor, float raw, float centre) const {
    return std::fma(raw, factor, dot_queries_ ? 0 : -centre) *
           (dot_queries_ ? float{kDotQueryLength} : scale_);
  }

  // A dimension's part of the squared norm of the scaled centre.
  JAXOPS_HD float Offset(float centre) const { return centre * scale_ * (centre * scale_); }

  // The bounds of a row that is masked or not finite have a bias of +inf.
  JAXOPS_HD RowBounds Finish(const Source& source, const QuickSums& sums, float offset) const {
    if (!source.is_active || std::isnan(sums.residual)) return {kInfinity<double>, 0, 0};
    const double widened = 1 + model_.gamma, length = std::sqrt(sums.rounded);
    // Dot products that overflow all tie, which the bounds do not allow for.
    const bool may_overflow =
        dot_queries_
            ? source.factor < 0x1p-63f && source.factor > 0
            : SumsProducts(metric_) &&
                  !(length + std::sqrt(offset) + std::sqrt(sums.residual) < 0x1p63 * scale_);
    if (may_overflow || (source.factor == 0 && source.norm_scale != 0))
      return RowBounds::Unbounded();
    const double moved = std::sqrt(sums.residual) * widened + 0x1p-23 * length +
                         (NormalizesRows(metric_) ? 0x1p-23 * scale_ : 0) + 0x1p-60;
    // Scaling up can magnify a difference that was rounded to a subnormal number.
    const double underflow = NormalizesRows(metric_) ? 0x1p-140 * scale_ : 0;
    const RowSums bounded{sums.rounded, (moved + underflow) * (moved + underflow), 0,
                          offset * widened + kUnderflow};
    return RowBounds::Of(model_, metric_, bounded, scale_, source.norm_scale, {});
  }

 private:
  const ErrorModel model_;
  const Metric metric_;
  const StoredRows rows_;
  const Mask mask_;
  const float* const centre_;
  const float scale_;
  const bool dot_queries_, is_scaled_;
};

// Stores what the screen needs to know of a data row. `listed` is its place in `row_indices`.
template <Platform kPlatform>
JAXOPS_HD void RecordRow(const FewRows<kPlatform>& screen, int64_t position, int64_t listed,
                         int32_t row, RowBounds bounds) {
  screen.low_biases[position] = bounds.bias;
  screen.high_biases[position] = bounds.bias + bounds.width;
  screen.row_indices[listed] = bounds.bias < kInfinity<double> ? row : -1;
}

// Rounds the rows, and then answers the queries.
void ScreenFewRows(const Cpu&, const FewRows<Platform::kCpu>& screen);
void ScreenFewRows(const Gpu&, const FewRows<Platform::kGpu>& screen);

// The last step of ScreenFewRows.
void RankMarkedRows(const Gpu&, const FewRows<Platform::kGpu>& screen);

// The whole search.
int64_t FewRowsBytes(const Cpu&, const SearchShape& shape);
int64_t FewRowsBytes(const Gpu&, const SearchShape& shape);
void SearchFewRows(const Cpu&, const SearchShape& shape, ScreenedSearch job, Arena scratch);
void SearchFewRows(const Gpu&, const SearchShape& shape, ScreenedSearch job, Arena scratch);

}  // namespace jaxops::knn
