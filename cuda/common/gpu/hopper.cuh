// Wrappers for Hopper's thread block clusters, TMA (asynchronous tile copies) and wgmma
// (asynchronous warpgroup matmuls). Only files that are compiled for sm_90a may include this.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "common/gpu/barriers.cuh"
#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"

namespace jaxops {

inline constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kWarp;
inline constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentRows;

// Synchronizes all threads of the cluster that have not exited.
__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A named barrier of whole warps, which may reach it from different places in the code.
template <int kId, int kThreads>
__device__ void SyncThreads() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// ClusterArrive and ClusterWait form a split barrier. It guarantees only that every block is
// running and has initialized its mbarriers.
__device__ inline void ClusterArrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Starts a store to `target` in another block's shared memory, which completes on that block's
// `barrier`. The cluster must have more than one block.
__device__ inline void SendTo(int block, float& target, float value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 there, its; mapa.shared::cluster.u32 there, %0, %2;\n"
      "mapa.shared::cluster.u32 its, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [there], %3, [its]; }" ::"r"(
          SharedAddress(&target)),
      "r"(barrier.address()), "r"(block), "f"(value)
      : "memory");
}

// A TMA bulk copy of a multiple of 16 bytes, issued by one thread. It is multicast to the same
// address in the first kBlocks blocks of the cluster, and completes on each one's `barrier`.
template <int kBlocks = 1>
__device__ void CopyBulk(void* to, const void* from, int bytes, Barrier& barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(barrier.address())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(barrier.address()), "h"(uint16_t{LowBits(kBlocks)})
        : "memory");
  }
}

// TMA bulk copies from shared to global memory, of a multiple of 16 bytes. Each forms its own group
// for the two waits below, which only the thread that issued it can call.
__device__ inline void StoreBulk(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(SharedAddress(from)), "r"(bytes)
      : "memory");
}

// Adds floats. The caller must order all additions to one address, to keep the sums repeatable.
__device__ inline void AddBulk(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(SharedAddress(from)), "r"(bytes)
      : "memory");
}

__device__ inline void AwaitBulkReads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void AwaitBulkWrites() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders this thread's ordinary accesses to global memory with its TMA copies.
__device__ inline void FenceGlobalProxyAsync() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

template <int kRegisters>
__device__ void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

inline constexpr int kPanelColumns = 64, kPanelRowBytes = 128;

// Makes the TMA tensor map of a row-major array of 16-bit elements. `shape` lists the innermost
// axis first, and rows must be multiples of 16 bytes. Each copy loads one panel: kPanelColumns
// along the first axis by `rows` along the third.
inline CUtensorMap MapPanels(void* data, const int (&shape)[4], int rows) {
  static const auto encode = [] {
    void* function = nullptr;
    constexpr auto kName = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
    Check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault));
#else
    Check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault));
#endif
    if (!function) throw std::runtime_error("the CUDA driver is too old to copy tiles");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t extents[4];
  std::copy_n(shape, 4, extents);
  const cuuint64_t row_bytes = 2 * extents[0];
  const cuuint64_t strides[] = {row_bytes, row_bytes * extents[1],
                                row_bytes * extents[1] * extents[2]};
  const cuuint32_t box[] = {kPanelColumns, 1, static_cast<cuuint32_t>(rows), 1},
                   steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, extents, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

// A matrix of 16-bit elements in shared memory, as panels of 64 columns in the 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) Panels {
  static constexpr int kPanels = kColumns / kPanelColumns, kPanelBytes = kRows * kPanelRowBytes;

  char bytes[kPanels * kPanelBytes];

  // One thread starts the TMA copies of as many rows as the tensor map's box has. Elements that are
  // out of bounds, on either side, read as zeros.
  __device__ void Fetch(const CUtensorMap& map, int second, int first_row, int fourth,
                        Barrier& barrier, int to_row = 0) {
    const uint32_t to = SharedAddress(bytes) + to_row * kPanelRowBytes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to + panel * kPanelBytes),
          "l"(&map), "r"(panel * kPanelColumns), "r"(second), "r"(first_row), "r"(fourth),
          "r"(barrier.address())
          : "memory");
    }
  }

  // Brings what Fetch will read into the L2 cache.
  __device__ static void Prefetch(const CUtensorMap& map, int second, int first_row, int fourth) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                   "r"(panel * kPanelColumns), "r"(second), "r"(first_row), "r"(fourth));
    }
  }

  // A warpgroup zeroes the rows from `first` on before its next wgmma, using named barrier `id`.
  __device__ void ClearFrom(int first, int id) {
    for (int panel = 0; panel < kPanels; ++panel) {
      uint4* packs = reinterpret_cast<uint4*>(bytes + panel * kPanelBytes);
      const int begin = first * kPanelRowBytes / 16 + threadIdx.x % kWarpgroupThreads;
      for (int i = begin; i < kPanelBytes / 16; i += kWarpgroupThreads) packs[i] = {};
    }
    FenceProxyAsync();
    asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kWarpgroupThreads) : "memory");
  }

  // Makes the wgmma matrix descriptor of the submatrix that starts at (row, column). The row must
  // be a multiple of 8, and the column a multiple of 16.
  class Descriptors {
   public:
    __device__ explicit Descriptors(uint32_t address, uint32_t panel_stride = kPanelBytes)
        : low_((panel_stride / 16 << 16) + address % (1 << 18) / 16) {
      // Without this, the compiler keeps every descriptor of a loop in a separate register.
      asm volatile("" : "+r"(low_));
    }

    __device__ uint64_t operator()(int row, int column) const {
      constexpr uint64_t kSwizzle = 1ull << 62,
                         kEightRows = uint64_t{8 * kPanelRowBytes / 16} << 32;
      return kSwizzle | kEightRows | (low_ + Offset(row, column) / 16);
    }

   private:
    uint32_t low_;  // The descriptor's low word: the stride between panels, and the address.
  };

  __device__ Descriptors Describe(int row = 0, int column = 0) const {
    return Descriptors(SharedAddress(bytes) + Offset(row, column));
  }

  // A warp stores a fragment as 16 rows, from a multiple of 8.
  template <class T>
  __device__ void Store(int first_row, const Rounded<T, kColumns>& from) {
    const uint32_t row = SharedAddress(bytes) + (first_row + Lane() % 16) * kPanelRowBytes;
    const uint32_t first = row + (Lane() / 16 ^ Lane() % 8) * 16;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint32_t* pairs = from.pairs + column / 4;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       (first ^ column % kPanelColumns * 2) + column / kPanelColumns * kPanelBytes),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }

  __device__ static uint32_t Offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kPanelRowBytes + column % kPanelColumns * 2;
  }
};

// The wgmma descriptor of unswizzled core matrices (8 rows of 16 bytes), which are `along` rows
// apart in the direction of the dimensions.
__device__ inline uint64_t CoreMatrices(const void* first, uint32_t along) {
  return uint64_t{8} << 32 | (SharedAddress(first) % (1 << 18) / 16 + (along << 16));
}

// wgmma lists every accumulator register as an operand, so there is no shorter way to write these.
#define JAXOPS_8(i)                                                                     \
  "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), "+f"(sum[i + 4]), \
      "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define JAXOPS_32(i) JAXOPS_8(i), JAXOPS_8(i + 8), JAXOPS_8(i + 16), JAXOPS_8(i + 24)
#define JAXOPS_FIRST_32                                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXOPS_NEXT_32                                                                         \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAXOPS_WGMMA_OF(types, operands_64, operands_128, ...)                             \
  if constexpr (kColumns == 64) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" JAXOPS_FIRST_32  \
                 "}, " operands_64                                                         \
                 : JAXOPS_32(0)                                                            \
                 : __VA_ARGS__);                                                           \
  } else {                                                                                 \
    static_assert(kColumns == 128);                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" JAXOPS_FIRST_32 \
                 ", " JAXOPS_NEXT_32 "}, " operands_128                                    \
                 : JAXOPS_32(0), JAXOPS_32(32)                                             \
                 : __VA_ARGS__);                                                           \
  }
#define JAXOPS_WGMMA(...)                     \
  if constexpr (kIsFp16<T>) {                 \
    JAXOPS_WGMMA_OF("f16.f16", __VA_ARGS__)   \
  } else {                                    \
    static_assert(kIsSame<T, Bf16>);          \
    JAXOPS_WGMMA_OF("bf16.bf16", __VA_ARGS__) \
  }

// sum (64 x kColumns) = a (64 x 16) b (kColumns x 16)^T, plus the old sum if kAccumulates.
template <class T, int kColumns, bool kAccumulates>
__device__ void IssueFromShared(float* sum, uint64_t a, uint64_t b) {
  JAXOPS_WGMMA("%32, %33, %34, 1, 1, 0, 0;", "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b),
               "n"(int{kAccumulates}))
}

// sum (64 x kColumns) += a (64 x 16) b, where b is stored as (16 x kColumns) if kByDepth, and
// otherwise transposed.
template <class T, int kColumns, bool kByDepth = true>
__device__ void IssueFromRegisters(float* sum, const uint32_t* a, uint64_t b) {
  JAXOPS_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, %37;",
               "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;", "r"(a[0]), "r"(a[1]), "r"(a[2]),
               "r"(a[3]), "l"(b), "n"(int{kByDepth}))
}

// sum (64 x kColumns) = a (64 x 16) b (kColumns x 16)^T.
template <class T, int kColumns>
__device__ void IssueFirstFromRegisters(float* sum, const uint32_t* a, uint64_t b) {
  JAXOPS_WGMMA("{%32, %33, %34, %35}, %36, 0, 1, 1, 0;", "{%64, %65, %66, %67}, %68, 0, 1, 1, 0;",
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// sum (64 x 72) = a (16 x 64)^T b (16 x 72), plus the old sum if kAccumulates.
template <class T, bool kAccumulates>
__device__ void IssueTransposed(Fragment<72>& fragment, uint64_t a, uint64_t b) {
  float* sum = fragment.at;
#define JAXOPS_WGMMA_72(types)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n72k16.f32." types " {" JAXOPS_FIRST_32   \
               ", %32, %33, %34, %35}, %36, %37, %38, 1, 1, 1, 1;"                        \
               : JAXOPS_32(0), "+f"(sum[32]), "+f"(sum[33]), "+f"(sum[34]), "+f"(sum[35]) \
               : "l"(a), "l"(b), "n"(int{kAccumulates}))
  if constexpr (kIsFp16<T>) {
    JAXOPS_WGMMA_72("f16.f16");
  } else {
    JAXOPS_WGMMA_72("bf16.bf16");
  }
#undef JAXOPS_WGMMA_72
}

#undef JAXOPS_8
#undef JAXOPS_32
#undef JAXOPS_FIRST_32
#undef JAXOPS_NEXT_32
#undef JAXOPS_WGMMA_OF
#undef JAXOPS_WGMMA

// Keeps the compiler from moving work on a fragment across this point.
template <int kColumns>
__device__ void Pin(Fragment<kColumns>& fragment) {
  fragment.ForEach([](float& x, int, int) { asm volatile("" : "+f"(x)::"memory"); });
}

// Rounds a fragment to half precision, and keeps the compiler from delaying the conversion.
template <class T, int kColumns>
__device__ Rounded<T, kColumns> PinRounded(const Fragment<kColumns>& fragment) {
  Rounded<T, kColumns> rounded(fragment);
#pragma unroll
  for (uint32_t& pair : rounded.pairs) asm volatile("" : "+r"(pair)::"memory");
  return rounded;
}

__device__ inline void FenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts the wgmmas of result = a[first_row : first_row + 64] b^T.
template <class T, int kRows, int kColumns, int kDepth>
__device__ void StartMatmul(Fragment<kColumns>& result, const Panels<kRows, kDepth>& a,
                            int first_row, const Panels<kColumns, kDepth>& b) {
  // The first instruction ignores the old values, but its operands would keep them alive.
  result.ForEach([](float& x, int, int) { asm volatile("" : "=f"(x)); });
  const auto in_a = a.Describe(first_row);
  const auto in_b = b.Describe();
  FenceWgmma();
  IssueFromShared<T, kColumns, false>(result.at, in_a(0, 0), in_b(0, 0));
#pragma unroll
  for (int k = 16; k < kDepth; k += 16) {
    IssueFromShared<T, kColumns, true>(result.at, in_a(0, k), in_b(0, k));
  }
  CommitWgmma();
}

// Starts the wgmmas of sum += a b[:, first_column : first_column + kColumns].
// Such a wgmma holds the warp up until it has read its registers, so work that is to overlap with
// them goes into meanwhile(i), which is called after the one for columns 16 i of `a`.
template <class T, int kColumns, int kDepth, int kAllColumns, class... Meanwhile>
__device__ void StartAccumulating(Fragment<kColumns>& sum, const Rounded<T, kDepth>& a,
                                  const Panels<kDepth, kAllColumns>& b, int first_column = 0,
                                  Meanwhile... meanwhile) {
  constexpr int kWidth = Min(kColumns, 128);
  const auto in_b = b.Describe(0, first_column);
  Pin(sum);
  FenceWgmma();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      IssueFromRegisters<T, kWidth>(sum.at + column / 2, a.pairs + k / 4, in_b(k, column));
    }
    (meanwhile(k / 16), ...);
  }
  CommitWgmma();
}

// Waits until at most kPending committed groups of wgmmas are still in flight.
template <int kPending, class... Fragments>
__device__ void AwaitMatmuls(Fragments&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (Pin(finished), ...);
}

}  // namespace jaxops
