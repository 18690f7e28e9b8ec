// The inner loop of PCA's products on the CPU: a few rows times a tile of a basis's columns.
#pragma once

#include "common/cpu/vector.h"
#include "common/portable.h"

namespace jaxops::umap {

// Each column has a lane, and its sum runs in order, so every instruction set gives the same bits.
// Several rows share each load of the basis, and hide each other's latency.
template <int kColumns, int kBytes>
struct TileProduct {
  static constexpr int kRows = kBytes / 8, kPiece = 64, kParts = kColumns * sizeof(float) / kBytes;
  using Part = Simd<float, kBytes>;

  Part sums[kRows][kParts] = {};

  // `tile` is (length, kColumns), and rows[r][j] an element. For use inside WithSimd.
  template <class Row>
  TileProduct(const Row (&rows)[kRows], const float* tile, int64_t length) {
    for (int64_t first = 0; first < length; first += kPiece) {
      const int count = Min<int64_t>(length - first, kPiece);
      float elements[kRows][kPiece];
      for (int r = 0; r < kRows; ++r) {
        const Row row = rows[r];
#pragma omp simd
        for (int j = 0; j < count; ++j) elements[r][j] = row[first + j];
      }
      for (int j = 0; j < count; ++j) {
        const Part* parts = reinterpret_cast<const Part*>(tile + (first + j) * kColumns);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
          for (int p = 0; p < kParts; ++p) sums[r][p] += elements[r][j] * parts[p];
        }
      }
    }
  }

  float at(int row, int column) const {
    constexpr int kLanes = kColumns / kParts;
    return sums[row][column / kLanes][column % kLanes];
  }
};

}  // namespace jaxops::umap
