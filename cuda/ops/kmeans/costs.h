// The cost of a row is its weight times its squared distance from the nearest centre. A tree of
// their sums gives the inertia, and draws rows in proportion to their costs.
#pragma once

#include "ops/kmeans/assignment.h"

namespace jaxops::kmeans {

struct Costs {
  static constexpr int kBits = 6, kChildren = 1 << kBits, kMaxLevels = 7;

  int levels;
  int64_t firsts[kMaxLevels + 1];  // Of each level's nodes. The rows come first.
  double* nodes;
  double* squares;  // (batch, rows): the squared distances.

  static Costs Take(Arena& scratch, int64_t batch, int64_t rows) {
    Costs costs{};
    for (int64_t width = rows;; width = CeilDiv(width, kChildren)) {
      costs.firsts[costs.levels + 1] = costs.firsts[costs.levels] + width;
      ++costs.levels;
      if (width == 1) break;
    }
    costs.nodes = scratch.take<double>(batch * costs.firsts[costs.levels]);
    costs.squares = scratch.take<double>(batch * rows);
    return costs;
  }

  JAXOPS_HD int64_t width(int level) const { return firsts[level + 1] - firsts[level]; }
  JAXOPS_HD double* at(int64_t element, int level) const {
    return nodes + element * firsts[levels] + firsts[level];
  }

  JAXOPS_HD double total(int64_t element) const { return *at(element, levels - 1); }
  JAXOPS_HD bool can_draw(int64_t element) const { return total(element) > 0; }

  // Maps a number in (0, 1) to a row whose cost is not 0.
  JAXOPS_HD int64_t Draw(int64_t element, double fraction) const {
    double rest = fraction * total(element);
    int64_t node = 0;
    for (int level = levels - 2; level >= 0; --level) {
      const int64_t first = node * kChildren;
      const double* children = at(element, level) + first;
      const int count = Min<int64_t>(width(level) - first, kChildren);
      const double target = rest;
      double before = 0;
      JAXOPS_UNROLL_BY(8)
      for (int i = 0; i < count; before += children[i++]) {
        if (children[i] > 0 && !(before > target)) node = first + i, rest = target - before;
      }
    }
    return node;
  }
};

// Whether the distances replace those from before, or lower them.
enum class Centres { kAll, kAdded };

// Takes the distances from the centres of the rows' labels. If there are no centres yet, the costs
// are the weights.
template <class D, class T>
void ComputeCosts(const D& device, Condition, const Costs& costs, const Assignment<T>& assignment,
                  Points<T> centres, Centres which = Centres::kAll);

}  // namespace jaxops::kmeans
