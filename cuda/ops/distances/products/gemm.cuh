// A block's float64 GEMM on the tensor cores: (128, depth) by (64, depth) to (128, 64).
//
// Each of four warps accumulates 64 x 32 of it in registers. The operands are converted on their
// way to shared memory, 16 of the depth at a time, while the next 16 are being loaded. Two blocks
// share a multiprocessor, so that one multiplies while the other converts or finishes.
#pragma once

#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"

namespace jaxops::distances {

inline constexpr int kGemmThreads = 128, kGemmRows = 128, kGemmColumns = 64, kGemmDepth = 16;

// A thread that stages one depth of a DepthMinor takes every kApart-th of its rows.
inline constexpr int kApart = kGemmThreads / kGemmDepth;

// How many of the rows first, first + kApart, ... are below `end`.
__device__ inline int CountApart(int first, int end) { return (end - first + kApart - 1) / kApart; }

// One step of an operand. The padding spreads the loads of a fragment over the banks.
template <int kCount>
struct alignas(16) DepthMinor {
  double values[kCount][kGemmDepth + 4];

  __device__ double& operator()(int i, int k) { return values[i][k]; }
};

template <int kCount>
struct DepthMajor {
  double values[kGemmDepth][kCount + 4];

  __device__ double& operator()(int i, int k) { return values[k][i]; }
};

// Keeps the compiler from deriving each address of an unrolled loop anew, or holding them all.
template <class T>
__device__ T Opaque(T value) {
  asm volatile("" : "+l"(value));
  return value;
}

// Loads to[i] = load(from + i * stride) for i below `count`, and 0 for the others.
template <int kCount, class T, class Load>
__device__ void LoadStrided(T* to, const T* from, int64_t stride, int count, Load load) {
  const char* next = reinterpret_cast<const char*>(from);
  const int64_t bytes = Opaque(stride * sizeof(T));
#pragma unroll
  for (int i = 0; i < kCount; ++i, next = Opaque(next + bytes))
    to[i] = i < count ? load(reinterpret_cast<const T*>(next)) : 0;
}

template <int kCount, class T>
__device__ void LoadStrided(T* to, const T* from, int64_t stride, int count) {
  LoadStrided<kCount>(to, from, stride, count, [](const T* at) { return __ldg(at); });
}

// Calls load(first), store(first) and use() for each step of [begin, end). `load` reads into
// registers, and `store` moves those to shared memory. The whole block must call it.
template <class Load, class Store, class Use>
__device__ void ForEachStep(int64_t begin, int64_t end, Load load, Store store, Use use) {
  load(begin);
#pragma unroll 1
  for (int64_t first = begin; first < end; first += kGemmDepth) {
    store(first);
    __syncthreads();
    if (first + kGemmDepth < end) load(first + kGemmDepth);
    use();
    __syncthreads();
  }
}

// A thread's 8 x 8 sums. The warps take turns along the rows, so they share a short tile evenly.
struct GemmSums {
  static constexpr int kSide = 8;

  double at[kSide][kSide] = {};

  __device__ static int Row(int r) {
    return (r / 2 * 2 + Warp() / 2) * kFragmentRows + FragmentRow(r % 2);
  }
  __device__ static int Column(int c) { return Octet(0) + FirstFragmentColumn() + Offset(c); }
  __device__ static constexpr int Offset(int c) { return c / 2 * 8 + c % 2; }

  // Only the sums of the first `rows` rows are needed.
  template <class Left, class Right>
  __device__ void Accumulate(Left& left, Right& right, int rows) {
#pragma unroll
    for (int first = 0; first < kGemmDepth; first += 2 * kQuad) {
      const int k = first + Lane() % kQuad;
      double b[kSide / 2][2];
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        b[i / 2][i % 2] = right(Octet(i / 2) + Lane() / kQuad, k + i % 2 * kQuad);
#pragma unroll
      for (int r = 0; r < kSide; r += 2) {
        if (r * kFragmentRows >= rows) break;
        const double a[] = {left(Row(r), k), left(Row(r + 1), k), left(Row(r), k + kQuad),
                            left(Row(r + 1), k + kQuad)};
#pragma unroll
        for (int c = 0; c < kSide; c += 2) MultiplyAdd(at[r] + c, at[r + 1] + c, a, b[c / 2]);
      }
    }
  }

 private:
  __device__ static int Warp() { return threadIdx.x / kWarp; }

  // The first column of one of the warp's four fragments.
  __device__ static int Octet(int i) { return Warp() % 2 * (kGemmColumns / 2) + 8 * i; }

  // (16 x 8) += a (16 x 8) b (8 x 8)^T, where `upper` and `lower` are in rows 8 apart.
  __device__ static void MultiplyAdd(double* upper, double* lower, const double* a,
                                     const double* b) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      double* sums = i % 2 ? lower : upper;
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(sums[0]), "+d"(sums[1])
                   : "d"(a[i]), "d"(b[i / 2]));
    }
#endif
  }
};

}  // namespace jaxops::distances
