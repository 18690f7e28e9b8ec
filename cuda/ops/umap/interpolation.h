// Carries the positions of a coarse graph's aggregates over to the vertices of the finer graph.
//
// A vertex starts at its aggregate's position. Each sweep then moves it halfway to the weighted
// mean of its neighbours, and finally a little noise is added.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/umap/graph.h"

namespace jaxops::umap {

struct Interpolation {
  GraphArrays graph;  // float32
  Array parents;      // (vertices)
  Array coarse;       // (aggregates, dims), float32
  Array seed;         // ()
  int64_t sweeps;
  Array positions;  // (vertices, dims)

  int64_t ScratchBytes(const auto&) const { return positions.size() * sizeof(float); }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
