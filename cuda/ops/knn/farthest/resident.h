// Farthest point sampling of small float32 clouds that stay in a GPU's registers for all steps.
#pragma once

#include "ops/knn/farthest/sampling.h"

namespace jaxops::knn {

// How one problem's rows are divided among threads. Several blocks need a cluster.
struct ResidentLayout {
  static constexpr int kThreadRows = 8, kMaxThreads = 512, kMaxBlocks = 8;

  int64_t blocks, threads;

  explicit ResidentLayout(int64_t rows)
      : blocks(CeilDiv(Max<int64_t>(rows, 1), kThreadRows * kMaxThreads)),
        threads(RoundUp(CeilDiv(rows, blocks * kThreadRows), 32)) {}
};

// Whether this device can hold the rows of a problem.
inline bool FitsRegisters(const Cpu&, int64_t, int64_t) { return false; }
bool FitsRegisters(const Gpu&, int64_t rows, int64_t dims);

// The scores are not used.
void SampleInRegisters(const Gpu&, const Sampling<float>& sampling);
void SampleInClusters(const Gpu&, const Sampling<float>& sampling);

}  // namespace jaxops::knn
