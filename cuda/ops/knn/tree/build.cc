// Builds a k-d tree: lists the rows, orders them, and fills the leaves and then the boxes, level by
// level with a thread for each coordinate of a box.
#include "ops/knn/tree/build.h"

#include "common/driver.h"

namespace jaxops::knn {
namespace {

// Calls body(element, i) for every i in [0, count) of each element. There are at most 2^31 in all.
template <class Body>
void ForEachOfBatch(const Device& device, int64_t batch, uint32_t count, Body body) {
  ForEach(device, batch * count, [=] JAXOPS_HD(uint32_t i) { body(i / count, i % count); });
}

// Lists the rows [first, end), and then padding, whose indices are beyond those of all queries.
template <class T, class C>
void ListRows(const Device& device, PointCloud<T> cloud, Mask mask, int64_t batch, Tree<C> tree,
              int32_t first, int32_t end) {
  ForEachOfBatch(device, batch, tree.positions, [=] JAXOPS_HD(int64_t element, int32_t i) {
    const int32_t row = first + i;
    const bool present = row < end && mask.from(element)[row] && cloud.from(element).is_finite(row);
    tree.from(element).rows[i] = present ? row : ~row;
  });
}

template <class T, class C>
void FillLeaves(const Device& device, PointCloud<T> clouds, int64_t batch, Tree<C> trees) {
  ForEachOfBatch(device, batch, trees.positions, [=] JAXOPS_HD(int64_t element, int32_t i) {
    const Tree<C> tree = trees.from(element);
    const PointCloud<T> cloud = clouds.from(element);
    const int32_t row = tree.rows[i];
    for (int j = 0; j < tree.dims; ++j) {
      tree.coordinates_of(i / kFanOut, j)[i % kFanOut] = row < 0 ? kNaN<C> : C(cloud.at(row, j));
    }
  });
}

// Finds the boxes of the `count` leaves or nodes from number `first`. Siblings that the last one
// lacks get an empty box, which is infinitely far from everything.
template <class C>
void FillBoxes(const Device& device, int64_t batch, Tree<C> trees, int32_t first, int32_t count) {
  const uint32_t children = RoundUp(count, kFanOut), parts = trees.dims + 1;
  ForEach(device, batch * children * parts, [=] JAXOPS_HD(int64_t item) {
    const uint32_t slot = item / parts;
    const Tree<C> tree = trees.from(slot / children);
    const int32_t i = slot % children, child = first + i, parent = Tree<C>::Parent(child);
    const int j = item % parts, members = i < count ? kFanOut : 0;
    const bool leaf = first == tree.first_leaf;
    if (j == tree.dims) {
      const uint32_t* rows =
          leaf ? reinterpret_cast<uint32_t*>(tree.rows_of(i)) : tree.min_rows_of(child);
      uint32_t minimum = kLargest<uint32_t>;
      JAXOPS_UNROLL_BY(16)
      for (int m = 0; m < members; ++m) minimum = Min(minimum, rows[m]);
      tree.min_rows_of(parent)[i % kFanOut] = minimum;
      return;
    }
    const C* lows = leaf ? tree.coordinates_of(i, j) : tree.lows(child, j);
    const C* highs = leaf ? lows : tree.highs(child, j);
    C low = kInfinity<C>, high = -kInfinity<C>;
    JAXOPS_UNROLL_BY(16)
    for (int m = 0; m < members; ++m) low = Min(low, lows[m]), high = Max(high, highs[m]);
    tree.lows(parent, j)[i % kFanOut] = low;
    tree.highs(parent, j)[i % kFanOut] = high;
  });
}

}  // namespace

template <class T, class C>
void BuildTree(const Device& device, const Points<T>& data, Mask mask, int32_t first, int32_t end,
               const TreeStorage<C>& storage) {
  const int64_t batch = storage.batch;
  const Tree<C>& tree = storage.tree;
  const PointCloud<T> cloud{data};
  ListRows(device, cloud, mask, batch, tree, first, end);
  if (storage.is_ordered) {
    OrderRows(device, Ordering<T>{cloud, batch, tree.positions, tree.rows}, storage.for_ordering);
  }
  FillLeaves(device, cloud, batch, tree);
  for (int32_t level = tree.first_leaf, count = tree.leaves(); level > 0;
       level = Tree<C>::Parent(level), count = CeilDiv(count, kFanOut)) {
    FillBoxes(device, batch, tree, level, count);
  }
}

template void BuildTree(const Device&, const Points<float>&, Mask, int32_t, int32_t,
                        const TreeStorage<float>&);
template void BuildTree(const Device&, const Points<float>&, Mask, int32_t, int32_t,
                        const TreeStorage<double>&);
template void BuildTree(const Device&, const Points<double>&, Mask, int32_t, int32_t,
                        const TreeStorage<double>&);

}  // namespace jaxops::knn
