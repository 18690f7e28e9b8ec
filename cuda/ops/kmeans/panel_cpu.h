// The layout of rounded rows on a CPU.
#pragma once

#include "ops/kmeans/assignment.h"

namespace jaxops::kmeans {

inline constexpr int kPanelRows = 32;

// An int32 holds a pair of dimensions. A row's next pair is kPanelRows further on.
using Pair [[gnu::may_alias]] = int32_t;

inline Pair* FirstPair(const Rounded& rounded, int64_t position) {
  const int64_t row = position % kPanelRows;
  return reinterpret_cast<Pair*>(rounded.elements + (position - row) * rounded.depth) + row;
}

}  // namespace jaxops::kmeans
