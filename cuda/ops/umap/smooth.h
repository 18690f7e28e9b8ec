// One step of subspace iteration towards the smoothest eigenvectors of the graph's random walk.
//
// It applies a Chebyshev polynomial that damps the eigenvalues below 1 - gap. Then, within each
// component and weighted by degree, it makes the columns orthonormal and their means zero.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/umap/graph.h"

namespace jaxops {

struct Smooth {
  GraphArrays graph;
  Array labels;  // (vertices)
  Array block;   // (vertices, columns), with a weighted mean square of at most 1 in each component
  double gap;
  int64_t degree;
  Array smoothed;  // (vertices, columns)

  struct Scratch {
    char* spare;
    double *degrees, *shares;
    int64_t* sums;
  };

  Scratch TakeScratch(Arena& arena) const {
    const int64_t vertices = block.dim(0);
    return {arena.take<char>(block.size() * block.dtype.bytes), arena.take<double>(vertices),
            arena.take<double>(vertices), arena.take<int64_t>(vertices * (block.dim(1) + 1))};
  }

  int64_t ScratchBytes(const auto&) const {
    Arena counter;
    TakeScratch(counter);
    return counter.used();
  }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops
