// The GEMM of the approximate search on a CPU. Rows are quantized to int16, each with a unit of its
// own. That is as precise as float16, and x86 multiplies it twice as fast as float32.
#pragma once

#include <bit>
#include <vector>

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
  float sums[kBlock] = {};
  for (int first = 0; first < depth; first += kBlock) {
#pragma omp simd
    for (int j = 0; j < kBlock; ++j) sums[j] += term(first + j);
  }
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

template <class T>
void Prefetch(const FloatRows<T>& rows, int64_t index) {
  const char* first = reinterpret_cast<const char*>(rows.points.values + index * rows.points.dims);
  const int64_t bytes = Min<int64_t>(rows.points.dims * sizeof(T), 8 * kLineBytes);
  for (int64_t at = 0; at < bytes + kLineBytes - 1; at += kLineBytes)
    __builtin_prefetch(first + at);
}

// Every row gets nearly the greatest length at which no dot product can overflow an int32.
inline Quantized Quantize(const float* row, int depth, uint16_t* out) {
  constexpr float kLength = 32000;
  // Adding this rounds to an integer, and leaves that in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const float length = std::sqrt(SumOver(depth, [&](int j) { return row[j] * row[j]; }));
  const float scale = length > 0 ? kLength / length : 0, unit = length / kLength;
  const float squares = SumOver(depth, [&](int j) {
    const float shifted = row[j] * scale + kRounder;
    out[j] = std::bit_cast<uint32_t>(shifted);
    return (shifted - kRounder) * (shifted - kRounder);
  });
  return IsFinite(length) ? Quantized{unit, squares / 2 * unit * unit}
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

  // Reads kWidth rows.
  void Load(const uint16_t* rows) {
    using Four = Simd<int32_t, 16>;
    for (int lane = 0; lane < kWidth; lane += 4) {
      for (int pair = 0; pair < pairs_; pair += 4) {
        Four in[4];
        for (int i = 0; i < 4; ++i)
          memcpy(&in[i], rows + int64_t{lane + i} * depth_ + 2 * pair, sizeof(Four));
        Transpose(in);
        for (int i = 0; i < 4; ++i)
          memcpy(&elements_[int64_t{pair + i} * kWidth + lane], &in[i], sizeof(Four));
      }
    }
  }

  // Calls visit(lane, other, distance) for the pairs that are below the lane's limit or, if
  // there are `other_limits`, the other's. It may lower the limits.
  template <class Visit>
  void Sweep(QuantizedRows others, int count, const float* other_limits, Visit visit) const {
    using Floats = Simd<float, kBytes>;
    for (int first = 0; first < count; first += kRows) {
      const uint16_t* rows[kRows];
      for (int r = 0; r < kRows; ++r)
        rows[r] = others.elements + int64_t{Min(first + r, count - 1)} * depth_;
      alignas(kBytes) int32_t products[kRows][kWidth];
      Multiply(rows, products);
      alignas(kBytes) float distances[kRows][kWidth];
      uint32_t passing[kRows], any = 0;
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const int other = Min(first + r, count - 1);
        const float half_norm = others.half_norms[other], unit = others.units[other];
        alignas(kBytes) float either[kWidth];
#pragma omp simd
        for (int lane = 0; lane < kWidth; ++lane) {
          distances[r][lane] =
              (offsets[lane] + half_norm) - products[r][lane] * (units[lane] * unit);
          either[lane] = other_limits ? Max(limits[lane], other_limits[other]) : limits[lane];
        }
        const Floats *left = reinterpret_cast<Floats*>(distances[r]),
                     *right = reinterpret_cast<Floats*>(either);
        any |= passing[r] = LanesBelow(left[0], right[0]) | LanesBelow(left[1], right[1]) << kLanes;
      }
      for (int r = 0; any != 0 && r < Min(kRows, count - first); ++r) {
        for (uint32_t lanes = passing[r]; lanes != 0; lanes &= lanes - 1) {
          visit(std::countr_zero(lanes), first + r, distances[r][std::countr_zero(lanes)]);
        }
      }
    }
  }

 private:
  using Ints = Simd<int32_t, kBytes>;
  static constexpr int kRows = kBytes == 64 ? 8 : 6;

  void Multiply(const uint16_t* const (&rows)[kRows], int32_t (&products)[kRows][kWidth]) const {
    Ints sums[kRows][2] = {};
    const Ints* next = reinterpret_cast<const Ints*>(elements_.data());
    for (int64_t pair = 0; pair < pairs_; ++pair, next += 2) {
      const Ints columns[2] = {next[0], next[1]};
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r)
        AddPairProducts(sums[r], columns, LoadAligned<int32_t>(rows[r] + 2 * pair));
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
