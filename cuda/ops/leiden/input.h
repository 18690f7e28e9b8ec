// Checks the input graph, and converts it to level 0.
#pragma once

#include "ops/leiden/leiden.h"
#include "ops/leiden/modularity.h"
#include "ops/leiden/worklist.h"

namespace jaxops::leiden {

class Input {
 public:
  JAXOPS_HD explicit Input(const Problem& problem) : p_(problem) {}

  // Chooses the unit of the weights. Returns false if any number is out of its range.
  JAXOPS_HD bool Measure(auto& team) {
    const int64_t edges = p_.offsets[p_.vertices];
    if (!IsAllowed(*p_.resolution) || p_.offsets[0] != 0 || edges > p_.capacity) return false;
    if (team.Sum(p_.vertices, [&](int64_t v) { return p_.offsets[v] > p_.offsets[v + 1]; })) {
      return false;
    }
    // Floats that are not negative have the order of their bits.
    const double largest = BitCast<double>(team.Max(edges, [&](int64_t edge) {
      const double x = weight(edge);
      const bool has_end = uint32_t(p_.neighbors[edge]) < uint32_t(p_.vertices);
      return x == 0 ? 0 : BitCast<int64_t>(IsAllowed(x) && has_end ? x : kInfinity<double>);
    }));
    inverse_ = 1 / Max(largest, 0x1p-1022);
    full_weight_ = Weight{1} << kTotalBits;
    for (int64_t rest = edges; rest > 0; rest /= 2) full_weight_ /= 2;
    return IsFinite(largest);
  }

  // Fills in all of the level but its communities.
  JAXOPS_HD void Load(auto& team, Level level) const {
    const Graph& g = level.graph();
    team.ForEach(p_.vertices, [&](int64_t v) { g.rows[v] = {p_.offsets[v], p_.offsets[v + 1]}; });
    team.ForEachRow(level, AllOf(level), [&](int32_t v, Row row, auto& group) {
      Weight strength = 0;
      for (int64_t edge = row.begin + group.rank(); edge < row.end; edge += group.size()) {
        const double x = weight(edge);
        // However light an edge is, it keeps a weight.
        const Weight fixed = x > 0 ? Max<Weight>(x * inverse_ * full_weight_, 1) : 0;
        g.neighbors[edge] = x > 0 ? p_.neighbors[edge] : v;
        g.weights[edge] = fixed;
        strength += fixed;
      }
      strength = group.Sum(strength);
      if (group.rank() == 0) g.strengths[v] = strength;
    });
  }

 private:
  JAXOPS_HD static bool IsAllowed(double x) { return x >= 0 && IsFinite(x); }

  JAXOPS_HD double weight(int64_t edge) const {
    return p_.has_double_weights ? static_cast<const double*>(p_.weights)[edge]
                                 : static_cast<const float*>(p_.weights)[edge];
  }

  const Problem& p_;
  double inverse_ = 0, full_weight_ = 0;
};

// The sum of term(vertex, edge) over all edges.
JAXOPS_HD int64_t SumOverEdges(auto& team, Level level, auto term) {
  int64_t* sums = level.workspace->values;
  team.ForEachRow(level, AllOf(level), [&](int32_t v, Row row, auto& group) {
    int64_t sum = 0;
    for (int64_t edge = row.begin + group.rank(); edge < row.end; edge += group.size()) {
      sum += term(v, edge);
    }
    sum = group.Sum(sum);
    if (group.rank() == 0) sums[v] = sum;
  });
  return team.Sum(level.vertices, [&](int64_t v) { return sums[v]; });
}

// The hashes of an edge and its reverse cancel. Any others do so with a chance of about 2^-31.
JAXOPS_HD bool IsSymmetric(auto& team, Level level) {
  const Graph& g = level.graph();
  return 0 == SumOverEdges(team, level, [&](int32_t v, int64_t edge) {
           const int32_t u = g.neighbors[edge];
           const Weight weight = g.weights[edge];
           const uint32_t ends = Hash(Hash(1, Min(u, v)), Max(u, v));
           return ((u > v) - (u < v)) * int64_t{Hash(Hash(ends, weight >> 32), weight) >> 1};
         });
}

}  // namespace jaxops::leiden
