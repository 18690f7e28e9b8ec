// Finds rows' lightest links to other components by comparing them with all rows: first in the
// screen, if the metric has a product form, and then exactly for the few rows that it leaves.
#pragma once

#include "ops/distances/distances.h"
#include "ops/hdbscan/forest.h"
#include "ops/hdbscan/screen.h"

namespace jaxops::hdbscan {

template <class T, Platform kPlatform>
struct ScanSearch {
  using Processor = std::conditional_t<kPlatform == Platform::kGpu, Gpu, Cpu>;

  // The exact scan reduces a row of distances in chunks of this many.
  static constexpr int kChunk = 2048;

  Forest<T> forest;
  distances::Metric metric;
  distances::Points<T> points;  // Or the matrix of precomputed distances.
  bool screens;
  int32_t block_queries, chunks;
  int32_t *searchers, *searcher_count;
  T* block;          // (block_queries, rows)
  Link<T>* partial;  // (block_queries, chunks)
  double* centre;
  uint64_t* magnitude;  // The bits of the largest centred coordinate.
  Screen<kPlatform> screen;

  ScanSearch(Arena& scratch, Forest<T> forest, distances::Metric metric,
             distances::Points<T> points)
      : forest(forest), metric(metric), points(points), screens(TraitsOf(metric).filter), screen{} {
    const int64_t rows = forest.rows;
    // At least one tile of ComputeDistances. Fewer rows never need more, so padding is safe.
    const int64_t elements = Max(64 * rows, Min<int64_t>(rows * rows, 1 << 24));
    block_queries = elements / rows, chunks = CeilDiv(rows, kChunk);
    searchers = scratch.take<int32_t>(rows), searcher_count = scratch.take<int32_t>(1);
    block = scratch.take<T>(IsPrecomputed(metric) ? 0 : elements);
    partial = scratch.take<Link<T>>(elements / kChunk + Max<int64_t>(rows, 64));
    centre = scratch.take<double>(points.dims), magnitude = scratch.take<uint64_t>(1);
    if (!screens) return;
    using Format = typename Screen<kPlatform>::Format;
    const int64_t padded = RoundUp(rows, knn::kTileRows);
    screen.tiles = padded / knn::kTileRows, screen.depth = RoundUp(points.dims, Format::kDepthStep);
    screen.elements = scratch.take<typename Format::Element>(padded * screen.depth);
    screen.rows = scratch.take<ScreenRow>(padded);
    screen.bounds = scratch.take<LowestBounds>(rows * screen.kParts);
  }

  // Needs the forest's cores.
  void Prepare(const Processor&) const;
  void Run(const Processor&) const;
};

}  // namespace jaxops::hdbscan
