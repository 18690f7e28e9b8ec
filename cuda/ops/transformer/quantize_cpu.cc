// Quantization on the CPU. A thread takes whole groups, unless they are very long.
#include "common/atomics.h"
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/transformer/quantize.h"
#include "ops/transformer/quantizer.h"
#include "ops/transformer/rows_cpu.h"

namespace jaxops::transformer {
namespace {

// A longer group would not stay cached for the second pass, so all threads share it.
constexpr int64_t kMaxGroupSize = 1 << 18;
// Without a limit, loops over bytes would take 64 elements a step, which many groups lack.
constexpr int kLanes = 16;

uint32_t PeakOf(const float* x, int64_t count) {
  int32_t peak = 0;
#pragma omp simd simdlen(kLanes) reduction(max : peak)
  for (int64_t i = 0; i < count; ++i) peak = Max<int32_t>(peak, Quantizer::MagnitudeOf(x[i]));
  return peak;
}

template <bool kIsFloat8>
void RoundAll(Quantizer quantizer, const float* x, int64_t count, uint8_t* values) {
#pragma omp simd simdlen(kLanes)
  for (int64_t i = 0; i < count; ++i) values[i] = quantizer.Round<kIsFloat8>(x[i]);
}

void Store(const Quantize& op, Quantizer quantizer, const float* x, int64_t first, int64_t count) {
  uint8_t* values = static_cast<uint8_t*>(op.values.data) + first;
  if (op.largest == kLargestFloat8) return RoundAll<true>(quantizer, x, count, values);
  RoundAll<false>(quantizer, x, count, values);
}

// Short groups go in batches, so that the latencies of their divisions overlap.
void QuantizeGroups(const Quantize& op, int64_t begin, int64_t end) {
  const int64_t size = op.group_size(), step = CeilDiv(2 * kChunkSize, size);
  float* scales = op.scales.as<float>();
  Reader<float> reader(op.x);
  std::vector<Quantizer> quantizers(step, Quantizer(0, op.largest));
  for (int64_t first = begin; first < end; first += step) {
    const int64_t count = Min(end - first, step);
    const float* x = reader.Read(0, first * size, count * size);
    for (int64_t i = 0; i < count; ++i) quantizers[i] = {PeakOf(x + i * size, size), op.largest};
    for (int64_t i = 0; i < count; ++i) {
      scales[first + i] = quantizers[i].scale();
      Store(op, quantizers[i], x + i * size, (first + i) * size, size);
    }
  }
}

void QuantizeLongGroup(const Cpu& cpu, const Quantize& op, int64_t group) {
  const int64_t size = op.group_size();
  const auto for_each_part = [&](auto visit) {
    ParallelFor(cpu, size, GrainFor(1), [&](int64_t begin, int64_t end) {
      Reader<float> reader(op.x);
      for (int64_t first = begin; first < end; first += 8 * kChunkSize) {
        const int64_t index = group * size + first, count = Min(end - first, 8 * kChunkSize);
        WithSimd([&](auto) { visit(reader.Read(0, index, count), index, count); });
      }
    });
  };
  uint32_t peak = 0;
  for_each_part([&](const float* x, int64_t, int64_t count) { AtomicMax(peak, PeakOf(x, count)); });
  const Quantizer quantizer(peak, op.largest);
  op.scales.as<float>()[group] = quantizer.scale();
  for_each_part(
      [&](const float* x, int64_t first, int64_t count) { Store(op, quantizer, x, first, count); });
}

}  // namespace

void Quantize::Run(const Cpu& cpu, Arena) const {
  if (group_size() > kMaxGroupSize) {
    for (int64_t group = 0; group < scales.total(); ++group) QuantizeLongGroup(cpu, *this, group);
    return;
  }
  ParallelFor(cpu, scales.total(), GrainFor(group_size()), [&](int64_t begin, int64_t end) {
    WithSimd([&](auto) { QuantizeGroups(*this, begin, end); });
  });
}

}  // namespace jaxops::transformer
