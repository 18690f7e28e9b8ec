// What a CPU remembers from one assignment to the next, as in Yinyang k-means. Each row has an
// upper bound on the distance of its centre, and for each group of centres a lower bound on the
// distances of the others. When the centres drift, the bounds give way by as much. A group whose
// bound stays above the upper one need not be multiplied.
#pragma once

#include "common/arena.h"

namespace jaxops::kmeans {

// The distances have the scale of the rounded rows.
struct DistanceBounds {
  int group_size, groups;
  float *uppers, *lowers;        // (batch, rows), and (batch, rows, groups)
  float *drifts, *group_drifts;  // (batch, centres), and the largest of each (batch, groups)

  // There are few enough groups that their bounds take about as much memory as a row.
  static DistanceBounds Take(Arena& scratch, int64_t batch, int64_t rows, int64_t dims,
                             int64_t centres, int panel) {
    const int group_size = RoundUp(CeilDiv(centres, Max<int64_t>(dims, 16)), panel);
    const int groups = CeilDiv(centres, group_size);
    return {group_size,
            groups,
            scratch.take<float>(batch * rows),
            scratch.take<float>(batch * rows * groups),
            scratch.take<float>(batch * centres),
            scratch.take<float>(batch * groups)};
  }

  static float Raised(float upper, float drift) { return (upper + drift) * (1 + 0x1p-22f); }
  static float Lowered(float lower, float drift) { return (lower - drift) * (1 - 0x1p-22f); }
};

}  // namespace jaxops::kmeans
