// Aggregation: makes the next level, with one vertex for each part. The vertices are in the order
// of their lowest members, and stay in their communities.
#pragma once

#include "ops/leiden/scan.h"
#include "ops/leiden/worklist.h"

namespace jaxops::leiden {

// Afterwards, `parts` holds each vertex's number in the next level.
JAXOPS_HD Level Aggregate(auto& team, Level level) {
  const Workspace& w = *level.workspace;
  const Graph &fine = level.graph(), &coarse = level.spare();

  // The lowest vertex has the highest complement.
  team.ForEach(level.vertices, [&](int64_t v) {
    w.lowest_in_part[v] = w.lowest_in_community[v] = w.lowest_in_community[~v] = 0;
    coarse.rows[v] = {};
    coarse.strengths[v] = 0;
  });
  team.ForEach(level.vertices, [&](int64_t v) {
    AtomicMax(w.lowest_in_part[w.parts[v]], ~v);
    AtomicMax(w.lowest_in_community[fine.communities[v]], ~v);
  });
  const auto lowest = [&](int64_t v) -> int32_t { return ~w.lowest_in_part[w.parts[v]]; };
  const int32_t parts = Scan(
      team, w, level.vertices, [&](int64_t v) { return lowest(v) == v; },
      [&](int64_t v, int64_t before) { w.numbers[v] = before; });
  const Level next{&w, level.depth + 1, parts};

  // A part's row is first the rows of its members, one after another in any order.
  team.ForEach(level.vertices, [&](int64_t v) {
    const int32_t first = lowest(v), part = w.parts[v] = w.numbers[first];
    w.values[v] = AtomicAdd(coarse.rows[part].end, fine.rows[v].size());
    AtomicAdd(coarse.strengths[part], fine.strengths[v]);
    if (v != first) return;
    coarse.communities[part] = w.numbers[~w.lowest_in_community[fine.communities[v]]];
  });
  Scan(
      team, w, parts, [&](int64_t part) { return coarse.rows[part].end; },
      [&](int64_t part, int64_t before) {
        coarse.rows[part] = {before, before + coarse.rows[part].end};
      });
  team.ForEachRow(level, AllOf(level), [&](int32_t v, Row row, auto& group) {
    const int64_t shift = coarse.rows[w.parts[v]].begin + w.values[v] - row.begin;
    for (int64_t edge = row.begin + group.rank(); edge < row.end; edge += group.size()) {
      coarse.neighbors[edge + shift] = w.parts[fine.neighbors[edge]];
      coarse.weights[edge + shift] = fine.weights[edge];
    }
  });

  // Then its parallel edges are merged in place.
  team.ForEachRow(next, AllOf(next), [&](int32_t part, Row row, auto& group) {
    const int64_t size = group.Tally(
        row, [&](int32_t other, Weight) { return other == part ? kNone : other; },
        [&](int64_t index, int32_t other, Weight weight) {
          coarse.neighbors[row.begin + index] = other;
          coarse.weights[row.begin + index] = weight;
        });
    if (group.rank() == 0) coarse.rows[part].end = row.begin + size;
  });
  return next;
}

}  // namespace jaxops::leiden
