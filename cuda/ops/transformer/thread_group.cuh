// The group of threads that processes one row, and its all-reduce. NVRTC can compile this header.
#pragma once

#include "common/gpu/block.cuh"
#include "common/gpu/warp.cuh"

namespace jaxops::transformer {

// Either a power-of-two number of a warp's lanes, or the whole block. All groups of a warp must
// reduce together, so a group without a row processes an empty one.
class ThreadGroup {
 public:
  static constexpr int kMaxSums = 2;
  // Double-buffered, so that a reduction needs only one barrier.
  using Memory = float[2][kMaxSums][kWarp];

  __device__ ThreadGroup(int size, Memory& shared) : size_(size), shared_(shared) {}

  __device__ int size() const { return size_; }
  __device__ int rank() const { return size_ > kWarp ? threadIdx.x : threadIdx.x & (size_ - 1); }
  // The index of this group within the block.
  __device__ int index() const { return size_ > kWarp ? 0 : threadIdx.x >> LowestBit(size_); }

  // Replaces each value by its sum over the group. All threads get the same bits.
  template <int kCount>
  __device__ void Sum(float (&values)[kCount]) {
    static_assert(kCount <= kMaxSums);
    if (size_ <= kWarp) return GroupSums(values, size_);
    for (float& value : values) value = GroupSum(value, kWarp);
    buffer_ ^= 1;
    for (int i = 0; i < kCount; ++i) {
      if (Lane() == 0) shared_[buffer_][i][threadIdx.x / kWarp] = values[i];
    }
    SyncBlock();
    for (int i = 0; i < kCount; ++i) {
      values[i] = GroupSum(Lane() < size_ / kWarp ? shared_[buffer_][i][Lane()] : 0.f, kWarp);
    }
  }

  __device__ uint32_t Maximum(uint32_t value) {
    const auto larger = [](uint32_t a, uint32_t b) { return Max(a, b); };
    value = GroupReduce(value, Min(size_, kWarp), larger);
    if (size_ <= kWarp) return value;
    buffer_ ^= 1;
    float* of_warps = shared_[buffer_][0];
    if (Lane() == 0) of_warps[threadIdx.x / kWarp] = __uint_as_float(value);
    SyncBlock();
    value = Lane() < size_ / kWarp ? __float_as_uint(of_warps[Lane()]) : 0;
    return GroupReduce(value, kWarp, larger);
  }

 private:
  int size_, buffer_ = 0;
  Memory& shared_;
};

}  // namespace jaxops::transformer
