// The screen for few rows on the CPU. A thread rounds a panel of queries, and stores its products
// with all rows, which fit the cache. It then takes the queries one by one.
//
// This file is compiled with fused multiply-adds, which the error bound allows for.
#include <algorithm>
#include <numeric>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/stored_rows_cpu.h"
#include "ops/knn/filter/microkernel_cpu.h"
#include "ops/knn/screen/few_rows.h"
#include "ops/knn/screen/ranking_cpu.h"

namespace jaxops::knn {
namespace {

using Screen = FewRows<Platform::kCpu>;

class PanelRounder {
 public:
  PanelRounder(const Screen& screen, int64_t element, Role role)
      : rounding_(screen, element, role),
        dims_(screen.depth),
        buffer_(dims_),
        raw_(dims_ * kPanelRows) {}

  // The panel's i-th row is row_at(i).
  template <class RowAt>
  void Round(RowAt row_at, float* panel, RowBounds (&bounds)[kPanelRows]) {
    using Source = QuickRounding<Platform::kCpu>::Source;
    Source sources[kPanelRows];
    float factors[kPanelRows];
    for (int i = 0; i < kPanelRows; ++i) {
      sources[i] = rounding_.source(row_at(i)), factors[i] = sources[i].factor;
      const float* row = distances::AsFloats({sources[i].bytes, rounding_.rows().storage, 1}, dims_,
                                             buffer_.data());
      for (int64_t j = 0; j < dims_; ++j) raw_[j * kPanelRows + i] = row[j];
    }
    float rounded[kPanelRows] = {}, residual[kPanelRows] = {}, offset = 0;
    WithSimd([&, rounding = rounding_](auto) {
      for (int64_t j = 0; j < dims_; ++j) {
        const float centre = rounding.centre()[j], *raw = &raw_[j * kPanelRows];
#pragma omp simd
        for (int i = 0; i < kPanelRows; ++i) {
          constexpr float kLimit = Format<Platform::kCpu>::kLimit;
          const float value = rounding.Value(factors[i], raw[i], centre);
          QuickSums sums{rounded[i], residual[i]};
          sums.Add(raw[i], value, panel[j * kPanelRows + i] = Max(-kLimit, Min(kLimit, value)));
          rounded[i] = sums.rounded, residual[i] = sums.residual;
        }
        offset += rounding.Offset(centre);
      }
    });
    for (int i = 0; i < kPanelRows; ++i) {
      bounds[i] = rounding_.Finish(sources[i], {rounded[i], residual[i]}, offset);
    }
  }

 private:
  const QuickRounding<Platform::kCpu> rounding_;
  const int64_t dims_;
  LineVector<float> buffer_, raw_;
};

void RoundData(const Cpu& cpu, const Screen& screen) {
  const int64_t positions = screen.plan.positions();
  ParallelFor(cpu, screen.job.search.batch * positions, kTileRows, [&](int64_t begin, int64_t end) {
    PanelRounder rounder(screen, begin / positions, kData);
    for (int64_t first = begin; first < end; first += kPanelRows) {
      const auto row_at = [&](int i) { return screen.shuffle(first % positions + i); };
      RowBounds bounds[kPanelRows];
      rounder.Round(row_at, screen.elements + first * screen.depth, bounds);
      for (int i = 0; i < kPanelRows; ++i)
        RecordRow(screen, first + i, first + i, row_at(i), bounds[i]);
    }
  });
}

// Answers panels of the queries of one element of the batch.
class PanelSearch {
 public:
  PanelSearch(const Screen& screen, int64_t element)
      : screen_(screen),
        first_position_(screen.first_position(element)),
        positions_(screen.plan.positions()),
        // The padding keeps the queries' products in different sets of the cache.
        stride_(positions_ + kLineBytes / sizeof(float)),
        rounder_(screen, element, kQueries),
        ranking_(screen.job.from(element)),
        queries_(kPanelRows * screen.depth),
        products_(kPanelRows * stride_),
        minima_(screen.plan.k == 1 ? kChunk : Min(RoundUp(4 * screen.plan.k, kChunk), positions_)) {
  }

  void Answer(int64_t first_query) {
    RowBounds bounds[kPanelRows];
    rounder_.Round([&](int i) { return first_query + i; }, queries_.data(), bounds);
    const int count = Min<int64_t>(kPanelRows, screen_.job.queries.count - first_query);
    WithSimd([&](auto bytes) { Multiply<bytes()>(); });
    for (int i = 0; i < count; ++i) {
      passing_.clear();
      if (bounds[i].bias < kInfinity<double>) {
        WithSimd([&](auto) { FindPassing(&products_[i * stride_], bounds[i].margin); });
      }
      ranking_.Begin(first_query + i);
      for (const int32_t row : passing_) ranking_.Add(row);
      ranking_.Write();
    }
  }

 private:
  static constexpr int kChunk = 32;

  template <int kBytes>
  void Multiply() {
    using Block = ProductBlock<kBytes>;
    const auto rows = screen_.tiles_at(screen_.elements + first_position_ * screen_.depth);
    for (int64_t row = 0; row < positions_; row += Block::kRows) {
      Block blocks[Block::kPerPanel];
      MultiplyPanel(blocks, queries_.data(), rows.at(row, 0), screen_.depth);
      for (int i = 0; i < kPanelRows; ++i) {
        memcpy(&products_[i * stride_ + row],
               blocks[i / Block::kQueries].products[i % Block::kQueries],
               Block::kRows * sizeof(float));
      }
    }
  }

  float KthMinimum(const float* products) {
    const float* biases = screen_.high_biases + first_position_;
    float* const minima = minima_.data();
    std::ranges::fill(minima_, kInfinity<float>);
    for (int64_t first = 0; first < positions_; first += minima_.size()) {
      const int count = Min<int64_t>(minima_.size(), positions_ - first);
#pragma omp simd
      for (int i = 0; i < count; ++i)
        minima[i] = Min(minima[i], biases[first + i] - products[first + i]);
    }
    if (screen_.plan.k == 1) return std::ranges::min(minima_);
    std::nth_element(minima_.begin(), minima_.begin() + screen_.plan.k - 1, minima_.end());
    return minima[screen_.plan.k - 1];
  }

  void FindPassing(const float* products, double margin) {
    const float threshold = screen_.Threshold(KthMinimum(products), margin * (1 + 0x1p-22));
    const float* biases = screen_.low_biases + first_position_;
    for (int64_t first = 0; first < positions_; first += kChunk) {
      uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
      for (int i = 0; i < kChunk; ++i) {
        bits |= uint32_t{biases[first + i] - products[first + i] <= threshold} << i;
      }
      for (; bits != 0; bits &= bits - 1) {
        passing_.push_back(screen_.row_indices[first_position_ + first + LowestBit(bits)]);
      }
    }
  }

  const Screen& screen_;
  const int64_t first_position_, positions_, stride_;
  PanelRounder rounder_;
  CpuRanking ranking_;
  LineVector<float> queries_, products_, minima_;
  std::vector<int32_t> passing_;
};

}  // namespace

void ScreenFewRows(const Cpu& cpu, const Screen& screen) {
  RoundData(cpu, screen);
  const int64_t panels = CeilDiv(screen.job.queries.count, kPanelRows);
  const int64_t items = screen.job.search.batch * panels;
  const int64_t grain = Clamp<int64_t>(items / (8 * Max<int64_t>(cpu.threads, 1)), 1, 32);
  ParallelFor(cpu, items, grain, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end;) {
      const int64_t element = item / panels;
      PanelSearch search(screen, element);
      for (; item < Min(end, (element + 1) * panels); ++item)
        search.Answer(item % panels * kPanelRows);
    }
  });
}

}  // namespace jaxops::knn
