// Kernel launches. They never synchronize or allocate, so XLA can capture an op in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/device.h"
#include "common/gpu/caches.cuh"
#include "common/gpu/warp.cuh"

namespace jaxops {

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

inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device, value;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int Multiprocessors() { return DeviceAttribute(cudaDevAttrMultiProcessorCount); }

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start once every block of the previous kernel has
  // called ReleaseNextKernel. It must call AwaitPreviousKernel before it touches that kernel's
  // output.
  bool starts_early = false;
  int cluster = 0;  // Blocks per thread block cluster, or 0 for no clusters. Needs Hopper.
};

// Code compiled for older GPUs has no griddepcontrol.wait, even when it runs on a newer one.
template <class Kernel>
bool CanStartEarly(Kernel kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90;
}

__device__ inline void ReleaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The limit on dynamic shared memory is per kernel, and other threads may launch the same kernel
// with other sizes. So it is only ever raised, and always to the GPU's maximum.
template <class Kernel>
void AllowShared(Kernel kernel, int64_t bytes) {
  // Static shared memory counts against the default limit too.
  constexpr int kMaxStatic = 11 << 10, kDefaultShared = (48 << 10) - kMaxStatic;
  if (bytes <= kDefaultShared) return;
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  if (bytes <= attributes.maxDynamicSharedSizeBytes) return;
  const int limit =
      DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
}

template <class... Parameters, class... Arguments>
void Launch(const Gpu& gpu, Grid grid, void (*kernel)(Parameters...), Arguments... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > kLargest<int32_t>) {
    throw std::length_error("a launch of " + std::to_string(grid.blocks) + " blocks is too large");
  }
  AllowShared(kernel, grid.shared_bytes);
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.starts_early && CanStartEarly(kernel)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = gpu.stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The grid size for a grid-stride loop. The cap still fills a GPU many times over.
inline int64_t StridingBlocks(int64_t items, int64_t per_block) {
  return Min<int64_t>(CeilDiv(items, per_block), 1 << 20);
}

// One warp for each item, with `warp_bytes` of shared memory each.
inline Grid WarpGrid(int64_t items, int64_t warp_bytes) {
  const int warps = Clamp<int64_t>((32 << 10) / Max<int64_t>(warp_bytes, 1), 1, 4);
  return {StridingBlocks(items, warps), warps * kWarp, warps * warp_bytes};
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t GlobalThreads() { return int64_t{gridDim.x} * blockDim.x; }

// The block's dynamic shared memory, at a multiple of 16 bytes.
template <class T>
__device__ T* DynamicShared() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// Dynamic shared memory, aligned for any swizzle and for fast copies. The alignment pads the
// kernel's static shared memory.
template <class T = char>
__device__ T* AlignedShared() {
  extern __shared__ __align__(1024) char aligned_shared[];
  return reinterpret_cast<T*>(aligned_shared);
}

// This warp's part of the dynamic shared memory, when each has `count` elements.
template <class T>
__device__ T* WarpShared(int64_t count) {
  return DynamicShared<T>() + threadIdx.x / kWarp * count;
}

template <class Body>
__global__ void ForEachKernel(int64_t count, Body body) {
  for (int64_t i = GlobalThread(); i < count; i += GlobalThreads()) body(i);
}

// Calls body(i) for every i in [0, count), in any order. common/cpu/threads.h has the CPU version.
template <class Body>
void ForEach(const Gpu& gpu, int64_t count, Body body) {
  constexpr int kThreads = 128;
  Launch(gpu, {StridingBlocks(count, kThreads), kThreads}, ForEachKernel<Body>, count, body);
}

// Shrinks the grid of a grid-stride loop that may be idle, since even an idle block takes time.
inline Grid GridIf(Condition condition, Grid grid) {
  constexpr int kWarpsPerMultiprocessor = 128;
  if (!condition.flag) return grid;
  const int64_t blocks = Multiprocessors() * kWarpsPerMultiprocessor * kWarp / grid.threads;
  grid.blocks = Min(grid.blocks, blocks);
  return grid;
}

template <class Body>
__global__ void ForEachIfKernel(Condition condition, int64_t count, Body body) {
  if (!condition.holds()) return;
  for (int64_t i = GlobalThread(); i < count; i += GlobalThreads()) body(i);
}

template <class Body>
void ForEachIf(const Gpu& gpu, Condition condition, int64_t count, Body body) {
  constexpr int kThreads = 128;
  Launch(gpu, GridIf(condition, {StridingBlocks(count, kThreads), kThreads}), ForEachIfKernel<Body>,
         condition, count, body);
}

// Only cancellable ops may call this. Their programs are compiled without CUDA graphs.
inline void Await(const Gpu& gpu) { Check(cudaStreamSynchronize(gpu.stream)); }

inline void Clear(const Gpu& gpu, void* memory, int64_t bytes) {
  Check(cudaMemsetAsync(memory, 0, bytes, gpu.stream));
}

template <class T>
__global__ void ClearKernel(T* elements, int64_t count) {
  ReleaseNextKernel();
  if (GlobalThread() < count) elements[GlobalThread()] = 0;
}

// Like Clear, but overlaps with the next kernel if that is launched with `starts_early`.
template <class T>
void ClearAhead(const Gpu& gpu, T* elements, int64_t count) {
  constexpr int kThreads = 256;
  Launch(gpu, {CeilDiv(count, kThreads), kThreads}, ClearKernel<T>, elements, count);
}

// The threads that cooperate on one item's inner loop. On the GPU these are 8 lanes, which together
// read one memory sector.
struct GpuThreadGroup {
  static constexpr int kSize = 8;

  __device__ int rank() const { return threadIdx.x % kSize; }

  template <class T>
  __device__ T Sum(T value) const {
    return GroupSum(value, kSize, ((1u << kSize) - 1) << (Lane() - rank()));
  }
};

// Calls body(i, group) for every i in [0, count), in every lane of the group.
template <class Body>
void ForEachWithGroup(const Gpu& gpu, int64_t count, Body body) {
  ForEach(gpu, count * GpuThreadGroup::kSize,
          [=] __device__(int64_t i) { body(i / GpuThreadGroup::kSize, GpuThreadGroup{}); });
}

}  // namespace jaxops
