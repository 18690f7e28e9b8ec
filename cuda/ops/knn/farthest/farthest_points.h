// Farthest point sampling. See docs/internals/spatial-tree.md.
#pragma once

#include <optional>

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::knn {

enum class SamplingMethod { kScan, kTree, kResident };

struct FarthestPoints {
  Array data;                            // (rows, dims)
  Array start;                           // ()
  Array where;                           // (rows), optional
  std::optional<SamplingMethod> method;  // Overrides the cost model.
  Array indices;                         // (count)

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::knn
