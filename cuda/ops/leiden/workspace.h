// The scratch memory of the Leiden algorithm.
#pragma once

#include "common/arena.h"

namespace jaxops::leiden {

// Weights are in fixed point, so that their sums do not depend on the order of the terms.
using Weight = int64_t;

// No community. Other negative numbers are valid names.
inline constexpr int32_t kNone = std::numeric_limits<int32_t>::min();

// A vertex's edges. There may be gaps between rows.
struct alignas(16) Row {
  int64_t begin, end;

  JAXOPS_HD int64_t size() const { return end - begin; }
};

// A symmetric graph. Edges from a vertex to itself are to be skipped.
struct Graph {
  Row* rows;
  Weight* strengths;  // The sum of a vertex's weights in the input, with all that it has absorbed.
  int32_t* communities;
  int32_t* neighbors;
  Weight* weights;
};

// While a graph is not in use, its edges hold the hash tables of the other graph's long rows.
JAXOPS_HD constexpr int64_t SlotOfEdge(int64_t edge) { return edge + edge / 4; }

inline constexpr int kMaxScanChunks = 1024;

struct Workspace {
  Graph graphs[2];  // Successive levels alternate between them.

  // By community. Their names range from -vertices to vertices - 1.
  Weight *volumes, *inflows, *outflows;
  uint32_t* lowest_in_community;

  // By vertex.
  int32_t *targets, *parts, *numbers;
  uint32_t* lowest_in_part;
  int64_t* values;    // What one step hands on to the next.
  uint32_t* pending;  // One bit each.

  int32_t *taken, *hubs;  // Lists of vertices.
  int64_t *chunk_sums, *counters;

  static constexpr int kCounters = 3;

  static Workspace Take(Arena& arena, int64_t vertices, int64_t edges) {
    Workspace w;
    const auto take = [&]<class T>(int64_t count, T*& array) { array = arena.take<T>(count); };
    const auto by_vertex = [&](auto*&... arrays) { (take(vertices, arrays), ...); };
    const auto by_community = [&](auto*&... arrays) {
      ((take(2 * vertices, arrays), arrays += arrays ? vertices : 0), ...);
    };
    for (Graph& graph : w.graphs) {
      by_vertex(graph.rows, graph.strengths, graph.communities);
      take(SlotOfEdge(edges), graph.neighbors);
      take(SlotOfEdge(edges), graph.weights);
    }
    by_community(w.volumes, w.inflows, w.outflows, w.lowest_in_community);
    by_vertex(w.targets, w.parts, w.numbers, w.lowest_in_part, w.values, w.taken, w.hubs);
    take(CeilDiv(vertices, 32), w.pending);
    take(kMaxScanChunks, w.chunk_sums);
    take(kCounters, w.counters);
    return w;
  }
};

// One graph of the hierarchy. Level 0 is the input.
struct Level {
  const Workspace* workspace;
  int depth;
  int32_t vertices;

  JAXOPS_HD const Graph& graph() const { return workspace->graphs[depth % 2]; }
  JAXOPS_HD const Graph& spare() const { return workspace->graphs[1 - depth % 2]; }
};

}  // namespace jaxops::leiden
