// Labels the rows on a CPU. Each lane of a vector has a row of its own, and the centres go by.
#include <functional>

#include "common/cpu/pair_products.h"
#include "common/cpu/threads.h"
#include "ops/kmeans/panel_cpu.h"

namespace jaxops::kmeans {
namespace {

// The squared distance of a row from a centre, in an element of the batch.
using Distance = std::function<double(int64_t element, int64_t row, int32_t centre)>;

// Two vectors of rows at a time.
template <int kBytes>
class RowBlock {
 public:
  static constexpr int kLanes = kBytes / sizeof(float), kRows = 2 * kLanes;

  RowBlock(const Screen& screen, int32_t centres)
      : screen_(screen), count_(centres), scores_(RoundUp(centres, kCentres) * kRows) {}

  void Label(int64_t element, int64_t first, const Distance& distance) {
    const Rounded rows = screen_.rows.of(element), centres = screen_.centres.of(element);
    alignas(kBytes) float lowest[kRows], thresholds[kRows];
    Score(rows, first, centres, lowest);
    for (int i = 0; i < kRows; ++i) {
      const Margins margins = screen_.margins(element, first + i);
      thresholds[i] = margins.is_bounded() ? lowest[i] + margins.after(lowest[i]) : kLargest<float>;
    }
    // Where the first and the last centre that pass are the same, it is the nearest.
    alignas(kBytes) int32_t firsts[kRows], lasts[kRows];
    FindPassing(thresholds, firsts, lasts);
    for (int i = 0; i < Min<int64_t>(kRows, screen_.count - first); ++i) {
      const bool takes_part = rows.lengths[first + i].takes_part();
      Nearest nearest{.centre = takes_part && firsts[i] == lasts[i] ? lasts[i] : kExcluded};
      for (int32_t c = firsts[i]; takes_part && firsts[i] < lasts[i] && c <= lasts[i]; ++c) {
        if (scores_[c * kRows + i] <= thresholds[i])
          nearest.Offer({distance(element, first + i, c), c});
      }
      screen_.labels[element * screen_.count + first + i] = nearest.centre;
    }
  }

 private:
  using Ints = Simd<int32_t, kBytes>;
  using Floats = Simd<float, kBytes>;
  static constexpr int kCentres = kBytes == 64 ? 8 : 4;  // Half of the registers hold sums.

  void Score(const Rounded& rows, int64_t first, const Rounded& centres, float* lowest) {
    const Floats* units = reinterpret_cast<const Floats*>(rows.units + first);
    Floats least[] = {Floats{} + kInfinity<float>, Floats{} + kInfinity<float>};
    Floats* scores = reinterpret_cast<Floats*>(scores_.data());
    const int64_t pairs = rows.depth / 2;
    for (int32_t centre = 0; centre < count_; centre += kCentres) {
      Ints sums[kCentres][2];
#pragma GCC unroll 8
      for (int c = 0; c < kCentres; ++c) sums[c][0] = sums[c][1] = Ints{};
      const Pair *of_rows = FirstPair(rows, first), *of_centres = FirstPair(centres, centre);
      for (int64_t j = 0; j < pairs; ++j, of_rows += kPanelRows, of_centres += kPanelRows) {
        const Ints left = reinterpret_cast<const Ints*>(of_rows)[0],
                   right = reinterpret_cast<const Ints*>(of_rows)[1];
#pragma GCC unroll 8
        for (int c = 0; c < kCentres; ++c) {
          const Ints repeated = of_centres[c] - Ints{};
          AddPairProducts(sums[c][0], left, repeated);
          AddPairProducts(sums[c][1], right, repeated);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kCentres; ++i) {
        const Floats product = __builtin_convertvector(sums[i / 2][i % 2], Floats) *
                               (units[i % 2] * centres.units[centre + i / 2]);
        const Floats score = *scores++ = centres.biases[centre + i / 2] - product;
        least[i % 2] = score < least[i % 2] ? score : least[i % 2];
      }
    }
    memcpy(lowest, least, sizeof least);
  }

  void FindPassing(const float* thresholds, int32_t* firsts, int32_t* lasts) const {
    const Floats *scores = reinterpret_cast<const Floats*>(scores_.data()),
                 *limits = reinterpret_cast<const Floats*>(thresholds);
    Ints first[] = {Ints{} + count_, Ints{} + count_}, last[] = {Ints{} - 1, Ints{} - 1};
    for (int32_t c = 0; c < count_; ++c) {
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const int32_t mirrored = count_ - 1 - c;
        last[i] = scores[2 * c + i] <= limits[i] ? c - Ints{} : last[i];
        first[i] = scores[2 * mirrored + i] <= limits[i] ? mirrored - Ints{} : first[i];
      }
    }
    memcpy(firsts, first, sizeof first), memcpy(lasts, last, sizeof last);
  }

  const Screen& screen_;
  const int32_t count_;
  LineVector<float> scores_;  // (centres, kRows)
};

void LabelPanels(const Cpu& cpu, const Screen& screen, int32_t centres, const Distance& distance) {
  const int64_t panels = CeilDiv(screen.count, kPanelRows);
  const int64_t grain = Max<int64_t>(GrainFor(centres * screen.rows.depth / 4), 4);
  ParallelFor(cpu, screen.batch * panels, grain, [&](int64_t begin, int64_t end) {
    WithPairProducts([&](auto bytes) {
      RowBlock<bytes()> block(screen, centres);
      for (int64_t panel = begin; panel < end; ++panel) {
        for (int row = 0; row < kPanelRows; row += block.kRows)
          block.Label(panel / panels, panel % panels * kPanelRows + row, distance);
      }
    });
  });
}

}  // namespace

template <class T>
void Label(const Cpu& cpu, const Screen& screen, const Rows<T>& rows, Points<T> centres) {
  if (!screen.condition.holds()) return;
  LabelPanels(cpu, screen, centres.count, [&](int64_t element, int64_t row, int32_t centre) {
    return SquaredDistance(rows.at(element, row), centres.from(element)[centre].values,
                           centres.dims, CpuThreadGroup{});
  });
}

template void Label(const Cpu&, const Screen&, const Rows<float>&, Points<float>);
template void Label(const Cpu&, const Screen&, const Rows<double>&, Points<double>);

}  // namespace jaxops::kmeans
