// From a spanning tree to flat clusters, on the host. See docs/internals/hdbscan.md.
//
// The *density* of an edge is the inverse of its weight, the λ of the literature.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace jaxops::hdbscan {

// The parameters of scikit-learn's HDBSCAN.
struct Selection {
  int64_t min_cluster_size, max_cluster_size;
  double epsilon;
  bool leaves, allows_single_cluster;
};

// The densities between which a selected cluster exists.
struct Lifetime {
  double birth, death;
};

// `weights` ascend, and `ends` has two rows for each. The edges are a tree on the rows that they
// touch, and all other rows are noise. Fills `labels` and `probabilities`, and returns the lifetime
// of each label.
std::vector<Lifetime> ExtractClusters(std::span<const int32_t> ends,
                                      std::span<const double> weights, Selection selection,
                                      std::span<int32_t> labels, std::span<double> probabilities);

}  // namespace jaxops::hdbscan
