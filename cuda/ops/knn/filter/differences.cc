// The bounds of a sum of direct differences. docs/internals/exact-knn.md derives them.
#include "ops/knn/filter/differences.h"

namespace jaxops::knn {
namespace {

static_assert(TraitImplies(&MetricTraits::prefilter,
                           {TermKind::kSquaredDifference, TermKind::kAbsoluteDifference},
                           {Epilogue::kIdentity, Epilogue::kSqrt, Epilogue::kCosine}),
              "there are no bounds on this metric's differences");

using Rows = RoundedRows<Device::kPlatform>;

class DifferenceBounds {
 public:
  DifferenceBounds(const DifferencesJob& job, DeviceFilter& filter)
      : metric_(job.search.metric),
        model_(ErrorModel::Of<float, Device::kPlatform>(metric_, job.data.dims)),
        grid_(job.grid) {
    filter.differences = {job.queries, job.data, job.scale, SumsAbsoluteDifferences(metric_),
                          static_cast<float>(model_.gamma)};
    const double factor = (1 + model_.gamma) * (NormalizesRows(metric_) ? 1 + kEpsilon : 1);
    filter.slack_factor = factor * factor * (1 + 0x1p-20);
  }

  // `roles` are those in which the row is active.
  JAXOPS_HD void Set(const DeviceFilter& filter, Rows out, int64_t position, bool has_queries,
                     unsigned roles) const {
    const Differences& differences = filter.differences;
    const int32_t index = Max(out.row_indices[position], 0);
    const distances::StoredRow row =
        (roles == kQueries ? differences.queries : differences.data)[roles ? index : 0];
    const double scale = *differences.scale, squared = scale * scale;
    const TieBreak tie = grid_.Of(roles & kData ? index : 0, differences.data.count, scale,
                                  differences.is_absolute ? 1 : 2);
    // Normalizing moves a row by two roundoffs.
    const double moved = NormalizesRows(metric_) ? (1 + 1 / kEpsilon) * 0x1p-44 * squared : 0;
    const double error = moved + model_.gamma * tie.step + kUnderflow;
    const double ties = differences.is_absolute ? 0 : 4 * model_.tie * squared;
    const float factor = differences.Factor(row);
    // Under cosine, a zero row is the unit vector of one more dimension.
    const bool is_zero = row.scale == 0;
    const bool is_bounded =
        is_zero ? squared < 0x1p100 : factor >= 0x1p-126f && factor < kInfinity<float>;
    const RowBounds bounds = is_bounded && error < 0x1p100
                                 ? RowBounds{tie.bias + (is_zero ? squared : 0) - error, 2 * error,
                                             is_zero ? kInfinity<double> : 3 * error + ties}
                                 : RowBounds::Unbounded();
    SetBounds(filter, out, position, has_queries, roles, bounds);
  }

 private:
  static constexpr double kEpsilon = 0x1p-10;

  Metric metric_;
  ErrorModel model_;
  ValueGrid grid_;
};

}  // namespace

void BeginDifferences(const Device& device, const DifferencesJob& job, double* norms,
                      DeviceFilter& planned) {
  const DifferenceBounds bounds(job, planned);
  const DeviceFilter filter = planned;
  const auto begin = [&](Rows out, distances::StoredRows rows, Mask mask, unsigned roles,
                         double* inverse_norms) {
    // A norm is NaN if the row is not finite.
    distances::ComputeInverseNorms(device, rows, rows.count, inverse_norms, filter.condition);
    const Shuffle shuffle(out.positions);
    ForEachIf(device, filter.condition, out.positions, [=] JAXOPS_HD(int64_t position) {
      const int32_t row = shuffle(position);
      out.row_indices[position] = row < rows.count ? row : -1;
      const bool is_active = row < rows.count && mask[row] && !std::isnan(inverse_norms[row]);
      bounds.Set(filter, out, position, roles & kQueries, is_active ? roles : 0);
    });
  };
  const bool symmetric = filter.schedule.symmetric;
  begin(filter.data, job.data, job.search.data_mask, kData | (symmetric ? kQueries : 0u), norms);
  if (symmetric) return;
  begin(filter.queries, job.queries, job.search.query_mask, kQueries, norms + job.data.count);
}

void BeginSecondPass(const Device& device, const DifferencesJob& job, SecondPassPolicy policy,
                     DeviceFilter& planned) {
  const DifferenceBounds bounds(job, planned);
  planned.condition = {&policy.state->runs};
  const DeviceFilter filter = planned;
  const bool symmetric = filter.schedule.symmetric;
  ForEach(device, 1, [=] JAXOPS_HD(int64_t) {
    // With pruning, the pass is worth its launches long before it would be without.
    const double needed =
        filter.pruning.is_on() ? 1 / 256. : policy.relative_time / (1 + symmetric);
    *policy.state = {*policy.failed > needed * policy.queries, 0};
  });
  const auto begin = [&](Rows out, bool has_data, bool has_queries) {
    ForEachIf(device, filter.condition, out.positions, [=] JAXOPS_HD(int64_t position) {
      const bool is_data = has_data && out.states[position].bias < kInfinity<float>;
      const bool has_failed = has_queries && filter.counts[position] > filter.capacity;
      bounds.Set(filter, out, position, has_queries,
                 (is_data ? kData : 0u) | (has_failed ? kQueries : 0u));
      if (has_queries && !has_failed) filter.counts[position] = DeviceFilter::kAnswered;
    });
  };
  begin(filter.data, true, symmetric);
  if (!symmetric) begin(filter.queries, false, true);
}

void ReviewSecondPass(const Device& device, SecondPassPolicy policy, const DeviceFilter& planned) {
  constexpr int kSamples = 32;
  const DeviceFilter filter = planned;
  const int offsets = filter.schedule.offsets();
  ForEachIf(device, filter.condition, filter.schedule.query_tiles * kSamples,
            [=] JAXOPS_HD(int64_t i) {
              const TileSchedule schedule(filter.schedule, filter.pruning, {0, offsets, true},
                                          i / kSamples);
              if (schedule[Scramble(i) % offsets].data_tile >= 0)
                AtomicAdd(policy.state->sampled_pairs, 1);
            });
  ForEachIf(device, filter.condition, 1, [=] JAXOPS_HD(int64_t) {
    const double pairs =
        1.0 * policy.state->sampled_pairs * offsets / kSamples * kTileRows * kTileRows;
    policy.state->runs = pairs * policy.relative_time < 1.0 * *policy.failed * policy.rows;
  });
}

}  // namespace jaxops::knn
