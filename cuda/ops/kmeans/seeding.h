// Greedy k-means++, which chooses the first centres among the rows.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::kmeans {

struct Seeding {
  Array x;        // (rows, dims)
  Array weights;  // (rows), or absent
  Array where;    // (rows), or absent
  Array seed;     // (), uint32
  Array centres;  // (clusters, dims). They are NaN if no row has a weight.

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::kmeans
