// Random numbers that are hashes of an index, so that any thread can compute any of them.
#pragma once

#include "common/portable.h"

namespace jaxops::umap {

// Uniform in [-1, 1).
JAXOPS_HD inline float Noise(uint32_t seed, uint32_t row, uint32_t column) {
  return (Scramble(Scramble(seed + column) + row) >> 8) * 0x1p-23f - 1;
}

// Maps a uniform 32-bit number to a uniform index below `count`.
JAXOPS_HD inline uint32_t Below(uint32_t count, uint32_t bits) {
  return uint64_t{bits} * count >> 32;
}

}  // namespace jaxops::umap
