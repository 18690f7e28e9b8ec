// Kernel launches. Nothing here waits or allocates, so XLA can record an op into a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/device.h"

namespace jaxops {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::string message = std::string("CUDA: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
      error == cudaErrorUnsupportedPtxVersion || error == cudaErrorInsufficientDriver) {
    message +=
        ". This build of jaxops has no kernels that this GPU and driver can run. They need compute "
        "capability 8.0 or later. Reinstall with an nvcc no newer than the driver and with "
        "CUDAARCHS=native, or pass implementation=\"xla\"";
  }
  throw std::runtime_error(message);
}

inline int Multiprocessors() {
  int device, count;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void Launch(const Gpu& gpu, Grid grid, void (*kernel)(Parameters...), Arguments... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > kLargest<int32_t>) {
    throw std::length_error("a launch of " + std::to_string(grid.blocks) + " blocks is too large");
  }
  // One limit for all launches, as they may race. With static memory, it fits sm_86's 99 KB.
  constexpr int kDefaultShared = 48 << 10, kMostShared = 88 << 10;
  if (grid.shared_bytes > kDefaultShared) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostShared));
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, gpu.stream>>>(arguments...);
  Check(cudaGetLastError());
}

// For kernels that stride over their items: enough blocks to fill a GPU many times over.
inline int64_t StridingBlocks(int64_t items, int64_t per_block) {
  return Min<int64_t>(CeilDiv(items, per_block), 1 << 20);
}

// One warp for each item, with `warp_bytes` of shared memory each.
inline Grid WarpGrid(int64_t items, int64_t warp_bytes) {
  const int warps = Clamp<int64_t>((32 << 10) / Max<int64_t>(warp_bytes, 1), 1, 4);
  return {StridingBlocks(items, warps), warps * kWarp, warps * warp_bytes};
}

__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t GlobalThreads() { return int64_t{gridDim.x} * blockDim.x; }

// How many of the lanes in `ballot` come before this one.
__device__ inline int RankInBallot(unsigned ballot) {
  return __popc(ballot & ((1u << Lane()) - 1));
}

// Sums over each aligned group of `lanes` lanes, a power of two. All of `callers` must call it.
template <class T>
__device__ T GroupSum(T value, int lanes, unsigned callers = kAllLanes) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(callers, value, step);
  return value;
}

// This warp's part of the dynamic shared memory, when each has `count` elements.
template <class T>
__device__ T* WarpShared(int64_t count) {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared) + threadIdx.x / kWarp * count;
}

template <class Body>
__global__ void ForEachKernel(int64_t count, Body body) {
  for (int64_t i = GlobalThread(); i < count; i += GlobalThreads()) body(i);
}

// Calls body(i) for every i in [0, count), in any order. common/threads.h has its twin.
template <class Body>
void ForEach(const Gpu& gpu, int64_t count, Body body) {
  constexpr int kThreads = 128;
  Launch(gpu, {StridingBlocks(count, kThreads), kThreads}, ForEachKernel<Body>, count, body);
}

inline void Clear(const Gpu& gpu, void* memory, int64_t bytes) {
  Check(cudaMemsetAsync(memory, 0, bytes, gpu.stream));
}

// A team shares one item's inner loop. On the GPU it is as many lanes as read one sector.
struct GpuTeam {
  static constexpr int kSize = 8;

  __device__ int rank() const { return threadIdx.x % kSize; }

  template <class T>
  __device__ T Sum(T value) const {
    return GroupSum(value, kSize, ((1u << kSize) - 1) << (Lane() - rank()));
  }
};

// Calls body(i, team) for every i in [0, count), in each lane of the team.
template <class Body>
void ForEachWithTeam(const Gpu& gpu, int64_t count, Body body) {
  ForEach(gpu, count * GpuTeam::kSize,
          [=] __device__(int64_t i) { body(i / GpuTeam::kSize, GpuTeam{}); });
}

}  // namespace jaxops
