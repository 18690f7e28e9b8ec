// PCA: projects rows onto the leading principal axes of a sample of them. Subspace iteration finds
// the axes.
//
// The origin is the median of a few sampled rows, and the unit is a power of two near the typical
// difference from it. So the result is finite float32, whatever the rows' offset and scale.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::umap {

struct PrincipalComponents {
  Array rows;          // (rows, width)
  Array sample;        // (samples, width), in the dtype of the rows
  Array sample_count;  // (): only the first sample_count are used, or all if there are fewer
  Array seed;          // ()
  int64_t iterations;
  bool normalizes;  // Whether each row is first scaled to unit length.
  double bound;     // Coordinates are clipped to this many units, which limits an outlier's effect.
  Array components;  // (rows, columns), float32

  // A product computes this many columns at once.
  static constexpr int kTile = 16;

  struct Scratch {
    double *origin, *unit, *products;
    int32_t* exponents;
    float *centred, *transposed, *axes, *scores;
  };

  Scratch TakeScratch(Arena& arena) const {
    const int64_t samples = sample.dim(0), width = sample.dim(1);
    const int64_t columns = RoundUp(components.dim(1), kTile);
    return {arena.take<double>(width),          arena.take<double>(1),
            arena.take<double>(2 * columns),    arena.take<int32_t>(samples),
            arena.take<float>(sample.size()),   arena.take<float>(sample.size()),
            arena.take<float>(width * columns), arena.take<float>(samples * columns)};
  }

  int64_t ScratchBytes(const auto&) const { return BytesTakenBy(*this); }

  void Run(const Cpu&, Arena scratch) const;
  void Run(const Gpu&, Arena scratch) const;
};

}  // namespace jaxops::umap
