// Quantization on a GPU. A thread group keeps its elements in registers between finding their peak
// and rounding them, so they are read once unless there are more than a block can hold.
#include "ops/transformer/norm_launch.cuh"
#include "ops/transformer/quantize.cuh"
#include "ops/transformer/quantize.h"

namespace jaxops::transformer {
namespace {

constexpr int kPacksPerThread = 4;
// Up to this many elements a launch is bound by latency, so each thread takes only one pack.
constexpr int64_t kFewElements = 1 << 18;

template <class T, int kSize, bool kRagged>
__global__ __launch_bounds__(kMaxThreads) void QuantizeKernel(QuantizedGroup<T> group,
                                                              int64_t groups, GroupLayout layout) {
  __shared__ ThreadGroup::Memory memory;
  ThreadGroup threads(layout.size, memory);
  const int64_t index = int64_t{blockIdx.x} * layout.per_block + threads.index();
  if (index < groups) {
    group.x += index * group.width, group.values += index * group.width, group.scale += index;
  } else {
    group.width = 0;
  }
  group.template Run<kSize, kPacksPerThread, kRagged>(threads);
}

template <class T, int kSize, bool kRagged = false>
void LaunchWith(const Gpu& gpu, const Quantize& op) {
  const int64_t width = op.group_size(), groups = op.scales.total();
  const int packs = op.x.total() <= kFewElements ? 1 : kPacksPerThread;
  GroupLayout layout = GroupLayout::For(width, packs * kSize, kMaxThreads);
  if (kRagged && layout.size < 2 * kSize) layout = GroupLayout::OfLanes(2 * kSize);
  const QuantizedGroup<T> first{op.x.as<T>(), op.values.as<uint8_t>(), op.scales.as<float>(), width,
                                op.largest};
  Launch(gpu, {CeilDiv(groups, layout.per_block), layout.threads()},
         QuantizeKernel<T, kSize, kRagged>, first, groups, layout);
}

}  // namespace

void Quantize::Run(const Gpu& gpu, Arena) const {
  WithFloat(FloatTypeOf(x.dtype), [&]<class T>(T) {
    constexpr int kSize = kFullPack<T>, kMinRaggedWidth = 64;
    const bool is_aligned = AreAligned(x, values);
    if (is_aligned && group_size() % kSize == 0) return LaunchWith<T, kSize>(gpu, *this);
    if (is_aligned && group_size() >= kMinRaggedWidth)
      return LaunchWith<T, kSize, true>(gpu, *this);
    LaunchWith<T, 1>(gpu, *this);
  });
}

}  // namespace jaxops::transformer
