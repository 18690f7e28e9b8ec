#include "ops/knn/screen/ranking_cpu.h"

#include <algorithm>

#include "common/cpu/simd.h"
#include "ops/distances/pair_cpu.h"
#include "ops/distances/stored_rows_cpu.h"

namespace jaxops::knn {
namespace {

Point<float> PointOf(Metric metric, const StoredRows& rows, int64_t row, float* buffer) {
  const float* values = distances::AsFloats(rows[row], rows.dims, buffer);
  if (!NormalizesRows(metric)) return {values, 1};
  return {values, rows.scales ? rows.scales[row] : distances::InverseNormOf(values, rows.dims)};
}

}  // namespace

void CpuRanking::Begin(int64_t query) {
  const Point<float> point = PointOf(job_.search.metric, job_.queries, query, buffer_.data());
  WithSimd([&](auto) {
    for (int64_t j = 0; j < job_.data.dims; ++j) query_values_[j] = point[j];
  });
  query_ = query, query_scale_ = point.scale, threshold_ = RankedEntry::kNone, ranked_ = 0;
  entries_.clear();
}

uint64_t CpuRanking::ExactEntry(int32_t row) {
  const Metric metric = job_.search.metric;
  const Point<float> point = PointOf(metric, job_.data, row, buffer_.data());
  double sum;
  WithSimd([&](auto) {
    const auto sum_with = [&](auto elements, auto term) {
      return distances::SumTerms(query_values_.data(), elements, job_.data.dims, term);
    };
    sum =
        NormalizesRows(metric)
            ? sum_with(point, distances::SquaredDifference{})
            : distances::WithTerm(metric, [&](auto term) { return sum_with(point.values, term); });
  });
  return RankedEntry::Of(distances::Finish(metric, sum, query_scale_, point.scale), row);
}

void CpuRanking::Add(int32_t row) {
  if (!job_.competes(query_, row)) return;
  ++ranked_;
  if (const uint64_t entry = ExactEntry(row); entry < threshold_) entries_.push_back(entry);
  const int k = job_.ranked_slots();
  if (std::ssize(entries_) < 2 * k) return;
  std::nth_element(entries_.begin(), entries_.begin() + k - 1, entries_.end());
  entries_.resize(k);
  threshold_ = entries_.back();
}

void CpuRanking::Write() {
  const Search<float>& search = job_.search;
  if (job_.fixed_slots()) {
    job_.write(query_, 0, search.query_mask[query_] ? ExactEntry(query_) : RankedEntry::kNone);
  }
  std::ranges::sort(entries_);
  entries_.resize(job_.ranked_slots(), RankedEntry::kNone);
  for (int slot = 0; slot < job_.ranked_slots(); ++slot) {
    job_.write(query_, job_.fixed_slots() + slot, entries_[slot]);
  }
  search.candidates[search.first_output + query_] = ranked_;
}

}  // namespace jaxops::knn
