// A lock-free union-find. A root is always linked under a lower-numbered root, so a set's root is
// its lowest vertex, whatever the order of the unions.
#pragma once

#include "common/atomics.h"

namespace jaxops::umap {

JAXOPS_HD inline int32_t FindRoot(int32_t* parents, int32_t vertex) {
  for (int32_t parent; (parent = AtomicLoad(parents[vertex])) != vertex; vertex = parent) {
    // Any ancestor is a valid parent, so races in this path compression are harmless.
    const int32_t grandparent = AtomicLoad(parents[parent]);
    if (grandparent != parent) AtomicStore(parents[vertex], grandparent);
  }
  return vertex;
}

JAXOPS_HD inline void Union(int32_t* parents, int32_t a, int32_t b) {
  do {
    a = FindRoot(parents, a);
    b = FindRoot(parents, b);
  } while (a != b && !AtomicReplace(parents[Max(a, b)], Max(a, b), Min(a, b)));
}

}  // namespace jaxops::umap
