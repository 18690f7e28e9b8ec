// Joins on the CPU. A thread takes a neighbourhood, and computes half of its Gram matrix.
#include "common/cpu/threads.h"
#include "ops/knn/approximate/int16_cpu.h"
#include "ops/knn/approximate/join.h"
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

  void Run(int32_t joiner) {
    const int count = Gather(joiner);
    for (int first = 0; first < count; first += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int slot = Min(first + lane, count - 1);
        panel_.units[lane] = units_[slot], panel_.limits[lane] = limits_[slot];
        panel_.offsets[lane] = first + lane < count ? half_norms_[slot] : kInfinity<float>;
      }
      panel_.Load(&quantized_[first * depth_]);
      const auto offer = [&](int receiver, int other, float distance) {
        if (distance < limits_[receiver])
          join_.offers.Offer(rows_[receiver], {distance, rows_[other]});
      };
      // The panel meets its own rows, and those of the later panels in both directions.
      panel_.Sweep({&quantized_[first * depth_], units_ + first, half_norms_ + first},
                   count - first, limits_ + first, [&](int lane, int other, float distance) {
                     offer(first + lane, first + other, distance);
                     if (other >= kWidth) offer(first + other, first + lane, distance);
                   });
    }
  }

 private:
  static constexpr int kWidth = Panel<kBytes>::kWidth;

  // Quantizes the neighbourhood, and returns its size.
  int Gather(int32_t joiner) {
    int count = 0;
    for (int slot = 0; slot < kNeighborhood; ++slot) {
      const int32_t row = join_.offers.neighbor(joiner, slot);
      if (row < 0) continue;
      rows_[count++] = row;
      __builtin_prefetch(join_.offers.limits + row);
      __builtin_prefetch(join_.offers.lists[row]);
    }
    ReadRow(join_.rows, joiner, zeros_.data(), centre_.data());
    for (int i = 0; i < count; ++i) {
      Prefetch(join_.rows, rows_[Min(i + 2, count - 1)]);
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
      for (int64_t i = begin; i < end && join.joiners[i] >= 0; ++i) joiner.Run(join.joiners[i]);
    });
  });
}

template void OfferPairs(const Cpu&, const Join<float>&);
template void OfferPairs(const Cpu&, const Join<double>&);

}  // namespace jaxops::knn::approximate
