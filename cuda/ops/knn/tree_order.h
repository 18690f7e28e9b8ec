// Puts rows in k-d order: each aligned span of 64, 128, 256... positions is cut in the middle,
// across its widest dimension. The order decides only how fast a search is, never what it finds.
#pragma once

#include "ops/knn/tree.h"
#include "ops/top_k/order.h"

namespace jaxops {

template <class T>
struct Ordering {
  Cloud<T> cloud;
  int64_t batch;
  int32_t positions;
  int32_t* rows;  // (batch, positions), as in Tree. Permuted in place.
};

// A span's width is judged from this many of its rows.
inline constexpr int kCutSamples = 32;

// One from each of kCutSamples equal stretches. Even steps could fall in with the period of a grid.
JAXOPS_HD inline int32_t SamplePosition(int sample, int32_t count) {
  const uint32_t stretch = count / kCutSamples;
  return sample * stretch + (uint64_t{Scramble(sample + 1)} * stretch >> 32);
}

struct Cut {
  int dim;
  // The coordinate of one of the span's rows. Measured from there, a few bits tell the rows apart,
  // wherever they are and whatever their scale.
  double origin;

  // Orders the rows along the cut's dimension, in `bits` bits.
  template <class T>
  JAXOPS_HD uint64_t key(const Cloud<T>& cloud, int32_t row, int bits) const {
    return (row < 0 ? kLargest<uint64_t> : RealKey(cloud.at(row, dim) - origin)) >> (64 - bits);
  }
};

int64_t OrderingBytes(const Cpu&, int64_t batch, int64_t positions);
int64_t OrderingBytes(const Gpu&, int64_t batch, int64_t positions);

template <class T>
void OrderRows(const Cpu&, const Ordering<T>& ordering, Arena scratch);
template <class T>
void OrderRows(const Gpu&, const Ordering<T>& ordering, Arena scratch);

}  // namespace jaxops
