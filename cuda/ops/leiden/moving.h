// Local moving: vertices change to the communities that raise modularity most.
//
// Many vertices move in each round. A move is made only if it would still gain after all others
// that can harm it, so no round lowers modularity.
#pragma once

#include "ops/leiden/modularity.h"
#include "ops/leiden/worklist.h"

namespace jaxops::leiden {

// `targets` holds the community that a vertex proposes to join, and `values` the weight of its
// edges to that community less those to its own.
struct MovingRound {
  const Workspace& w;
  const Graph& g;
  Modularity modularity;
  Worklist worklist;
  uint32_t salt;

  static constexpr int64_t kRefused = std::numeric_limits<int64_t>::min();

  JAXOPS_HD void Propose(int32_t v, Row row, auto& group) const {
    const int32_t own = g.communities[v];
    const Weight strength = g.strengths[v];
    Weight inside = 0;
    Choice best(salt);
    group.Tally(
        row,
        [&](int32_t u, Weight weight) {
          const int32_t community = g.communities[u];
          group.Prefetch(w.volumes + community);
          inside += (community == own) & (u != v) ? weight : 0;
          return community == own ? kNone : community;
        },
        [&](int64_t, int32_t community, Weight weight) {
          best.Offer(community, weight - modularity.Expected(strength, w.volumes[community]));
        });
    inside = group.Sum(inside);
    best.Combine(group);
    if (group.rank() != 0) return;
    // The name ~v is for a community that v founds.
    if (best.score() <= 0 && w.volumes[~v] == 0) best.Offer(~v, 0);
    const Weight staying = inside - modularity.Expected(strength, w.volumes[own] - strength);
    if (best.score() <= staying) return;
    const int32_t target = w.targets[v] = best.community();
    w.values[v] = best.score() + modularity.Expected(strength, w.volumes[target]) - inside;
    AtomicAdd(w.inflows[target], strength);
    AtomicAdd(w.outflows[own], strength);
  }

  // Assumes the worst: that all other proposals to join the target or to leave the own community
  // succeed. Of two neighbours, only the later one in a random order has to allow for the other.
  JAXOPS_HD void Decide(int32_t v, Row row, auto& group) const {
    const int32_t own = g.communities[v], target = w.targets[v];
    const Weight strength = g.strengths[v];
    const Weight gain =
        w.values[v] + modularity.Expected(strength, w.volumes[own] - w.outflows[own]) -
        modularity.Expected(strength, w.volumes[target] + w.inflows[target] - strength);
    Weight harm = 0;
    for (int64_t edge = row.begin + group.rank(); edge < row.end; edge += group.size()) {
      const int32_t u = g.neighbors[edge], its_target = w.targets[u];
      if (its_target == kNone || Hash(salt, u) >= Hash(salt, v)) continue;
      harm += g.weights[edge] * ((g.communities[u] == target) + (its_target == own));
    }
    if (gain > group.Sum(harm)) {
      for (int64_t edge = row.begin + group.rank(); edge < row.end; edge += group.size()) {
        const int32_t u = g.neighbors[edge];
        if (u != v && g.communities[u] != target) worklist.Add(u);
      }
    } else if (group.rank() == 0) {
      w.values[v] = kRefused;
      worklist.Add(v);
    }
  }

  // Returns a vote for smaller rounds. The votes cancel if a third of the proposals are refused.
  JAXOPS_HD int Apply(int32_t v) const {
    const int32_t own = g.communities[v], target = w.targets[v];
    if (target == kNone) return 0;
    w.targets[v] = kNone;
    AtomicStore(w.inflows[target], Weight{0});
    AtomicStore(w.outflows[own], Weight{0});
    if (w.values[v] == kRefused) return 2;
    g.communities[v] = target;
    AtomicAdd(w.volumes[target], g.strengths[v]);
    AtomicAdd(w.volumes[own], -g.strengths[v]);
    return -1;
  }
};

JAXOPS_HD void MoveVertices(auto& team, Level level, Modularity modularity, uint32_t salt) {
  const Workspace& w = *level.workspace;
  const Graph& g = level.graph();
  team.ForEach(level.vertices, [&](int64_t v) {
    w.targets[v] = kNone;
    w.volumes[v] = w.inflows[v] = w.outflows[v] = 0;
    w.volumes[~v] = w.inflows[~v] = w.outflows[~v] = 0;
  });
  team.ForEach(level.vertices,
               [&](int64_t v) { AtomicAdd(w.volumes[g.communities[v]], g.strengths[v]); });
  const Worklist worklist(team, level);
  // A round takes one in 2^backoff of the waiting vertices.
  for (uint32_t number = 0, backoff = 0; number < kRoundsPerLevel; ++number) {
    const MovingRound round{w, g, modularity, worklist, Hash(salt, number)};
    const VertexList list =
        worklist.Take(team, [&](int32_t v) { return Hash(round.salt, v) <= ~0u >> backoff; });
    if (list.size == 0 && backoff == 0) return;
    team.ForEachRow(level, list,
                    [&](int32_t v, Row row, auto& group) { round.Propose(v, row, group); });
    team.ForEachRow(level, list, [&](int32_t v, Row row, auto& group) {
      if (w.targets[v] != kNone) round.Decide(v, row, group);
    });
    const int64_t votes = team.Sum(list.size, [&](int64_t i) { return round.Apply(list[i]); });
    backoff = Clamp<int>(backoff + (votes > 0 ? 1 : -1), 0, 31);
  }
}

}  // namespace jaxops::leiden
