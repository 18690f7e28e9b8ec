// The epilogue of the GPU's GEMM, which finds the centres that may be the nearest to a row.
//
// A quad holds a row's scores with a tile of centres, 32 in each thread. The thread marks those
// that are near the lowest of its 32, and keeps the marks of its two best tiles. So the threads
// exchange nothing until the row has met all centres.
#pragma once

#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"
#include "ops/kmeans/assignment.h"

namespace jaxops::kmeans {

inline constexpr int kColumns = kTileRows / kQuad;

// The centre of a bit in the marks of thread `lane` of a quad.
__device__ inline int32_t MarkedCentre(int32_t tile, int lane, int bit) {
  return tile * kTileRows + bit / 2 * 8 + lane * 2 + bit % 2;
}

// One thread's part in one row.
class Candidates {
 public:
  __device__ void Begin(const Screen& screen, int64_t element, int64_t row) {
    margin_ = screen.margins(element, row).widest();
    lowest_[0] = lowest_[1] = lowest_[2] = kInfinity<float>;
    marks_[0] = marks_[1] = {};
  }

  // score(bit) gives each of the thread's scores with the tile.
  template <class Score>
  __device__ void Add(int32_t tile, Score score) {
    float scores[kColumns], chains[2];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      scores[i] = score(i);
      chains[i % 2] = i < 2 ? scores[i] : fminf(chains[i % 2], scores[i]);
    }
    const float lowest = fminf(chains[0], chains[1]), threshold = lowest + margin_;
    uint32_t failing = 0;  // Collects the signs of the differences.
#pragma unroll
    for (int i = kColumns - 1; i >= 0; --i)
      failing = __funnelshift_l(__float_as_uint(threshold - scores[i]), failing, 1);
    const Marks marks{tile, ~failing};
    if (lowest < lowest_[1]) marks_[1] = lowest < lowest_[0] ? marks_[0] : marks;
    if (lowest < lowest_[0]) marks_[0] = marks;
    lowest_[2] = fminf(lowest_[2], fmaxf(lowest_[1], lowest));
    lowest_[1] = fminf(lowest_[1], fmaxf(lowest_[0], lowest));
    lowest_[0] = fminf(lowest_[0], lowest);
  }

  // Labels the row, or lists it as open. The whole warp must call this.
  __device__ void Finish(const Screen& screen, int64_t element, int64_t row) {
    const Margins margins = screen.margins(element, row);
    const float lowest = -GroupMax(-lowest_[0], kQuad), threshold = lowest + margins.after(lowest);
    for (int i = 0; i < 2; ++i) marks_[i].bits = lowest_[i] <= threshold ? marks_[i].bits : 0;
    constexpr int kUnmarked = 1 << 16;
    const int count = GroupSum(!margins.is_bounded() || lowest_[2] <= threshold
                                   ? kUnmarked
                                   : __popc(marks_[0].bits) + __popc(marks_[1].bits),
                               kQuad);
    const bool takes_part = screen.rows.of(element).lengths[row].takes_part();
    const int64_t index = element * screen.count + row;
    const int lane = Lane() % kQuad;
    const OpenRows& open = screen.open;
    int64_t slot = 0;
    if (!takes_part) {
      if (row < screen.count && lane == 0) screen.labels[index] = kExcluded;
    } else if (count == 1) {
      if (marks_[0].bits)
        screen.labels[index] = MarkedCentre(marks_[0].tile, lane, LowestBit(marks_[0].bits));
    } else if (lane == 0) {
      slot = count < kUnmarked ? atomicAdd(&open.counts->marked, 1)
                               : open.capacity - 1 - atomicAdd(&open.counts->unmarked, 1);
      open.rows[slot] = index;
    }
    slot = __shfl_sync(kAllLanes, slot, 0, kQuad);
    if (!takes_part || count == 1 || count >= kUnmarked) return;
    for (int i = 0; i < 2; ++i) open.marks[slot * OpenRows::kMarks + 2 * lane + i] = marks_[i];
  }

 private:
  float margin_, lowest_[3];  // Of the three best tiles.
  Marks marks_[2];
};

// The candidates of the two rows that a thread has in each of kFragments fragments.
template <int kFragments>
class RowCandidates {
 public:
  // row_of(fragment) gives the first row of a fragment.
  template <class RowOf>
  __device__ RowCandidates(const Screen& screen, int64_t element, RowOf row_of) {
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r)
      rows_[r].Begin(screen, element, row_of(r / 2) + FragmentRow(r % 2));
  }

  __device__ void Add(int32_t tile, const float* all_biases,
                      const Fragment<kTileRows> (&products)[kFragments]) {
    const float2* biases =
        reinterpret_cast<const float2*>(all_biases + tile * kTileRows + FirstFragmentColumn());
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      rows_[r].Add(tile, [&](int bit) {
        const float2 pair = __ldg(biases + bit / 2 * kQuad);
        return (bit % 2 ? pair.y : pair.x) - products[r / 2].at[bit / 2 * 4 + r % 2 * 2 + bit % 2];
      });
    }
  }

  template <class RowOf>
  __device__ void Finish(const Screen& screen, int64_t element, RowOf row_of) {
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r)
      rows_[r].Finish(screen, element, row_of(r / 2) + FragmentRow(r % 2));
  }

 private:
  Candidates rows_[2 * kFragments];
};

}  // namespace jaxops::kmeans
