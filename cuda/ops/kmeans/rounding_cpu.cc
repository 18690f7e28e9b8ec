// Quantizes rows or centres to int16, each with a unit of its own.
#include "common/cpu/threads.h"
#include "ops/kmeans/assignment.h"
#include "ops/knn/approximate/int16_cpu.h"

namespace jaxops::kmeans {
namespace {

using knn::approximate::kBlock, knn::approximate::SumOver;

template <class T>
class Quantizer {
 public:
  explicit Quantizer(const Rounding<T>& job)
      : job_(job), padded_(RoundUp(job.out.depth, kBlock)), values_(padded_), elements_(padded_) {}

  void Round(int64_t element, int64_t position) {
    const Rounded out = job_.out.of(element);
    const bool takes_part = job_.is_offered(element, position) && Read(element, position);
    // The square of a shorter row would underflow, and the row counts as rounded off.
    const float squares = SumOver(padded_, [&](int j) { return values_[j] * values_[j]; });
    float unit = 0;
    std::ranges::fill(elements_, 0);
    if (takes_part && squares > 0x1p-60f)
      unit = knn::approximate::Quantize(values_.data(), padded_, elements_.data()).unit;
    const auto kept = [&](int j) { return static_cast<int16_t>(elements_[j]) * unit; };
    const auto lost = [&](int j) { return values_[j] - kept(j); };
    out.units[position] = unit;
    job_.Record(
        element, position, SumOver(padded_, [&](int j) { return kept(j) * kept(j); }),
        takes_part ? SumOver(padded_, [&](int j) { return lost(j) * lost(j); }) : kNaN<float>);
    if (!job_.extremes) {
      std::copy_n(elements_.data(), out.depth, out.elements + position * out.depth);
      return;
    }
    for (int64_t j = 0; j < out.depth; j += 2)
      std::copy_n(&elements_[j], 2, out.in_panel(position) + j * Rounded::kPanel);
  }

 private:
  // Returns whether the row is finite.
  bool Read(int64_t element, int64_t row) {
    const int64_t dims = job_.rows.points.dims;
    const double* origin = job_.centring.centre + element * dims;
    const T *raw = job_.rows.at(element, row), scale = job_.scale(element);
    float* values = values_.data();
    int others = 0;
#pragma omp simd reduction(+ : others)
    for (int64_t j = 0; j < dims; ++j)
      values[j] = job_.Value(raw[j], origin[j], scale), others += !IsFinite(raw[j]);
    return others == 0;
  }

  const Rounding<T>& job_;
  const int padded_;
  LineVector<float> values_;
  LineVector<uint16_t> elements_;
};

}  // namespace

template <class T>
void Round(const Cpu& cpu, const Rounding<T>& job) {
  if (!job.condition.holds()) return;
  const int64_t positions = job.out.positions;
  ParallelFor(cpu, job.rows.batch * positions, RoundUp(GrainFor(job.out.depth), Rounded::kPanel),
              [&](int64_t begin, int64_t end) {
                Quantizer<T> quantizer(job);
                WithSimd([&](auto) {
                  for (int64_t i = begin; i < end; ++i)
                    quantizer.Round(i / positions, i % positions);
                });
              });
}

template void Round(const Cpu&, const Rounding<float>&);
template void Round(const Cpu&, const Rounding<double>&);

}  // namespace jaxops::kmeans
