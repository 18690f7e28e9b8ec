// A weighted graph in CSR format, as jaxops.FuzzyGraph holds it. `offsets` is its indptr
// and `neighbors` its indices. Only the coarse graphs of coarsening.h need not be symmetric.
#pragma once

#include "ops/umap/offsets.h"

namespace jaxops::umap {

template <class T>
struct Graph {
  int64_t vertices;
  Offsets offsets;
  const int32_t* neighbors;
  const T* weights;
};

struct GraphArrays {
  Array offsets;             // (vertices + 1), int32 or int64
  Array neighbors, weights;  // (capacity)

  int64_t vertices() const { return offsets.dim(0) - 1; }

  template <class T>
  Graph<T> view(int64_t element) const {
    return {vertices(), Offsets(offsets, element), neighbors.batched<const int32_t>()[element],
            weights.batched<const T>()[element]};
  }
};

}  // namespace jaxops::umap
