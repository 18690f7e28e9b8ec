// The streaming screen, for separate queries in many rows of 8 or 16 bits. The rows are multiplied
// as they are stored, so one pass over them serves a whole tile of queries.
//
// For each query, the pass keeps the two smallest lower bounds of each group of rows. The upper
// bounds of the best rows of the k best groups give a threshold. A group's best row is ranked if
// its lower bound passes, and all its rows are if the second passes too.
#pragma once

#include "ops/knn/screen/screen.h"

namespace jaxops::knn {

struct StreamingPlan {
  static constexpr int kTileRows = 32, kMaxGroupRows = 128, kMaxWidth = 128;
  static constexpr int64_t kMaxNeighbors = 1024;

  int group_rows;  // Row i of group g is i * groups + g, so that similar rows seldom share one.
  int64_t groups;
  int64_t queries;  // In one pass.
  int64_t depth;    // Of a query, padded to whole cache lines of the rows.

  static bool Supports(const SearchShape& shape) {
    return TraitsOf(shape.metric).filter && shape.stored_bytes <= 2 && !shape.is_self_search &&
           shape.dims > 0 && shape.dims <= 1 << 16 && shape.k <= kMaxNeighbors &&
           shape.rows >= 4 * kTileRows * shape.k && shape.rows <= 1 << 30;
  }

  static StreamingPlan Of(const SearchShape& shape) {
    // Two of a query's neighbours share a group about k^2 / (2 groups) times.
    int group_rows = kMaxGroupRows;
    while (group_rows > kTileRows &&
           shape.rows / group_rows <
               Max<int64_t>(shape.k * shape.k, shape.queries > 32 ? 4096 : 1 << 15)) {
      group_rows /= 2;
    }
    const int64_t groups = CeilDiv(shape.rows, group_rows);
    const int64_t bytes =
        Clamp<int64_t>(shape.rows * shape.dims * shape.stored_bytes / 4, 8 << 20, 1 << 29);
    const int64_t fitting =
        Clamp<int64_t>(bytes / (groups * 2 * sizeof(float) * kMaxWidth), 1, 64) * kMaxWidth;
    const int64_t passes = CeilDiv(shape.queries, fitting);
    return {group_rows, groups,
            Min(RoundUp(CeilDiv(shape.queries, passes), kMaxWidth), shape.queries),
            RoundUp(shape.dims, 128 / shape.stored_bytes)};
  }
};

// The lower bounds leave out the query's own terms. They are on minus the dot product under dot, on
// that divided by the row's norm under cosine, and otherwise on half its squared norm plus that.
class StreamingBounds {
 public:
  static constexpr float kExcluded = 0x1p120f, kUnbounded = -kExcluded;

  struct RowTerms {
    float slope, norm, bias;  // With a slope of 0, the bias is the bound.
  };

  struct alignas(8) QueryTerms {
    float unit, error;
  };

  StreamingBounds(Metric metric, int64_t dims)
      : metric_(metric), gamma_((RoundUp(dims, 16) + 32) * 0x1p-23) {}

  // `squares` is summed in float32.
  JAXOPS_HD RowTerms OfRow(float squares, bool is_zero, bool is_active) const {
    if (!is_active || std::isnan(squares)) return {0, 0, kExcluded};
    if (is_zero) return {0, 0, NormalizesRows(metric_) ? kBelowZero : 0};
    if (!IsInRange(squares)) return {0, 0, kUnbounded};
    const float norm = std::sqrt(squares);
    if (NormalizesRows(metric_)) return {1 / norm, 1, 0};
    return {1, norm, SumsProducts(metric_) ? 0 : squares * (0.5f - gamma_ / 2)};
  }

  // The power of two that a query is multiplied by before it is rounded, or 0 if it has no bounds.
  JAXOPS_HD static float QueryScale(double squares) {
    return IsInRange(squares) ? std::ldexp(1.0, 7 - std::ilogb(squares) / 2) : 0;
  }

  // `residual` is the sum of the squares of what rounding changed in the scaled query.
  JAXOPS_HD QueryTerms OfQuery(double squares, double residual) const {
    if (!IsInRange(squares)) return {0, 0};
    const float unit = 1 / QueryScale(squares);
    const double error = std::sqrt(residual) * unit + 1.5 * gamma_ * std::sqrt(squares);
    return {unit, static_cast<float>(error * (1 + gamma_))};
  }

  // The bound, with the row's number within its group in the lowest bits.
  JAXOPS_HD static float Low(float product, RowTerms row, QueryTerms query, int member) {
    const float low = -query.unit * (product * row.slope) + (row.bias - query.error * row.norm);
    return BitCast<float>((BitCast<uint32_t>(row.slope != 0 ? low : row.bias) & ~kMemberBits) |
                          member);
  }

  JAXOPS_HD static int Member(float low) { return BitCast<uint32_t>(low) & kMemberBits; }
  JAXOPS_HD static bool IsBounded(float low) { return std::abs(low) < kExcluded / 2; }

  // The upper bound of a row with this lower bound, and this RowTerms::norm.
  JAXOPS_HD float High(float low, float norm, QueryTerms query) const {
    const float of_norm =
        SumsProducts(metric_) || NormalizesRows(metric_) ? 0 : 1.01f * gamma_ * norm * norm;
    return low + (2.02f * query.error * norm + of_norm + std::abs(low) * 0x1p-14f - 2 * kBelowZero);
  }

  // A row whose lower bound is above this is farther than any row with the upper bound `high`, even
  // after their distances are rounded.
  JAXOPS_HD float Threshold(double squares, float high) const {
    if (!IsFinite(squares)) return -kInfinity<float>;
    if (!IsBounded(high) || (squares != 0 && !IsInRange(squares))) return kExcluded / 2;
    const double left_out = SumsProducts(metric_)     ? 0
                            : NormalizesRows(metric_) ? std::sqrt(squares)
                                                      : squares;
    return high + std::abs(high) * 0x1p-14 + left_out * 0x1p-20;
  }

  // A zero query ties with nearly all rows under dot and cosine. This is the least distance of the
  // rows whose bounds are at least `low`, or -inf where nothing is known.
  JAXOPS_HD float Floor(double squares, float low) const {
    if (squares != 0 || low < kBelowZero / 2) return -kInfinity<float>;
    return NormalizesRows(metric_) ? 1 : 0;
  }

 private:
  static constexpr uint32_t kMemberBits = StreamingPlan::kMaxGroupRows - 1;
  static constexpr float kBelowZero = -0x1p-100f;

  JAXOPS_HD static bool IsInRange(double squares) { return squares > 0x1p-80 && squares < 0x1p80; }
  JAXOPS_HD static bool IsInRange(float squares) { return squares > 0x1p-80f && squares < 0x1p80f; }

  Metric metric_;
  float gamma_;
};

// One pass.
struct Streaming {
  static constexpr int32_t kAnswered = -1;

  ScreenedSearch job;  // Of the pass's queries.
  StreamingPlan plan;
  StreamingBounds bounds;
  void* query_elements;  // (queries, depth): 16 bits each on a GPU, and float32 on a CPU.
  StreamingBounds::QueryTerms* query_terms;
  double* query_squares;
  float* lowest;        // (queries, groups)
  float* second;        // (groups, queries), since it is seldom read.
  float* norms;         // (groups, group_rows): each RowTerms::norm.
  uint32_t* high_keys;  // (queries): the key of an upper bound on the k-th nearest.
  // The GPU divides a query's groups into spans, and merges the best entries of each.
  int spans;
  int32_t* counts;    // (queries): of entries, or kAnswered if sums of differences have done that.
  uint64_t* entries;  // (queries, spans * k)

  JAXOPS_HD int32_t row(int64_t group, int member) const { return member * plan.groups + group; }

  JAXOPS_HD bool is_active(int32_t row) const {
    return row < job.data.count && job.search.data_mask[row];
  }

  JAXOPS_HD float Threshold(int64_t query) const {
    return bounds.Threshold(query_squares[query], top_k::RealOfKey<float>(high_keys[query]));
  }

  // The members of a group that may be within the limit.
  struct Members {
    int begin, end;
  };

  JAXOPS_HD Members Passing(int64_t query, int64_t group, float low, float limit) const {
    if (!(low <= limit)) return {0, 0};
    if (second[group * job.queries.count + query] <= limit) return {0, plan.group_rows};
    return {StreamingBounds::Member(low), StreamingBounds::Member(low) + 1};
  }
};

// Fills all up to `norms`, and clears `high_keys` and `counts`.
void BoundGroups(const Cpu&, const Streaming& pass);
void BoundGroups(const Gpu&, const Streaming& pass);

// Answers the queries.
void RankGroups(const Cpu&, const Streaming& pass);
void RankGroups(const Gpu&, const Streaming& pass);

// The whole search, of one element of the batch.
int64_t StreamingBytes(const Cpu&, const SearchShape& shape);
int64_t StreamingBytes(const Gpu&, const SearchShape& shape);
void SearchStreaming(const Cpu&, const SearchShape& shape, ScreenedSearch job, Arena scratch);
void SearchStreaming(const Gpu&, const SearchShape& shape, ScreenedSearch job, Arena scratch);

}  // namespace jaxops::knn
