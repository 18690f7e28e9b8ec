// One pass over the sorted edges builds the condensed tree from its leaves up, with the stability
// of each cluster. The dendrogram is never stored.
#include "ops/hdbscan/hierarchy.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "common/portable.h"

namespace jaxops::hdbscan {
namespace {

constexpr int32_t kNone = -1;

// A node of the condensed tree. Its children come before it, so the root is the last.
struct Cluster {
  int32_t size;
  int32_t children[2] = {kNone, kNone}, parent = kNone;
  int32_t ends[2] = {};  // Of the edge that joins the children.
  int32_t groups = 0;    // How many it has absorbed.
  double death;
  double birth = death;  // While the cluster grows, the density that it has reached.
  double stability = 0;

  bool is_leaf() const { return children[0] == kNone; }

  // Stability is the integral of the size over the density. Copies of a row have infinite density.
  void ReachDown(double density) {
    if (density < birth) stability += size * (birth - density), birth = density;
  }
};

class CondensedTree {
 public:
  std::vector<Cluster> clusters;

  // `densities` gets the density at which each row falls out of its cluster.
  CondensedTree(std::span<const int32_t> ends, std::span<const double> weights,
                int64_t min_cluster_size, std::span<double> densities)
      : rows_(densities.size()), densities_(densities) {
    for (int32_t row = 0; row < std::ssize(rows_); ++row) rows_[row] = {row, row, 1, kNone};
    constexpr size_t kAhead = 32;  // The prefetch distance, in ends.
    for (size_t i = 0; i < ends.size(); i += 2) {
      for (size_t j = i + kAhead; j < Min(i + kAhead + 2, ends.size()); ++j) {
        __builtin_prefetch(&rows_[ends[j]]), __builtin_prefetch(&densities[ends[j]]);
      }
      // The root is a cluster, however small it is.
      const int64_t needed = i + 2 < ends.size() ? min_cluster_size : 0;
      Join(ends[i], ends[i + 1], 1 / std::abs(weights[i / 2]), needed);
    }
    if (!clusters.empty()) clusters.back().ReachDown(0);
  }

  // The cluster out of which the row falls.
  int32_t ClusterOf(int32_t row) const { return rows_[row].cluster; }

  // The row from which this one's group hangs. The first group of a leaf has none.
  int32_t AnchorOf(int32_t row) const { return rows_[row].parent; }

 private:
  // Until it is in a cluster, a row is in a *group*: a union-find set with a ring of its rows.
  struct Row {
    int32_t parent, next, size, cluster;
  };

  void Join(int32_t a, int32_t b, double density, int64_t min_cluster_size) {
    if (rows_[a].cluster == kNone) std::swap(a, b);
    if (rows_[a].cluster == kNone) return JoinGroups(a, b, density, min_cluster_size);
    const int32_t cluster = TopCluster(a);
    clusters[cluster].ReachDown(density);
    if (rows_[b].cluster == kNone) return Absorb(cluster, b, a, density);
    const int32_t other = TopCluster(b);
    RequireApart(cluster, other);
    clusters[other].ReachDown(density);
    const int32_t parent = NewCluster({.size = clusters[cluster].size + clusters[other].size,
                                       .children = {cluster, other},
                                       .ends = {a, b},
                                       .death = density});
    for (const int32_t child : {cluster, other}) clusters[child].parent = tops_[child] = parent;
  }

  void JoinGroups(int32_t a, int32_t b, double density, int64_t min_cluster_size) {
    a = GroupOf(a), b = GroupOf(b);
    RequireApart(a, b);
    if (rows_[a].size < rows_[b].size) std::swap(a, b);
    rows_[b].parent = a, rows_[a].size += rows_[b].size;
    std::swap(rows_[a].next, rows_[b].next);
    if (rows_[a].size < min_cluster_size) return;
    Absorb(NewCluster({.size = 0, .death = density}), a, kNone, density);
  }

  void Absorb(int32_t cluster, int32_t member, int32_t anchor, double density) {
    ++clusters[cluster].groups;
    for (int32_t row = member; rows_[row].cluster == kNone; row = rows_[row].next) {
      rows_[row].cluster = cluster, rows_[row].parent = anchor;
      densities_[row] = density, ++clusters[cluster].size;
    }
  }

  int32_t NewCluster(Cluster cluster) {
    tops_.push_back(clusters.size());
    clusters.push_back(cluster);
    return tops_.back();
  }

  int32_t GroupOf(int32_t row) {
    while (rows_[row].parent != row) row = rows_[row].parent = rows_[rows_[row].parent].parent;
    return row;
  }

  int32_t TopCluster(int32_t row) {
    int32_t cluster = rows_[row].cluster;
    while (tops_[cluster] != cluster) cluster = tops_[cluster] = tops_[tops_[cluster]];
    return cluster;
  }

  static void RequireApart(int32_t a, int32_t b) {
    if (a == b) throw std::invalid_argument("the edges have a cycle");
  }

  std::vector<Row> rows_;
  std::vector<int32_t> tops_;  // A union-find of the clusters.
  std::span<double> densities_;
};

// Keeps only the topmost marked clusters, and returns the one at or above each cluster.
std::vector<int32_t> Topmost(const std::vector<Cluster>& clusters,
                             const std::vector<bool>& marked) {
  std::vector<int32_t> chosen(clusters.size());
  for (int32_t c = clusters.size() - 1; c >= 0; --c) {
    const int32_t above = clusters[c].parent == kNone ? kNone : chosen[clusters[c].parent];
    chosen[c] = above == kNone && marked[c] ? c : above;
  }
  return chosen;
}

// Marks the clusters that are at least as stable as the best selection below them.
std::vector<bool> ByExcessOfMass(const std::vector<Cluster>& clusters, Selection selection) {
  std::vector<bool> marked(clusters.size());
  std::vector<double> best(clusters.size());
  for (size_t c = 0; c < clusters.size(); ++c) {
    const Cluster& cluster = clusters[c];
    const bool is_root = cluster.parent == kNone;
    double below = 0;
    int64_t size = is_root ? 0 : cluster.size;  // As in scikit-learn, a root has its children's.
    for (int i = 0; i < 2 && !cluster.is_leaf(); ++i) {
      below += best[cluster.children[i]];
      if (is_root) size += clusters[cluster.children[i]].size;
    }
    marked[c] = cluster.stability >= below && size <= selection.max_cluster_size &&
                (!is_root || selection.allows_single_cluster);
    best[c] = marked[c] ? cluster.stability : below;
  }
  return marked;
}

std::vector<bool> Leaves(const std::vector<Cluster>& clusters) {
  std::vector<bool> marked;
  for (const Cluster& cluster : clusters) {
    marked.push_back(cluster.is_leaf() && cluster.parent != kNone);
  }
  return marked;
}

// Moves each chosen cluster that was born nearer than epsilon up to one that was born farther.
std::vector<bool> RaisedToEpsilon(const std::vector<Cluster>& clusters,
                                  const std::vector<int32_t>& chosen, Selection selection) {
  const int32_t root = clusters.size() - 1;
  std::vector<bool> marked(clusters.size());
  std::vector<int32_t> raised(clusters.size(), root);
  marked[root] = chosen[root] == root;
  for (int32_t c = root - 1; c >= 0; --c) {
    const int32_t parent = clusters[c].parent;
    if (parent == root) {
      raised[c] = selection.allows_single_cluster ? root : c;
    } else {
      raised[c] = 1 / clusters[parent].birth > selection.epsilon ? parent : raised[parent];
    }
    if (chosen[c] == c) marked[1 / clusters[c].birth < selection.epsilon ? raised[c] : c] = true;
  }
  return marked;
}

// The clusters in the order of scikit-learn's labels: breadth first in the dendrogram, whose left
// branches lie towards `first_row` in the spanning tree.
std::vector<int32_t> InLabelOrder(const CondensedTree& tree, int32_t first_row) {
  struct Place {
    int32_t entry;      // The cluster's row that is nearest to `first_row` in the spanning tree.
    int32_t depth = 0;  // Of its birth.
    int32_t offset = 0, left_offset = 0;  // The rows before it, by `children` and from the left.
  };
  const std::vector<Cluster>& clusters = tree.clusters;
  std::vector<Place> places(clusters.size(), {first_row});
  for (int32_t c = clusters.size() - 1; c >= 0; --c) {
    if (clusters[c].is_leaf()) continue;
    const auto [a, b] = clusters[c].children;
    places[a].offset = places[c].offset, places[b].offset = places[c].offset + clusters[a].size;
  }
  for (int32_t c = clusters.size() - 1; c >= 0; --c) {
    const Cluster& cluster = clusters[c];
    if (cluster.is_leaf()) continue;
    int32_t entry = places[c].entry;
    while (tree.ClusterOf(entry) == c) entry = tree.AnchorOf(entry);
    const int side = places[tree.ClusterOf(entry)].offset >= places[cluster.children[1]].offset;
    Place &left = places[cluster.children[side]], &right = places[cluster.children[!side]];
    left.entry = entry, right.entry = cluster.ends[!side];
    left.depth = right.depth = places[c].depth + cluster.groups + 1;
    left.left_offset = places[c].left_offset;
    right.left_offset = left.left_offset + clusters[cluster.children[side]].size;
  }
  std::vector<int32_t> order(clusters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int32_t c) { return std::pair(places[c].depth, places[c].left_offset); });
  return order;
}

}  // namespace

std::vector<Lifetime> ExtractClusters(std::span<const int32_t> ends,
                                      std::span<const double> weights, Selection selection,
                                      std::span<int32_t> labels, std::span<double> probabilities) {
  const auto is_row = [&](int32_t row) { return row >= 0 && row < std::ssize(labels); };
  if (ends.size() != 2 * weights.size() || probabilities.size() != labels.size() ||
      !std::ranges::all_of(ends, is_row)) {
    throw std::invalid_argument("the edges do not fit the rows");
  }
  const std::span<double> densities = probabilities;
  const CondensedTree tree(ends, weights, selection.min_cluster_size, densities);
  const std::vector<Cluster>& clusters = tree.clusters;
  std::vector<int32_t> chosen =
      Topmost(clusters, selection.leaves ? Leaves(clusters) : ByExcessOfMass(clusters, selection));
  if (selection.epsilon > 0 && !clusters.empty()) {
    chosen = Topmost(clusters, RaisedToEpsilon(clusters, chosen, selection));
  }

  std::vector<Lifetime> lifetimes;
  std::vector<int32_t> label_of(clusters.size(), kNone);
  for (const int32_t c : InLabelOrder(tree, ends.empty() ? 0 : std::ranges::min(ends))) {
    if (chosen[c] == c) {
      // The root has no birth, so it keeps only its densest rows, or those within epsilon.
      const double cut = selection.epsilon > 0 ? 1 / selection.epsilon : clusters[c].death;
      label_of[c] = lifetimes.size();
      lifetimes.push_back(
          {clusters[c].parent == kNone ? cut : clusters[c].birth, clusters[c].death});
    } else if (chosen[c] != kNone) {
      label_of[c] = label_of[chosen[c]];
    }
  }
  for (int32_t row = 0; row < std::ssize(labels); ++row) {
    const int32_t label = tree.ClusterOf(row) == kNone ? kNone : label_of[tree.ClusterOf(row)];
    if (label == kNone || densities[row] < lifetimes[label].birth) {
      labels[row] = kNone, probabilities[row] = 0;
    } else {
      const double death = lifetimes[label].death;
      labels[row] = label,
      probabilities[row] = densities[row] >= death ? 1 : densities[row] / death;
    }
  }
  return lifetimes;
}

}  // namespace jaxops::hdbscan
