// Joins on the CPU. A thread takes a neighbourhood, and computes half of its Gram matrix.
// Meanwhile it prefetches the rows of the next.
#include "common/cpu/threads.h"
#include "ops/knn/approximate/int16_cpu.h"
#include "ops/knn/approximate/join.h"
#include "ops/knn/approximate/lists_cpu.h"
#include "ops/knn/approximate/probe.h"

namespace jaxops::knn::approximate {
namespace {

template <class T, int kBytes>
class Joiner {
 public:
  explicit Joiner(const Join<T>& join)
      : join_(join),
        depth_(Depth(join.rows.points.dims)),
        panel_(join.rows.points.dims, depth_),
        zeros_(depth_),
        centre_(depth_),
        row_(depth_),
        quantized_(RoundUp(kNeighborhood, kWidth) * depth_) {}

  // `next` is the joiner after this one, or -1.
  void Run(int32_t joiner, int32_t next) {
    const int count = Gather(joiner);
    if (next >= 0) Foresee(next);
    int64_t steps = 0;
    for (int first = 0; first < count; first += kWidth) steps += panel_.Steps(count - first);
    lookahead_.SpreadOver(steps);
    for (int first = 0; first < count; first += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int slot = Min(first + lane, count - 1);
        panel_.units[lane] = units_[slot], panel_.limits[lane] = limits_[slot];
        panel_.offsets[lane] = first + lane < count ? half_norms_[slot] : kInfinity<float>;
      }
      panel_.Load(&quantized_[first * depth_], Min(count - first, kWidth));
      // The panel meets its own rows, and those of the later panels in both directions.
      panel_.Sweep({&quantized_[first * depth_], units_ + first, half_norms_ + first},
                   count - first, limits_ + first, lookahead_,
                   [&](int lane, int other, float distance) {
                     Offer(first + lane, first + other, distance);
                     if (other >= kWidth) Offer(first + other, first + lane, distance);
                   });
    }
  }

 private:
  static constexpr int kWidth = Panel<kBytes>::kWidth;

  void Offer(int receiver, int other, float distance) const {
    const int32_t row = rows_[other];
    if (distance < limits_[receiver] && row != rows_[receiver] &&
        !VectorList<kBytes>(join_.offers.lists, rows_[receiver]).Contains(row)) {
      join_.offers.Post(rows_[receiver], {distance, row});
    }
  }

  void Foresee(int32_t joiner) {
    const Points<T>& points = join_.rows.points;
    for (int slot = 0; slot < kNeighborhood; ++slot) {
      const int32_t row = join_.offers.neighbor(joiner, slot);
      if (row < 0) continue;
      lookahead_.Add(points[row].values, points.dims);
      lookahead_.Add(join_.offers.limits + row, 1);
      lookahead_.Add(join_.offers.lists[row], join_.offers.lists.length);
    }
  }

  // Quantizes the neighbourhood, and returns its size.
  int Gather(int32_t joiner) {
    int count = 0;
    for (int slot = 0; slot < kNeighborhood; ++slot) {
      const int32_t row = join_.offers.neighbor(joiner, slot);
      if (row >= 0) rows_[count++] = row;
    }
    ReadRow(join_.rows, joiner, zeros_.data(), centre_.data());
    for (int i = 0; i < count; ++i) {
      ReadRow(join_.rows, rows_[i], centre_.data(), row_.data());
      const Quantized quantized = Quantize(row_.data(), depth_, &quantized_[i * depth_]);
      units_[i] = quantized.unit, half_norms_[i] = quantized.half_norm;
      limits_[i] = join_.offers.limits[rows_[i]];
    }
    return count;
  }

  const Join<T> join_;
  const int depth_;
  Panel<kBytes> panel_;
  Lookahead lookahead_;
  LineVector<float> zeros_, centre_, row_;
  LineVector<uint16_t> quantized_;
  int32_t rows_[kNeighborhood];
  float units_[kNeighborhood], half_norms_[kNeighborhood], limits_[kNeighborhood];
};

}  // namespace

template <class T>
void OfferPairs(const Cpu& cpu, const Join<T>& join) {
  if (!join.condition.holds()) return;
  ParallelFor(cpu, join.rows.points.count, 256, [&](int64_t begin, int64_t end) {
    WithPairProducts([&](auto bytes) {
      Joiner<T, bytes()> joiner(join);
      for (int64_t i = begin; i < end && join.joiners[i] >= 0; ++i)
        joiner.Run(join.joiners[i], i + 1 < end ? join.joiners[i + 1] : -1);
    });
  });
}

template void OfferPairs(const Cpu&, const Join<float>&);
template void OfferPairs(const Cpu&, const Join<double>&);

}  // namespace jaxops::knn::approximate
