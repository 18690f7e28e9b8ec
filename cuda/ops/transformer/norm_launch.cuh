// The teams and blocks of both passes of the norm.
#pragma once

#include <bit>

#include "ops/transformer/launching.cuh"
#include "ops/transformer/norm.cuh"
#include "ops/transformer/norm.h"

namespace jaxops::transformer {

inline constexpr int kMostThreads = 1024;

struct Teams {
  int size, in_block;

  // As small as can hold a row whole.
  static Teams For(int64_t width, int held_elements, int most_threads) {
    constexpr int kSharedBlock = 128;
    const int64_t threads = CeilDiv(width, held_elements);
    if (threads > kWarp)
      return {static_cast<int>(Min<int64_t>(RoundUp(threads, kWarp), most_threads)), 1};
    const int lanes = std::bit_ceil<unsigned>(threads);
    return {lanes, kSharedBlock / lanes};
  }

  int threads() const { return size * in_block; }
};

}  // namespace jaxops::transformer
