// A thread owns a few aligned packs of dst, and writes what its span covers of them.
#include "common/packs.cuh"
#include "ops/slices/assign.h"

namespace jaxops {
namespace {

constexpr int kThreads = 256, kPacks = 2;

// `sharers` threads write each span, and take its packs by turns.
template <class T>
__global__ __launch_bounds__(kThreads, 8) void AssignKernel(const T* src, T* dst, int64_t threads,
                                                            Divider sharers, Spans spans) {
  if (GlobalThread() >= threads) return;
  constexpr int kSize = Pack<T>::kSize;
  const auto [index, sharer] = sharers.Divide(GlobalThread());
  const Spans::Span span = spans.Locate(index);
  const int skew = reinterpret_cast<uintptr_t>(dst + span.to) / sizeof(T) % kSize;
  const auto first = [&, sharer = sharer](int i) {
    return (sharer + i * sharers.divisor()) * kSize - skew;
  };
  const auto begin = [&](int i) -> int { return Max<int64_t>(-first(i), 0); };
  const auto end = [&](int i) -> int { return Clamp<int64_t>(span.length - first(i), 0, kSize); };
  Pack<T> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    packs[i] = LoadPart(src + span.from + first(i), begin(i), end(i));
#pragma unroll
  for (int i = 0; i < kPacks; ++i) StorePart(dst + span.to + first(i), packs[i], begin(i), end(i));
}

}  // namespace

void SliceAssign::Run(const Gpu& gpu, Arena) const {
  CheckApart();
  if (assigned.data != dst.data) {
    Check(cudaMemcpyAsync(assigned.data, dst.data, dst.total() * dst.dtype.bytes,
                          cudaMemcpyDeviceToDevice, gpu.stream));
  }
  WithElement(dst.dtype, [&]<class T>(T) {
    constexpr int kSize = Pack<T>::kSize;
    const Spans spans(*this);
    const bool lines_up =
        src.size_after(axis) % kSize == 0 && IsAligned(assigned.data, sizeof(Pack<T>));
    const int64_t sharers = CeilDiv(spans.longest() + (lines_up ? 0 : kSize - 1), kSize * kPacks);
    const int64_t threads = spans.count() * sharers;
    Launch(gpu, {CeilDiv(threads, kThreads), kThreads}, AssignKernel<T>, src.as<T>(),
           assigned.as<T>(), threads, Divider(sharers), spans);
  });
}

}  // namespace jaxops
