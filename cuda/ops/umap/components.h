// Connected components: labels each vertex with the lowest vertex that it reaches by edges of
// weight kMinEdgeWeight or more.
#pragma once

#include "common/arena.h"
#include "common/device.h"
#include "ops/umap/graph.h"

namespace jaxops::umap {

struct Components {
  GraphArrays graph;
  Array labels;  // (vertices)

  int64_t ScratchBytes(const auto&) const { return labels.size() * sizeof(int32_t); }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
