// Lloyd's iterations of k-means. On a CPU one call runs them all. On a GPU it runs a few, and the
// caller repeats it while it says that more are needed.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::kmeans {

// One call passes this on to the next. It starts as zeros.
struct Course {
  int32_t iterations;
  int32_t has_settled;  // The centres no longer move to the means.
  int32_t has_ended;
  int32_t steps;  // Assignments, also those that only follow the filling of empty clusters.
};

struct Lloyd {
  Array old_course, old_centres;
  Array x;        // (rows, dims)
  Array weights;  // (rows), or absent
  Array where;    // (rows), or absent
  Array seed;     // (), uint32
  int32_t max_iterations;
  double tolerance;  // Of the sum of the centres' squared moves, relative to the mean variance.
  bool fills_empty_clusters;
  // These three are updated in place. The first is given as false, so a cancelled call ends the
  // loop.
  Array continues;  // (), bool
  Array course;     // A Course, as int32.
  Array centres;    // (clusters, dims)
  Array inertia;    // ()
  Array labels;     // (rows)

  int64_t ScratchBytes(const Cpu&) const;
  int64_t ScratchBytes(const Gpu&) const;
  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::kmeans
