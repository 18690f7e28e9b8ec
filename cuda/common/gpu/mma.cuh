// Wrappers for cp.async, ldmatrix and mma.sync, which feed and run the tensor cores from sm_80 on.
// 32-bit addresses refer to shared memory. NVRTC can compile this header.
#pragma once

#include "common/gpu/caches.cuh"
#include "common/gpu/floats.cuh"
#include "common/gpu/warp.cuh"

namespace jaxops {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class T = float>
__device__ T LoadShared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Starts an asynchronous copy of 16 bytes from global to shared memory.
__device__ inline void CopyAsync(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
}

// On sm_90, CUDA 13.0 assembles a cp.async with a cache hint into an illegal instruction if it
// finds a warp-uniform term in the shared address. Rows::Copy avoids that, and the tests show it
// for the prebuilt kernels, but they cannot cover all JIT-compiled ones.
#ifdef __CUDACC_RTC__
inline constexpr bool kUsesCacheHints = false;
#else
inline constexpr bool kUsesCacheHints = true;
#endif

// Like CopyAsync if `copies` is true. Otherwise it writes zeros and reads nothing.
template <bool kReadOnce>
__device__ void CopyAsyncOrZero(uint32_t to, const void* from, bool copies) {
  if constexpr (kReadOnce && kUsesCacheHints) {
    asm volatile(
        "{ .reg .pred clears; setp.eq.u32 clears, %2, 0;\n"
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, clears, %3; }" ::"r"(to),
        "l"(from), "r"(int{copies}), "l"(EvictFirst()));
  } else {
    asm volatile(
        "{ .reg .pred clears; setp.eq.u32 clears, %2, 0;\n"
        "cp.async.cg.shared.global [%0], [%1], 16, clears; }" ::"r"(to),
        "l"(from), "r"(int{copies}));
  }
}

// The same for 4 bytes.
__device__ inline void CopyWordAsyncOrZero(uint32_t to, const void* from, bool copies) {
  asm volatile(
      "{ .reg .pred clears; setp.eq.u32 clears, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, clears; }" ::"r"(to),
      "l"(from), "r"(int{copies}));
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most kPending of this thread's committed groups of copies are still in flight.
template <int kPending>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four matrices of 8 rows by 16 bytes. Lane 8i + r gives the address of row r of matrix i.
__device__ inline void LoadMatrices(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address));
}

__device__ inline void LoadMatricesTransposed(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address));
}

#define JAXOPS_MMA(kind)                                                                          \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sum (16 x 8) += a (16 x 32 bytes) b (8 x 32 bytes)^T. Floats are truncated to TF32's 11 bits.
template <class T>
__device__ void MultiplyAdd(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (!kIsHalf<T>) {
    static_assert(kIsSame<T, float>);
    JAXOPS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (kIsFp16<T>) {
    JAXOPS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    static_assert(kIsSame<T, Bf16>);
    JAXOPS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  }
}

#undef JAXOPS_MMA

// A warp's 16 x kColumns accumulator, in the register layout that mma.sync and wgmma share. Each
// thread holds elements of two rows, which `thread_row` numbers 0 and 1. A quad of four adjacent
// threads holds those two rows completely.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;

  float at[kSize];

  __device__ static constexpr int ThreadRow(int i) { return i / 2 % 2; }
  // Relative to FirstFragmentColumn().
  __device__ static constexpr int Column(int i) { return i / 4 * 8 + i % 2; }

  // Calls visit(element, side, column).
  template <class Visit>
  __device__ void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(at[i], ThreadRow(i), Column(i));
  }
};

inline constexpr int kFragmentRows = 16, kQuad = 4;

__device__ inline int FragmentRow(int thread_row) { return Lane() / kQuad + 8 * thread_row; }
__device__ inline int FirstFragmentColumn() { return Lane() % kQuad * 2; }

// The element of `array` that belongs to one of this thread's columns. One load reads two of them.
__device__ inline float OfColumn(const float* array, int column) {
  const float2 pair = reinterpret_cast<const float2*>(array)[Lane() % kQuad + column / 2];
  return column % 2 ? pair.y : pair.x;
}

// A fragment rounded to half precision, laid out as the A operand of a matmul: four registers per
// 16 columns.
template <class T, int kColumns>
struct Rounded {
  uint32_t pairs[kColumns / 4];

  Rounded() = default;

  __device__ explicit Rounded(const Fragment<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      pairs[i] = RoundToPair<T>(from.at[2 * i], from.at[2 * i + 1]);
  }
};

}  // namespace jaxops
