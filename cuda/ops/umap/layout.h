// UMAP's stochastic layout: edges attract, and random vertices repel.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/umap/graph.h"

namespace jaxops {

struct Layout {
  GraphArrays graph;
  Array start;         // (vertices, dims)
  Array members;       // (vertices): the vertices that take part, first
  Array member_count;  // ()
  Array seed;          // (2)
  int64_t epochs, negative_samples;
  double a, b, learning_rate, repulsion;
  Array embedding;  // (vertices, dims)

  int64_t ScratchBytes(const auto&) const { return 2 * start.size() * start.dtype.bytes; }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops
