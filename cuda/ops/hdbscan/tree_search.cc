// Each row searches depth first, lightest child first. A box is ranked like a row that lies at its
// nearest point and has its smallest core distance and index, so no row in it ranks before it.
#include "ops/hdbscan/tree_search.h"

#include "common/slicer.h"
#include "ops/hdbscan/lane_links.h"
#include "ops/knn/tree/traversal.h"

namespace jaxops::hdbscan {
namespace {

using knn::kFanOut;
static_assert(kFanOut == Lanes::kCount);

template <class T, class C>
void SummarizeRows(const Device& device, TreeSearch<T, C> search) {
  ForEach(device, search.tree.positions, [=] JAXOPS_HD(int64_t position) {
    const int64_t member = int64_t{search.tree.first_leaf} * kFanOut + position;
    const int32_t row = search.tree.rows[position];
    search.cores[member] = row < 0 ? kInfinity<T> : search.forest.cores[row];
    search.components[member] = row < 0 ? search.kEmpty : search.forest.components[row];
  });
}

// Summarizes `count` leaves or nodes from number `first`, and the empty siblings of the last.
template <class T, class C>
void SummarizeLevel(const Device& device, TreeSearch<T, C> search, int32_t first, int32_t count) {
  ForEach(device, RoundUp(count, kFanOut), [=] JAXOPS_HD(int64_t i) {
    const int64_t members = (first + i) * kFanOut;
    T core = kInfinity<T>;
    int32_t component = search.kEmpty;
    for (int m = 0; m < (i < count ? kFanOut : 0); ++m) {
      const int32_t other = search.components[members + m];
      core = Min(core, search.cores[members + m]);
      if (other == search.kEmpty || other == component) continue;
      component = component == search.kEmpty ? other : search.kMixed;
    }
    // Node i is member i - 1.
    search.cores[first + i - 1] = core, search.components[first + i - 1] = component;
  });
}

// The search of the row at one position.
template <class T, class C>
class Descent {
 public:
  JAXOPS_LANES Descent(const TreeSearch<T, C>& search, int32_t position, int32_t row)
      : search_(search),
        tree_(search.tree),
        query_(tree_.coordinates_of(position / kFanOut, 0) + position % kFanOut),
        core_(search.forest.cores[row]),
        component_(search.forest.components[row]) {}

  // Opens no box that is heavier than `limit`.
  JAXOPS_LANES RowState<T> Run(RowState<T> state, T limit) const {
    constexpr int kMaxDepth = 5;  // 2^30 positions make 32^5 leaves.
    LaneLinks<T> path[kMaxDepth];
    Link<T> best = state.candidate;
    T skipped = kInfinity<T>;  // The lightest box that only the limit ruled out.
    int32_t node = 0, depth = 0;
    RankChildren(node, path[0]);
    while (depth >= 0) {
      const T weight = path[depth].LowestWeight();
      const bool may_win = weight <= best.weight && weight < kInfinity<T>;
      if (may_win && weight > limit) skipped = Min(skipped, weight);
      const Link<T> box = may_win && weight <= limit ? path[depth].FirstOf(weight) : best;
      if (!(box < best)) {
        node = tree_.Parent(node), --depth;
        continue;
      }
      const int32_t child = tree_.FirstChild(node) + path[depth].Remove(box.row);
      if (child < tree_.first_leaf) {
        RankChildren(node = child, path[++depth]);
      } else {
        best = OpenLeaf(child, best);
      }
    }
    return {best, Max(state.floor, Min(skipped, best.weight)), best.weight < skipped};
  }

 private:
  JAXOPS_LANES void RankChildren(int32_t node, LaneLinks<T>& links) const {
    const C *lows = tree_.lows(node, 0), *highs = tree_.highs(node, 0);
    Rank(node, tree_.min_rows_of(node), links, [&](int j, int i, C query) {
      return Clamp(query, lows[j * 2 * kFanOut + i], highs[j * 2 * kFanOut + i]);
    });
  }

  JAXOPS_LANES Link<T> OpenLeaf(int32_t node, Link<T> best) const {
    const int32_t leaf = node - tree_.first_leaf;
    const C* coordinates = tree_.coordinates_of(leaf, 0);
    LaneLinks<T> links;
    Rank(node, reinterpret_cast<const uint32_t*>(tree_.rows_of(leaf)), links,
         [&](int j, int i, C) { return coordinates[j * kFanOut + i]; });
    return links.Improve(best);
  }

  // target(j, i, query's coordinate) is coordinate j of member i. The arithmetic is that of knn's
  // traversal, so a distance has the same bits here as in the lists.
  template <class Target>
  JAXOPS_LANES void Rank(int64_t node, const uint32_t* rows, LaneLinks<T>& links,
                         Target target) const {
    Lanes::Values<double> sums = {};
    const auto add_up = [&](bool manhattan) {
      for (int j = 0; j < tree_.dims; ++j) {
        const C query = query_[j * kFanOut];
        Lanes::Each([&](int i) {
          sums[i] = knn::AddTerm(manhattan, sums[i], double{query} - target(j, i, query));
        });
      }
    };
    SumsAbsoluteDifferences(search_.metric) ? add_up(true) : add_up(false);
    if (TakesSqrt(search_.metric)) Lanes::Each([&](int i) { sums[i] = std::sqrt(sums[i]); });
    if (HasCosineEpilogue(search_.metric)) {
      Lanes::Each([&](int i) { sums[i] = knn::FinishCosine(sums[i]); });
    }
    const T* cores = search_.cores + node * kFanOut;
    const int32_t* components = search_.components + node * kFanOut;
    Lanes::Each([&, core = core_, component = component_](int i) {
      links.Set(i, components[i] != component, Max(core, cores[i]), sums[i], rows[i]);
    });
  }

  const TreeSearch<T, C>& search_;
  const knn::Tree<C>& tree_;
  const C* query_;
  T core_;
  int32_t component_;
};

template <class T, class C>
struct SearchFromPosition {
  TreeSearch<T, C> search;

  JAXOPS_LANES void operator()(int64_t position) const {
    const Forest<T>& forest = search.forest;
    const int32_t row = search.tree.rows[position];
    if (row < 0) return;
    // The limit falls while rows search. That changes their work, but not which edge is the exit.
    const T limit = Lanes::Agreed(forest.Limit(row));
    if (!forest.MustSearch(row, limit)) return;
    const RowState<T> state = Descent<T, C>(search, position, row).Run(forest.states[row], limit);
    Lanes::Once([&] { forest.Record(row, state); });
  }
};

}  // namespace

template <class T, class C>
void TreeSearch<T, C>::Run(const Device& device) const {
  SummarizeRows(device, *this);
  for (int32_t level = tree.first_leaf, count = tree.leaves(); level > 0;
       level = tree.Parent(level), count = CeilDiv(count, kFanOut)) {
    SummarizeLevel(device, *this, level, count);
  }
  // Most positions may have nothing to do, so their time says little about the next slice.
  constexpr double kMaxSlice = 1 << 20;
  Slicer(1e4 * tree.dims, 1, kMaxSlice).Run(device, tree.positions, [&](int64_t first, int64_t n) {
    ForEachWithLanes(device, first, n, SearchFromPosition<T, C>{*this});
  });
}

template void TreeSearch<float, float>::Run(const Device&) const;
template void TreeSearch<float, double>::Run(const Device&) const;
template void TreeSearch<double, double>::Run(const Device&) const;

}  // namespace jaxops::hdbscan
