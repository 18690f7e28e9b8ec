// A random order of the rows: the included ones sorted by a hash, and then the others.
#pragma once

#include "ops/umap/offsets.h"

namespace jaxops::umap {

struct Shuffle {
  Array included;  // (rows), bool
  Array seed;      // ()
  Array rows;      // (rows): the row at each place in the order
  Array vertices;  // (rows): the place of each row
  Array count;     // (): the number of included rows

  int64_t buckets() const { return CeilDiv(included.size(), 4); }

  struct Scratch {
    int32_t *bucket_offsets, *excluded_before, *bucketed;
    int64_t* chunk_sums;
  };

  Scratch TakeScratch(Arena& arena) const {
    return {arena.take<int32_t>(buckets() + 1), arena.take<int32_t>(included.size() + 1),
            arena.take<int32_t>(included.size()), TakeChunkSums(arena, included.size())};
  }

  int64_t ScratchBytes(const auto&) const { return BytesTakenBy(*this); }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
