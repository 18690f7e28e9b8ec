// Labels the rows on a CPU. For a block of rows, each group of centres is multiplied by those rows
// whose bounds do not rule it out. Each lane of a vector has a centre of its own.
#include <bit>
#include <functional>
#include <utility>

#include "common/cpu/pair_products.h"
#include "common/cpu/threads.h"
#include "ops/kmeans/assignment.h"

namespace jaxops::kmeans {
namespace {

constexpr int kBlockRows = 128;

// The squared distance of a row from a centre, in an element of the batch.
using Distance = std::function<double(int64_t element, int64_t row, int32_t centre)>;

// GCC would build `value - Vector{}` lane by lane here.
template <class T, class Vector>
void Repeat(T value, Vector& vector) {
  T lanes[sizeof(Vector) / sizeof(T)];
#pragma omp simd
  for (size_t i = 0; i < std::size(lanes); ++i) lanes[i] = value;
  memcpy(&vector, lanes, sizeof lanes);
}

template <int kBytes>
float LowestLane(const Simd<float, kBytes>& vector) {
  if constexpr (kBytes == 2 * sizeof(float)) {
    return Min(vector[0], vector[1]);
  } else {
    Simd<float, kBytes / 2> halves[2];
    memcpy(halves, &vector, kBytes);
    return LowestLane<kBytes / 2>(halves[0] < halves[1] ? halves[0] : halves[1]);
  }
}

template <int kBytes>
class BlockLabelling {
 public:
  BlockLabelling(const Screen& screen, int32_t centres, const Distance& distance)
      : screen_(screen),
        bounds_(screen.bounds),
        count_(centres),
        distance_(distance),
        visitors_(bounds_.groups * kBlockRows),
        visits_(bounds_.groups),
        minima_(kBlockRows * bounds_.groups) {}

  void Run(int64_t element, int64_t first) {
    element_ = element, rows_ = screen_.rows.of(element), centres_ = screen_.centres.of(element);
    open_.clear(), candidates_.clear();
    for (int64_t row = first; row < Min(first + kBlockRows, screen_.count); ++row) Open(row);
    MultiplyVisitors();
    // The group of its last centre has given each row an upper bound that is nearly tight.
    for (int i = 0; screen_.has_bounds && bounds_.groups > 1 && i < std::ssize(open_); ++i) {
      const float upper = open_[i].margins.AtMost(open_[i].lowest), *lower = lowers(open_[i].row);
      for (int group = 0; group < bounds_.groups; ++group) {
        if (!(lower[group] > upper) && group != open_[i].first_group) Visit(i, group);
      }
    }
    MultiplyVisitors();
    Decide();
  }

 private:
  using Ints = Simd<int32_t, kBytes>;
  using Floats = Simd<float, kBytes>;
  static constexpr int kLanes = kBytes / sizeof(float), kWidth = 2 * kLanes;
  static constexpr int kRows = kBytes == 64 ? 8 : 4;  // Half of the registers hold sums.

  // A row whose bounds do not settle its label.
  struct OpenRow {
    int64_t row;
    Margins margins;
    float margin;
    int first_group;
    float lowest = kInfinity<float>, threshold = kLargest<float>;
    int contenders = 0;
    Nearest nearest = {};
  };

  struct Candidate {
    int open_row;
    int32_t centre;
    float score;
  };

  int64_t index(int64_t row) const { return element_ * screen_.count + row; }
  float* lowers(int64_t row) const { return bounds_.lowers + index(row) * bounds_.groups; }

  // The lowest score of a group that is not that of a candidate, or NaN if it was not visited.
  float& minimum(int open_row, int group) { return minima_[open_row * bounds_.groups + group]; }

  void Visit(int open_row, int group) {
    visitors_[group * kBlockRows + visits_[group]++] = open_row;
    minimum(open_row, group) = kInfinity<float>;
  }

  // Lets the bounds of a row give way, and returns whether they still settle its label.
  bool KeepsLabel(int64_t row, int32_t label) const {
    float &upper = bounds_.uppers[index(row)], *lower = lowers(row);
    const float* drifts = bounds_.group_drifts + element_ * bounds_.groups;
    const float raised = upper = bounds_.Raised(upper, bounds_.drifts[element_ * count_ + label]);
    int open = 0;
    for (int group = 0; group < bounds_.groups; ++group) {
      lower[group] = bounds_.Lowered(lower[group], drifts[group]);
      open += !(lower[group] > raised);
    }
    return open == 0;
  }

  void Open(int64_t row) {
    int32_t& label = screen_.labels[index(row)];
    if (!rows_.lengths[row].takes_part()) {
      label = kExcluded;
      return;
    }
    const bool has_label = screen_.has_bounds && label != kExcluded;
    if (has_label && KeepsLabel(row, label)) return;
    const Margins margins = screen_.margins(element_, row);
    if (!margins.is_bounded()) return CompareWithAll(row);
    const int i = open_.size(), first_group = has_label ? label / bounds_.group_size : 0;
    open_.push_back({row, margins, margins.widest(), first_group});
    std::fill_n(&minimum(i, 0), bounds_.groups, kNaN<float>);
    for (int group = first_group; group < (screen_.has_bounds ? first_group + 1 : bounds_.groups);
         ++group)
      Visit(i, group);
  }

  void CompareWithAll(int64_t row) const {
    Nearest nearest;
    for (int32_t centre = 0; centre < count_; ++centre) {
      if (centres_.lengths[centre].takes_part())
        nearest.Offer({distance_(element_, row, centre), centre});
    }
    screen_.labels[index(row)] = nearest.centre, bounds_.uppers[index(row)] = kInfinity<float>;
    std::fill_n(lowers(row), bounds_.groups, 0);
  }

  void MultiplyVisitors() {
    for (int group = 0; group < bounds_.groups; ++group) {
      const int count = std::exchange(visits_[group], 0), size = bounds_.group_size;
      for (int32_t centre = group * size; centre < Min((group + 1) * size, count_);
           centre += kWidth) {
        for (int i = 0; i < count; i += kRows)
          Multiply(group, centre, &visitors_[group * kBlockRows + i], Min(count - i, kRows));
      }
    }
  }

  void Multiply(int group, int32_t centre, const int* visitors, int count) {
    const uint16_t* rows[kRows];
    Ints sums[kRows][2];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      rows[r] = rows_.elements + open_[visitors[Min(r, count - 1)]].row * rows_.depth;
      sums[r][0] = sums[r][1] = Ints{};
    }
    const uint16_t* panel = centres_.in_panel(centre);
    for (int64_t j = 0, depth = rows_.depth; j < depth; j += 2) {
      const Ints* pairs = reinterpret_cast<const Ints*>(panel + j * Rounded::kPanel);
      const Ints left = pairs[0], right = pairs[1];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        Ints repeated;
        Repeat(LoadAligned<int32_t>(rows[r] + j), repeated);
        AddPairProducts(sums[r][0], left, repeated);
        AddPairProducts(sums[r][1], right, repeated);
      }
    }
    const Floats *units = reinterpret_cast<const Floats*>(centres_.units + centre),
                 *biases = reinterpret_cast<const Floats*>(centres_.biases + centre);
    Floats products[kRows][2];
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i)
      products[i / 2][i % 2] = __builtin_convertvector(sums[i / 2][i % 2], Floats) * units[i % 2];
    for (int r = 0; r < count; ++r) {
      const float unit = rows_.units[open_[visitors[r]].row];
      Floats scores[] = {biases[0] - products[r][0] * unit, biases[1] - products[r][1] * unit};
      Note(visitors[r], group, centre, scores);
    }
  }

  void Note(int open_row, int group, int32_t centre, Floats (&scores)[2]) {
    const auto lowest_score = [&] {
      return LowestLane<kBytes>(scores[0] < scores[1] ? scores[0] : scores[1]);
    };
    OpenRow& row = open_[open_row];
    float lowest = lowest_score();
    if (lowest <= row.threshold) {
      row.lowest = Min(row.lowest, lowest), row.threshold = row.lowest + row.margin;
      Floats limits, infinite;
      Repeat(row.threshold, limits), Repeat(kInfinity<float>, infinite);
      const uint32_t failing = LanesBelow(limits, scores[0]) | LanesBelow(limits, scores[1])
                                                                   << kLanes;
      for (uint32_t lanes = ~failing & LowBits(kWidth); lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        candidates_.push_back({open_row, centre + lane, scores[lane / kLanes][lane % kLanes]});
      }
      for (Floats& half : scores) half = limits < half ? half : infinite;
      lowest = lowest_score();
    }
    minimum(open_row, group) = Min(minimum(open_row, group), lowest);
  }

  void Decide() {
    for (OpenRow& row : open_) row.threshold = row.lowest + row.margins.after(row.lowest);
    for (const auto [i, centre, score] : candidates_)
      open_[i].contenders += score <= open_[i].threshold;
    for (const auto [i, centre, score] : candidates_) {
      OpenRow& row = open_[i];
      if (score <= row.threshold)
        row.nearest.Offer({row.contenders > 1 ? distance_(element_, row.row, centre) : 0, centre});
    }
    for (const auto [i, centre, score] : candidates_) {
      if (centre == open_[i].nearest.centre) continue;
      float& lowest = minimum(i, centre / bounds_.group_size);
      lowest = Min(lowest, score);
    }
    for (int i = 0; i < std::ssize(open_); ++i) {
      const Margins margins = open_[i].margins;
      const int64_t row = open_[i].row;
      screen_.labels[index(row)] = open_[i].nearest.centre;
      bounds_.uppers[index(row)] = margins.AtMost(open_[i].lowest);
      float *lower = lowers(row), *minima = &minimum(i, 0);
#pragma omp simd
      for (int group = 0; group < bounds_.groups; ++group)
        lower[group] = std::isnan(minima[group]) ? lower[group] : margins.AtLeast(minima[group]);
    }
  }

  const Screen& screen_;
  const DistanceBounds bounds_;
  const int32_t count_;
  const Distance& distance_;
  int64_t element_;
  Rounded rows_, centres_;
  std::vector<OpenRow> open_;
  std::vector<Candidate> candidates_;
  std::vector<int> visitors_, visits_;  // The open rows of each group, and their number.
  std::vector<float> minima_;
};

void LabelBlocks(const Cpu& cpu, const Screen& screen, int32_t centres, const Distance& distance) {
  const int64_t blocks = CeilDiv(screen.count, kBlockRows);
  const int64_t grain = Min<int64_t>(GrainFor(centres * screen.rows.depth / 8), 16);
  ParallelFor(cpu, screen.batch * blocks, grain, [&](int64_t begin, int64_t end) {
    WithPairProducts([&](auto bytes) {
      BlockLabelling<bytes()> labelling(screen, centres, distance);
      for (int64_t i = begin; i < end; ++i) labelling.Run(i / blocks, i % blocks * kBlockRows);
    });
  });
}

}  // namespace

template <class T>
void Label(const Cpu& cpu, const Screen& screen, const Rows<T>& rows, Points<T> centres) {
  if (!screen.condition.holds()) return;
  LabelBlocks(cpu, screen, centres.count, [&](int64_t element, int64_t row, int32_t centre) {
    return SquaredDistance(rows.at(element, row), centres.from(element)[centre].values,
                           centres.dims);
  });
}

template void Label(const Cpu&, const Screen&, const Rows<float>&, Points<float>);
template void Label(const Cpu&, const Screen&, const Rows<double>&, Points<double>);

}  // namespace jaxops::kmeans
