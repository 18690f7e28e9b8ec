// Refinement: divides each community into connected parts, which the next level moves as a whole.
//
// Each vertex starts as a part of its own, and has one turn to join a neighbour's part if it is
// still alone. No vertex ever leaves a part that others have joined, so parts stay connected.
#pragma once

#include "ops/leiden/modularity.h"
#include "ops/leiden/worklist.h"

namespace jaxops::leiden {

// Sets `parts`, and returns whether any vertex has joined another.
JAXOPS_HD bool Refine(auto& team, Level level, Modularity modularity, uint32_t salt) {
  const Workspace& w = *level.workspace;
  const Graph& g = level.graph();
  team.ForEach(level.vertices, [&](int64_t v) {
    w.parts[v] = v;
    w.volumes[v] = g.strengths[v];
    w.targets[v] = kNone;
  });
  const Worklist worklist(team, level);
  int64_t joined = 0;
  for (uint32_t turn = 0; turn < 1 << kTurnBits; ++turn) {
    const auto may_move = [&](int32_t v) {
      return Hash(salt, v) >> (32 - kTurnBits) == turn && w.volumes[v] == g.strengths[v];
    };
    const VertexList list = worklist.Take(team, may_move);
    team.ForEachRow(level, list, [&](int32_t v, Row row, auto& group) {
      const int32_t community = g.communities[v];
      const Weight strength = g.strengths[v];
      Choice best(salt);
      group.Tally(
          row,
          [&](int32_t u, Weight) {
            const int32_t part = w.parts[u];
            group.Prefetch(w.volumes + part);
            return (g.communities[u] == community) & (u != v) ? part : kNone;
          },
          [&](int64_t, int32_t part, Weight weight) {
            // Vertices that move in the same turn follow only lower ones, so there is no cycle.
            if (part > v && may_move(part)) return;
            best.Offer(part, weight - modularity.Expected(strength, w.volumes[part]));
          });
      best.Combine(group);
      if (group.rank() == 0 && best.score() > 0) w.targets[v] = best.community();
    });
    joined += team.Sum(list.size, [&](int64_t i) {
      const int32_t v = list[i];
      int32_t part = v;
      while (w.targets[part] != kNone) part = w.targets[part];
      if (part == v) return false;
      w.parts[v] = part;
      AtomicAdd(w.volumes[part], g.strengths[v]);
      return true;
    });
  }
  return joined > 0;
}

}  // namespace jaxops::leiden
