// A probe: each query searches one leaf, by a GEMM whose epilogue updates the query's list.
//
// Both operands are taken relative to the leaf's centre before they are rounded to 16 bits. Their
// error is then small beside the leaf, however far the leaf is from the rest of the data. A query's
// result does not depend on the queries that share its tile, so their order may depend on timing.
#pragma once

#include "common/arena.h"
#include "ops/knn/approximate/offers.h"
#include "ops/knn/approximate/rows.h"

namespace jaxops::knn::approximate {

// The width of centres and of rounded rows, which are padded with zeros.
inline int Depth(int64_t dims) { return RoundUp(dims, Format<Platform::kGpu>::kDepthStep); }

struct Leaves {
  int count, depth;
  int64_t capacity;  // Of `members`.
  float* centres;    // (count, depth). NaN for a leaf that no query may choose.
  int32_t* starts;   // (count + 1): where each leaf's rows begin in `members`.
  int32_t* members;  // -1 after the last.

  // The rounded members. A GPU has float16 in the filter's tiles, and a unit for each leaf. A CPU
  // has rows of int16, and a unit for each row.
  uint16_t* elements;
  float* units;
  float* half_norms;  // On a GPU, in the leaf's unit. Zero under dot.

  static Leaves Take(Arena& scratch, Platform platform, int count, int64_t capacity, int64_t dims) {
    const int depth = Depth(dims);
    return {count,
            depth,
            capacity,
            scratch.take<float>(int64_t{count} * depth),
            scratch.take<int32_t>(count + 1),
            scratch.take<int32_t>(capacity),
            scratch.take<uint16_t>(RoundUp(capacity, kTileRows) * depth),
            scratch.take<float>(platform == Platform::kGpu ? count : capacity),
            scratch.take<float>(capacity)};
  }

  JAXOPS_HD float* centre(int64_t leaf) const { return centres + leaf * depth; }
  JAXOPS_HD int size(int leaf) const { return starts[leaf + 1] - starts[leaf]; }

  JAXOPS_HD int LeafAt(int32_t position) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (starts[middle] <= position ? low : high) = middle;
    }
    return low;
  }
};

// Fills in the rounded members of the leaves.
template <class T>
struct Packing {
  Leaves leaves;
  FloatRows<T> rows;
  bool is_dot;
  Condition condition = {};
};

template <class T>
void PackLeaves(const Cpu&, const Packing<T>& packing);
template <class T>
void PackLeaves(const Gpu&, const Packing<T>& packing);

// Up to kTileRows consecutive visitors of one leaf.
struct Task {
  int32_t leaf, first, count;
};

struct TaskQueue {
  int32_t count, taken;
};

// The queries of a probe, in the order of the leaves that they visit. Each may appear only once.
struct Visits {
  const int32_t* queries;  // Null for all of them in order.
  const Task* tasks;
  TaskQueue* queue;
};

template <class T>
struct Probe {
  Leaves leaves;
  FloatRows<T> queries;
  // If set, the lists and floors are those of indices into this, which gives the query or -1.
  const int32_t* subset;
  Visits visits;
  Lists lists;
  const float* floors;  // If set, only rows beyond its floor can enter a query's list.
  bool is_dot;
  bool skips_own_row;
  bool may_repeat;  // Whether the lists may already hold rows of the leaf.
  uint16_t* workspace;
  Condition condition;
  // If set, on a CPU, each pair is also offered to the leaf's row. Limits and inboxes are those of
  // the positions.
  Offers mirror = {};
};

// On a GPU, each block rounds its queries into a tile of its own.
inline int ProbeBlocks(int64_t queries) {
  return Min<int64_t>(CeilDiv(queries, kTileRows / 2), 320);
}

inline uint16_t* TakeWorkspace(Arena& scratch, Platform platform, int64_t queries, int64_t dims) {
  const int64_t tiles = platform == Platform::kGpu ? ProbeBlocks(queries) : 0;
  return scratch.take<uint16_t>(tiles * kTileRows * Depth(dims));
}

// `visitors` is an upper bound on their number.
template <class T>
void RunProbe(const Cpu&, const Probe<T>& probe, int64_t visitors);
template <class T>
void RunProbe(const Gpu&, const Probe<T>& probe, int64_t visitors);

}  // namespace jaxops::knn::approximate
