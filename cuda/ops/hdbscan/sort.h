// Sorts the edges of the spanning tree.
#pragma once

#include "common/device.h"
#include "ops/hdbscan/forest.h"

namespace jaxops::hdbscan {

// Returns the one of the two buffers that holds the result.
template <class T>
Edge<T>* SortEdges(const Cpu&, Edge<T>* edges, Edge<T>* spare, int64_t count);
template <class T>
Edge<T>* SortEdges(const Gpu&, Edge<T>* edges, Edge<T>* spare, int64_t count);

}  // namespace jaxops::hdbscan
