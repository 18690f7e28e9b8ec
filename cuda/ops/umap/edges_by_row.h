// Turns the result of memberships.h into a symmetric graph in CSR format.
//
// A row has its own neighbours first, in their order. Its incoming edges follow: the rows that list
// it without being listed by it, in ascending order.
#pragma once

#include "ops/umap/graph.h"

namespace jaxops::umap {

struct EdgesByRow {
  Array neighbors, weights, mutual;  // (rows, width)
  Array labels;                      // (rows), optional: classes, of any integer type
  Array cross_class_factor;          // (), with labels: the factor on an edge between two classes
  GraphArrays graph;                 // Its capacity is 2 * rows * width.

  // One thread sorts this many incoming edges. A row with more is a hub.
  static constexpr int kRun = 32;

  struct HubRun {
    int32_t row, number;
  };

  struct Scratch {
    int32_t *outgoing, *incoming;
    int64_t* chunk_sums;
    int64_t* run_count;
    HubRun* runs;  // Those of the hubs.
    char* strongest;
  };

  // A hub's runs are more than half full on average.
  int64_t max_runs() const { return neighbors.size() / (kRun / 2); }

  Scratch TakeScratch(Arena& arena) const {
    const int64_t rows = neighbors.dim(0);
    return {arena.take<int32_t>(rows),
            arena.take<int32_t>(rows),
            TakeChunkSums(arena, rows),
            arena.take<int64_t>(1),
            arena.take<HubRun>(max_runs()),
            arena.take<char>(labels.present ? rows * weights.dtype.bytes : 0)};
  }

  int64_t ScratchBytes(const auto&) const { return BytesTakenBy(*this); }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
