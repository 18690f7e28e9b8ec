// The GEMM of the approximate search on a CPU. Rows are quantized to int16, each with a unit of its
// own. That is as precise as float16, and x86 multiplies it twice as fast as float32.
#pragma once

#include <bit>
#include <vector>

#include "common/cpu/lookahead.h"
#include "common/cpu/pair_products.h"
#include "ops/knn/approximate/rows.h"

namespace jaxops::knn::approximate {

struct Quantized {
  float unit, half_norm;  // Both are NaN if the row is not finite.
};

// The functions below work on blocks of this many elements, which divides the depth.
inline constexpr int kBlock = 32;

// The sum of term(j) over [0, depth), in an order that does not depend on the instruction set.
inline float SumOver(int depth, auto term) {
  float sums[kBlock];
#pragma omp simd
  for (int j = 0; j < kBlock; ++j) sums[j] = term(j);
  for (int first = kBlock; first < depth; first += kBlock) {
#pragma omp simd
    for (int j = 0; j < kBlock; ++j) sums[j] += term(first + j);
  }
#pragma GCC unroll 5
  for (int half = kBlock / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int j = 0; j < half; ++j) sums[j] += sums[j + half];
  }
  return sums[0];
}

// Writes the row minus `centre`. The padding of `out` is left as it is.
template <class T>
void ReadRow(const FloatRows<T> rows, int64_t index, const float* centre, float* out) {
  const auto row = rows[index];
#pragma omp simd
  for (int64_t j = 0; j < rows.points.dims; ++j) out[j] = rows.at(row, j) - centre[j];
}

// Every row gets nearly the greatest length at which no dot product can overflow an int32.
inline Quantized Quantize(const float* row, int depth, uint16_t* out) {
  constexpr float kLength = 32000;
  // Adding this rounds to an integer, and leaves that in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const float length = std::sqrt(SumOver(depth, [&](int j) { return row[j] * row[j]; }));
  const float scale = length > 0 ? kLength / length : 0, unit = length / kLength;
#pragma omp simd
  for (int j = 0; j < depth; ++j) out[j] = std::bit_cast<uint32_t>(row[j] * scale + kRounder);
  uint32_t squares = 0;
  for (int j = 0; j < depth; ++j)
    squares += static_cast<int16_t>(out[j]) * static_cast<int16_t>(out[j]);
  return IsFinite(length) ? Quantized{unit, squares / 2.f * unit * unit}
                          : Quantized{kNaN<float>, kNaN<float>};
}

// Quantized rows, one after another.
struct QuantizedRows {
  const uint16_t* elements;
  const float *units, *half_norms;
};

// Two vectors of quantized rows, transposed so that each lane of a vector has a row of its own.
template <int kBytes>
class Panel {
 public:
  static constexpr int kLanes = kBytes / sizeof(float), kWidth = 2 * kLanes;

  // The distance of a pair is offset + half_norm(other) - product * unit * unit(other).
  alignas(kBytes) float units[kWidth] = {}, offsets[kWidth] = {}, limits[kWidth] = {};

  Panel(int64_t dims, int depth)
      : pairs_(CeilDiv(dims, 2)), depth_(depth), elements_(kWidth * depth / 2) {}

  // Reads `count` rows, rounded up to a multiple of four. The other lanes keep what they held.
  void Load(const uint16_t* rows, int count) {
    using Four = Simd<int32_t, 16>;
    const int64_t depth = depth_, pairs = pairs_;  // The stores could alias the members.
    int32_t* const elements = elements_.data();
    for (int lane = 0; lane < count; lane += 4, rows += 4 * depth) {
      for (int64_t pair = 0; pair < pairs; pair += 4) {
        Four in[4];
        for (int i = 0; i < 4; ++i) memcpy(&in[i], rows + i * depth + 2 * pair, sizeof(Four));
        Transpose(in);
        for (int i = 0; i < 4; ++i)
          memcpy(elements + (pair + i) * kWidth + lane, &in[i], sizeof(Four));
      }
    }
  }

  // How many steps of its lookahead a sweep of `count` rows takes.
  int64_t Steps(int count) const { return CeilDiv(count, kRows) * CeilDiv(pairs_, 2); }

  // Calls visit(lane, other, distance) for the pairs that are below the lane's limit or, if
  // there are `other_limits`, the other's. It may lower the limits.
  template <class Visit>
  void Sweep(QuantizedRows others, int count, const float* other_limits, Lookahead& lookahead,
             Visit visit) const {
    Block block;
    for (int first = 0; first < count; first += kRows) {
      if (!Compare(others, first, count, other_limits, lookahead, block)) continue;
      for (int r = 0; r < Min(kRows, count - first); ++r) {
        for (uint32_t lanes = block.passing[r]; lanes != 0; lanes &= lanes - 1) {
          visit(std::countr_zero(lanes), first + r, block.distances[r][std::countr_zero(lanes)]);
        }
      }
    }
  }

 private:
  using Ints = Simd<int32_t, kBytes>;
  using Floats = Simd<float, kBytes>;
  // Six rows would just fit 16 registers, but GCC then spills a sum.
  static constexpr int kRows = kBytes == 64 ? 8 : 5;

  struct Block {
    alignas(kBytes) float distances[kRows][kWidth];
    uint32_t passing[kRows];
  };

  // Fills in the block of the rows from `first`, and returns whether any pair passes.
  bool Compare(QuantizedRows others, int first, int count, const float* other_limits,
               Lookahead& lookahead, Block& block) const {
    const uint16_t* rows[kRows];
    for (int r = 0; r < kRows; ++r)
      rows[r] = others.elements + int64_t{Min(first + r, count - 1)} * depth_;
    alignas(kBytes) int32_t products[kRows][kWidth];
    Multiply(rows, products, lookahead);
    uint32_t any = 0;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const int other = Min(first + r, count - 1);
      const float half_norm = others.half_norms[other], unit = others.units[other];
      alignas(kBytes) float either[kWidth];
#pragma omp simd
      for (int lane = 0; lane < kWidth; ++lane) {
        block.distances[r][lane] =
            (offsets[lane] + half_norm) - products[r][lane] * (units[lane] * unit);
        either[lane] = other_limits ? Max(limits[lane], other_limits[other]) : limits[lane];
      }
      const Floats *left = reinterpret_cast<Floats*>(block.distances[r]),
                   *right = reinterpret_cast<Floats*>(either);
      block.passing[r] = LanesBelow(left[0], right[0]) | LanesBelow(left[1], right[1]) << kLanes;
      any |= block.passing[r];
    }
    return any != 0;
  }

  // An odd number of pairs ends with one of the padding.
  void Multiply(const uint16_t* const (&rows)[kRows], int32_t (&products)[kRows][kWidth],
                Lookahead& lookahead) const {
    Ints sums[kRows][2];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Ints{};
    const Ints* next = reinterpret_cast<const Ints*>(elements_.data());
    for (int64_t first = 0; first < pairs_; first += 2) {
      lookahead.Step();
#pragma GCC unroll 2
      for (int64_t pair = first; pair < first + 2; ++pair, next += 2) {
        const Ints left = next[0], right = next[1];
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Ints repeated = LoadAligned<int32_t>(rows[r] + 2 * pair) - Ints{};
          AddPairProducts(sums[r][0], left, repeated);
          AddPairProducts(sums[r][1], right, repeated);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      reinterpret_cast<Ints*>(products[r])[0] = sums[r][0];
      reinterpret_cast<Ints*>(products[r])[1] = sums[r][1];
    }
  }

  int pairs_, depth_;
  LineVector<int32_t> elements_;
};

}  // namespace jaxops::knn::approximate
