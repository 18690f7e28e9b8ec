// The memory of a batch of k-d trees, and their construction.
#pragma once

#include "ops/knn/tree/order.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::knn {

// It must be the last part of the scratch to be laid out.
template <class C>
struct TreeStorage {
  int64_t batch;
  Tree<C> tree;
  Arena for_ordering;  // Shared with what is filled once the rows are in order.
  int64_t end;         // The bytes of scratch, with all earlier parts.
  bool is_ordered =
      true;  // If not, the rows stay as they are, and a search is a scan of the leaves.

  TreeStorage(const auto& device, Arena scratch, int64_t batch, int64_t rows, int dims)
      : batch(batch), tree(Tree<C>::Shaped(rows, dims)) {
    const int64_t positions = batch * tree.positions, children = batch * tree.nodes * kFanOut;
    tree.rows = scratch.take<int32_t>(positions);
    for_ordering = scratch;
    tree.coordinates = scratch.take<C>(positions * dims);
    tree.boxes = scratch.take<C>(children * dims * 2);
    tree.min_rows = scratch.take<uint32_t>(children);
    end = Max(scratch.used(), for_ordering.used() + OrderingBytes(device, batch, tree.positions));
  }
};

// Builds the trees of the rows [first, end). Rows that are masked or not finite are excluded.
template <class T, class C>
void BuildTree(const Cpu&, const Points<T>& data, Mask mask, int32_t first, int32_t end,
               const TreeStorage<C>& storage);
template <class T, class C>
void BuildTree(const Gpu&, const Points<T>& data, Mask mask, int32_t first, int32_t end,
               const TreeStorage<C>& storage);

}  // namespace jaxops::knn
