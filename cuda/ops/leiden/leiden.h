// Finds communities of high modularity with the Leiden algorithm. docs/internals/leiden.md
// describes the method, and algorithm.h is its outline.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"
#include "ops/leiden/workspace.h"
#include "ops/umap/graph.h"

namespace jaxops::leiden {

// One element of the batch.
struct Problem {
  int32_t vertices;
  int64_t capacity;
  umap::Offsets offsets;
  const int32_t* neighbors;
  const void* weights;
  bool has_double_weights;  // A run-time flag, because each iteration reads them only once.
  const uint32_t* seed;
  const float* resolution;
  const int32_t* iterations;
  int32_t* labels;
};

struct Leiden {
  umap::GraphArrays graph;
  Array seed;        // () uint32
  Array resolution;  // () float32
  Array iterations;  // () int32. If it is negative, they go on while modularity rises.
  Array labels;      // (vertices) int32

  Workspace TakeScratch(Arena& arena) const {
    return Workspace::Take(arena, graph.vertices(), graph.neighbors.size());
  }

  int64_t ScratchBytes(const auto&) const { return BytesTakenBy(*this); }

  Problem problem(int64_t element) const {
    const void* weights = WithReal(graph.weights.dtype, [&]<class T>(T) -> const void* {
      return graph.weights.batched<T>()[element];
    });
    return {.vertices = static_cast<int32_t>(graph.vertices()),
            .capacity = graph.neighbors.size(),
            .offsets = umap::Offsets(graph.offsets, element),
            .neighbors = graph.neighbors.batched<const int32_t>()[element],
            .weights = weights,
            .has_double_weights = graph.weights.dtype.bytes == 8,
            .seed = seed.batched<const uint32_t>()[element],
            .resolution = resolution.batched<const float>()[element],
            .iterations = iterations.batched<const int32_t>()[element],
            .labels = labels.batched<int32_t>()[element]};
  }

  void Run(const Cpu&, Arena) const;
  void Run(const Gpu&, Arena) const;
};

}  // namespace jaxops::leiden
