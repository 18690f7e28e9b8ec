// One tile of a product with at most 16 rows, which is bound by reading the weight once. NVRTC can
// compile this header.
//
// A block has a few columns. Its warps take the depth by turns, a cache line of each column at a
// time, and their sums are added in shared memory. Weights go from global memory straight to the
// tensor cores: a sum does not care in which order the depth is laid out, so a lane's 16 bytes
// serve as its part of the fragment as they are, as long as it loads the same part of x.
#pragma once

#include "common/products.cuh"
#include "ops/transformer/product.cuh"

namespace jaxops::transformer {

#ifndef HINT
#define HINT 1
#endif
// Weights should push nothing out of the caches.
template <int kHint>
__device__ inline Vector<uint32_t, 4> LoadOnce(const void* from) {
  Vector<uint32_t, 4> words;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define LD(H, P)                                                                            \
  asm volatile("ld.global.nc.L1::no_allocate" H ".v4.u32 {%0, %1, %2, %3}, [%4]" P ";"      \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) \
               : "l"(from), "l"(policy))
  if constexpr (kHint == 0) LD("", "");
  if constexpr (kHint == 1) LD(".L2::cache_hint.L2::256B", ", %5");
  if constexpr (kHint == 2) LD(".L2::256B", "");
  if constexpr (kHint == 3) LD(".L2::cache_hint.L2::128B", ", %5");
  if constexpr (kHint == 4) LD(".L2::cache_hint", ", %5");
  return words;
}

// kSides is 1 for up to 8 rows, and otherwise 2. Without kAligned, a tile's columns are so far
// apart that all of them meet a multiple of 16 bytes at the same depth, and x is read element by
// element.
template <class T, class Stored, int kSides, bool kAligned, int kColumns = 16 * kSides,
          int kSteps = 4 / kSides, int kHint = HINT>
class ThinProduct {
 public:
  using Whole = Product<T, Stored>;
  static constexpr int kSize = kWholePiece<Stored>, kSpacing = kAligned ? 1 : kSize;

  JAXOPS_HD static int64_t Tiles(const Whole& product) {
    return CeilDiv(product.columns, kColumns * kSpacing) * kSpacing;
  }

  JAXOPS_HD static int SharedBytes(const Whole& product, int warps) {
    return warps * product.rows * kColumns * sizeof(float);
  }

  __device__ ThinProduct(const Whole& product, int64_t tile)
      : product_(product), first_column_(tile / kSpacing * kSpacing * kColumns + tile % kSpacing) {}

  // The whole block calls this.
  __device__ void Run(float* shared) const {
    if (first_column_ >= product_.columns) return;
    const int warp = Uniform(threadIdx.x / kWarp), warps = blockDim.x / kWarp, rows = product_.rows;
    Sums sums = Multiply(warp, warps);
    sums.ForEach([&](float sum, int side, int column) {
      if (side < kSides && FragmentRow(side) < rows) {
        shared[(warp * rows + FragmentRow(side)) * kColumns + FirstFragmentColumn() + column] = sum;
      }
    });
    __syncthreads();
    for (int i = threadIdx.x; i < rows * kColumns; i += blockDim.x) {
      float sum = 0;
      for (int from = 0; from < warps; ++from) sum += shared[from * rows * kColumns + i];
      const int64_t column = Column(i % kColumns);
      if (column < product_.columns) product_.Finish(i / kColumns, column, sum);
    }
  }

 private:
  static constexpr int kGroups = kColumns / 8, kStepDepth = kQuad * kSize;
  using Sums = Fragment<kColumns>;
  using Inputs = Piece<T, kSize>;
  using Weights = Piece<Stored, kSize>;

  // One piece for each lane of a quad, from each row and column that the quad has.
  struct Step {
    Inputs x[2] = {};
    Weights weights[kGroups] = {};
  };

  __device__ int64_t Column(int i) const { return first_column_ + i * kSpacing; }

  __device__ Sums Multiply(int warp, int warps) const {
    const int64_t depth = product_.depth;
    const Stored* weights[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int64_t column = Column(8 * i + FragmentRow(0));
      weights[i] = product_.weight + (column < product_.columns ? column : first_column_) * depth;
    }
    const auto has_row = [&](int side) { return FragmentRow(side) < product_.rows; };
    const auto x = [&](int side) { return product_.x + FragmentRow(side) * depth; };
    // Whole pieces lie in [begin, end).
    const int64_t begin =
        kAligned
            ? 0
            : Min<int64_t>(-reinterpret_cast<uint64_t>(weights[0]) % 16 / sizeof(Stored), depth);
    const int64_t end = kAligned ? depth : depth - (depth - begin) % kSize;
    if (threadIdx.x < kColumns && Column(threadIdx.x) < product_.columns) {
      product_.bias.Prefetch(Column(threadIdx.x));
    }
    Sums sums = {};
    const int own = Lane() % kQuad * kSize, stride = warps * kSteps * kStepDepth;
    const int64_t start = begin + warp * kSteps * kStepDepth;
    const Stored* next_weights[kGroups];
    for (int i = 0; i < kGroups; ++i) next_weights[i] = weights[i] + start + own;
    const T* next_x[] = {x(0) + start + own, x(1) + start + own};
#pragma unroll 1
    for (int64_t left = end - start; left > 0; left -= stride) {
      Step steps[kSteps];
      const int own_left = Min<int64_t>(left, stride) - own;
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        if (s * kStepDepth >= own_left) continue;
        for (int i = 0; i < kGroups; ++i) {
          steps[s].weights[i] = {LoadOnce<kHint>(next_weights[i] + s * kStepDepth)};
        }
      }
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        for (int side = 0; side < kSides; ++side) {
          if (s * kStepDepth >= own_left || !has_row(side)) continue;
          const T* from = next_x[side] + s * kStepDepth;
          steps[s].x[side] = kAligned ? Inputs::Load(from) : Inputs::Gather(from, kSize);
        }
      }
      for (const Stored*& next : next_weights) next += stride;
      for (const T*& next : next_x) next += stride;
#pragma unroll
      for (const Step& step : steps) Add(sums, step);
    }
    if (!kAligned && warp == warps - 1) {
      // The first lane of a quad takes what lies before the whole pieces, and the second what
      // follows.
      const int64_t first = own == 0 ? 0 : end;
      const int count = own == 0 ? begin : own == kSize ? depth - end : 0;
      Step step;
      for (int i = 0; i < kGroups; ++i)
        step.weights[i] = Weights::Gather(weights[i] + first, count);
      for (int side = 0; side < kSides; ++side) {
        step.x[side] = Inputs::Gather(x(side) + first, has_row(side) ? count : 0);
      }
      Add(sums, step);
    }
    return sums;
  }

  __device__ static void Add(Sums& sums, const Step& step) {
#pragma unroll
    for (int first = 0; first < kSize; first += 4) {
      if constexpr (kIsNarrow<T>) {
        const uint32_t *upper = step.x[0].words.at + first / 2,
                       *lower = step.x[1].words.at + first / 2;
        const uint32_t left[] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
          MultiplyAdd<T>(sums.at + 4 * i, left, step.weights[i].words.at + first / 2);
        }
      } else {
        LeftSplit left;
        for (int j = 0; j < 8; ++j) left.Set(j, step.x[j % 2][first + j / 2]);
#pragma unroll
        for (int i = 0; i < kGroups; i += 2) {
          Split<8, Stored> right;
          for (int j = 0; j < 8; ++j) right.Set(j, step.weights[i + j / 4][first + j % 4]);
          MultiplyAddSplit(sums.at + 4 * i, left, right);
        }
      }
    }
  }

  const Whole& product_;
  int64_t first_column_;
};

}  // namespace jaxops::transformer
