// The anchors of a level: where its vertices belong in the overall picture.
//
// An anchor is a linear function of the vertex's features, plus what that function misses. Both
// come from the coarsest level (mds.h), and the second is interpolated from level to level. So a
// vertex's own features count where the picture is nearly a projection, and a curled shape is still
// followed.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::umap {

// All arrays are float32.
struct Anchors {
  Array features;    // (vertices, width)
  Array slopes;      // (width, dims)
  Array residuals;   // (vertices, dims)
  Array positions;   // (vertices, dims)
  Array radius;      // (): of the coarsest layout
  double max_radii;  // An anchor stays within this many radii of the centre,
  double reach;      // and this near the position, however extreme the features are.
  Array anchors;     // (vertices, dims)

  int64_t ScratchBytes(const auto&) const { return 0; }

  void Run(const Cpu&, Arena) const;
  void Run(const Gpu&, Arena) const;
};

}  // namespace jaxops::umap
