// The Leiden algorithm, written once for the CPU and the GPU.
//
// A *team* runs it as a sequence of parallel steps, each of which sees all that earlier ones wrote.
// Code between the steps may be run by every thread, so it must read nothing that a step writes.
//   ForEach(count, f)             calls f(i) for every i in [0, count)
//   Sum(count, f), Max(count, f)  also reduce its results. Max is at least 0.
//   Count(count, f)               calls f(i, counter), and returns what they have added to that
//   ForEachChunk(count, f)        calls f(i, group) in every thread of a *group*
//   ForEachRow(level, list, f)    calls f(vertex, row, group) in every thread of a group
//
// A group has rank(), size(), Sum(x) and Max(x). That of a chunk also has an inclusive
// PrefixSum(x). That of a row has Prefetch(address), and Tally(row, key_of, visit), which adds up
// the row's weights by key_of(neighbor, weight), except for kNone. When it has read them all, one
// of the threads calls visit(index, key, sum) for each key, with indices from 0. It returns the
// number of keys.
#pragma once

#include "ops/leiden/aggregation.h"
#include "ops/leiden/input.h"
#include "ops/leiden/moving.h"
#include "ops/leiden/ranking.h"
#include "ops/leiden/refinement.h"

namespace jaxops::leiden {

// Improves the communities of level 0, and returns a level with one vertex for each. `labels` gets
// their numbers. These vertices are parts of parts, so each is connected.
JAXOPS_HD Level Iterate(auto& team, Level level, Modularity modularity, uint32_t salt,
                        int32_t* labels) {
  const int32_t vertices = level.vertices;
  team.ForEach(vertices, [&](int64_t v) { labels[v] = v; });
  while (true) {
    MoveVertices(team, level, modularity, Hash(salt, 2 * level.depth));
    // If no two vertices of a community gain by joining, nothing is lost by keeping them apart.
    if (!Refine(team, level, modularity, Hash(salt, 2 * level.depth + 1))) return level;
    level = Aggregate(team, level);
    team.ForEach(vertices, [&](int64_t v) { labels[v] = level.workspace->parts[labels[v]]; });
  }
}

// With a community for each vertex of `level`, 1 - modularity in units of weight.
JAXOPS_HD Weight Loss(auto& team, Level level, Modularity modularity) {
  const Graph& g = level.graph();
  const Weight cut = SumOverEdges(team, level, [&](int32_t v, int64_t edge) {
    return g.neighbors[edge] == v ? 0 : g.weights[edge];
  });
  // The limit prevents overflow at huge resolutions, where it affects vertices that stay alone.
  return cut + team.Sum(level.vertices, [&](int64_t v) {
    return Min(modularity.Expected(g.strengths[v], g.strengths[v]), 4 * g.strengths[v]);
  });
}

JAXOPS_HD void FindCommunities(auto& team, const Problem& p, const Workspace& w) {
  const auto reject = [&] { team.ForEach(p.vertices, [&](int64_t v) { p.labels[v] = -1; }); };
  const Level first{&w, 0, p.vertices};
  Input input(p);
  if (!input.Measure(team)) return reject();
  team.ForEach(p.vertices, [&](int64_t v) { p.labels[v] = v; });
  int32_t communities = p.vertices;
  Weight last_loss = kLargest<Weight>;
  for (int32_t iteration = 0; iteration != *p.iterations; ++iteration) {
    input.Load(team, first);
    if (iteration == 0 && !IsSymmetric(team, first)) return reject();
    // nvcc 13.0 crashes if this names its type.
    const auto total = team.Sum(p.vertices, [&](int64_t v) {
      first.graph().communities[v] = p.labels[v];
      return first.graph().strengths[v];
    });
    const Modularity modularity{*p.resolution / Max<double>(total, 1)};
    const Level last = Iterate(team, first, modularity, Hash(*p.seed, iteration), p.labels);
    communities = last.vertices;
    if (*p.iterations > 0) continue;
    const Weight loss = Loss(team, last, modularity);
    if (loss >= last_loss - (std::abs(total - loss) >> kToleranceBits)) break;
    last_loss = loss;
  }
  RankBySize(team, w, communities, p.vertices, p.labels);
}

}  // namespace jaxops::leiden
