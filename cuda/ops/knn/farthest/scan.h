// Farthest point sampling that visits every row in each step.
#pragma once

#include "ops/knn/farthest/sampling.h"

namespace jaxops::knn {

// A problem's rows are divided into chunks, each of which reports its best row after every step.
struct ScanChunks {
  int32_t count;
  Scored* best;  // (batch, 2, count). Steps alternate between the halves.
  // (batch, rows): how many samples each score accounts for. Only for wide rows on a CPU.
  int32_t* seen;

  static int32_t Most(int64_t rows, int64_t dims) {
    return Clamp<int64_t>(rows * Max<int64_t>(dims, kNarrowDims) / 4096, 1,
                          Clamp<int64_t>(rows / 32, 1, 1024));
  }

  JAXOPS_HD Scored* of(int64_t element, int64_t step) const {
    return best + (2 * element + (step & 1)) * count;
  }

  JAXOPS_HD int64_t first_row(int64_t chunk, int64_t rows) const {
    return Min(chunk * RoundUp(CeilDiv(rows, count), kFanOut), rows);
  }
};

// The scores must be initialized. `chunks` has room for Most, and fewer may be used.
template <class T>
void SampleByScan(const Cpu&, const Sampling<T>& sampling, ScanChunks chunks);
template <class T>
void SampleByScan(const Gpu&, const Sampling<T>& sampling, ScanChunks chunks);

}  // namespace jaxops::knn
