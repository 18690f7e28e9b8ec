// Chebyshev-filtered subspace iteration for the leading nontrivial eigenvectors of the graph's
// random-walk matrix, in all connected components at once. Edges below kMinEdgeWeight are ignored.
//
// Each iteration applies a Chebyshev polynomial. It then makes the columns orthonormal with zero
// mean, within each component and weighted by degree.
#pragma once

#include "common/arena.h"
#include "ops/umap/chebyshev.h"
#include "ops/umap/graph.h"

namespace jaxops::umap {

struct Eigenvectors {
  GraphArrays graph;
  Array labels;  // (vertices)
  // The kernels renumber the vertices in this order, in which each component must be consecutive.
  // Its gathers then stay within a small part of memory.
  Array order;    // (vertices)
  Array block;    // (vertices, columns), with a weighted mean square of at most 1 in each component
  Array vectors;  // (vertices, columns)

  // `ranks` maps an original vertex to its new number. The other arrays are in the new order.
  template <class T>
  struct Scratch {
    int32_t *ranks, *labels;
    int64_t *offsets, *chunk_sums;
    Transition<T>* transitions;
    double* degree_fractions;
    int64_t* sums;
    T *block, *spares[2];
  };

  template <class T>
  Scratch<T> TakeScratch(Arena& arena) const {
    const int64_t vertices = block.dim(0);
    const Planes planes = Planes::Of(block.dim(1));
    const int64_t padded = vertices * planes.count * planes.width;
    return {arena.take<int32_t>(vertices),
            arena.take<int32_t>(vertices),
            arena.take<int64_t>(vertices + 1),
            TakeChunkSums(arena, vertices),
            arena.take<Transition<T>>(graph.neighbors.size()),
            arena.take<double>(vertices),
            arena.take<int64_t>(vertices * (block.dim(1) + 1)),
            arena.take<T>(padded),
            {arena.take<T>(padded), arena.take<T>(padded)}};
  }

  int64_t ScratchBytes(const auto&) const {
    Arena counter;
    WithReal(block.dtype, [&]<class T>(T) { TakeScratch<T>(counter); });
    return counter.used();
  }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
