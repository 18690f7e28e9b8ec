// Finds rows' lightest links to other components in knn's k-d tree.
#pragma once

#include "ops/hdbscan/forest.h"
#include "ops/knn/tree/tree.h"

namespace jaxops::hdbscan {

template <class T, class C>
struct TreeSearch {
  static constexpr int32_t kMixed = -1, kEmpty = -2;

  Forest<T> forest;
  knn::Metric metric;
  knn::Tree<C> tree;
  // These have an entry for each *member* of a node or a leaf: its 32 children, or its 32 rows.
  T* cores;             // The smallest below it.
  int32_t* components;  // That of all rows below it, or kMixed.

  static int64_t Members(const knn::Tree<C>& tree) {
    return (int64_t{tree.first_leaf} + tree.leaves()) * knn::kFanOut;
  }

  // Brings `cores` and `components` up to date, and lets the rows that must search do so.
  void Run(const Cpu&) const;
  void Run(const Gpu&) const;
};

}  // namespace jaxops::hdbscan
