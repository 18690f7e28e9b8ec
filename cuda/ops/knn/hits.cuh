// Tests products where the tensor cores leave them, and takes the few that pass to the lists.
//
// In a fragment, data rows go down and queries across. A thread tests 2 x 2 products, a square,
// into one bit. Squares that pass wait in a queue of the warp in shared memory, and go to the lists
// many at a time, so that the round trips of their atomics overlap.
#pragma once

#include "common/mma.cuh"
#include "ops/knn/run.cuh"

namespace jaxops {

// A thread's gates for the queries of a fragment.
template <int kColumns>
struct ColumnGates {
  Gate at[kColumns / 8][2];

  __device__ explicit ColumnGates(const Gate* gates) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float4 two =
          __ldg(reinterpret_cast<const float4*>(gates + 8 * i + FirstFragmentColumn()));
      at[i][0] = {two.x, two.y}, at[i][1] = {two.z, two.w};
    }
  }
};

// And for its two data rows.
struct RowGates {
  Gate at[2];

  __device__ explicit RowGates(const Gate* gates)
      : at{gates[FragmentRow(0)], gates[FragmentRow(1)]} {}
};

struct HitBuffer {
  static constexpr int kCapacity = 4 * kWarp;

  float4 squares[kCapacity];
  uint32_t places[kCapacity];
};

// Every lane of the warp must make every call.
class HitQueue {
 public:
  __device__ HitQueue(const GpuFilter& filter, const Run& run, HitBuffer& buffer)
      : filter_(filter), run_(run), buffer_(buffer) {}

  // The fragment starts at a row of the run's tile `t`, and at a query of its query tile.
  template <int kColumns>
  __device__ void Test(const Fragment<kColumns>& products, const RowGates& rows,
                       const ColumnGates<kColumns>& queries, bool mirrored, int t, int row,
                       int query) {
    uint32_t passing =
        mirrored ? Passing<true>(products, rows, queries) : Passing<false>(products, rows, queries);
    for (uint32_t lanes; (lanes = __ballot_sync(kAllLanes, passing != 0)) != 0;) {
      if (count_ > HitBuffer::kCapacity - kWarp) Drain<1>();
      const uint32_t bit = passing & -passing, slot = count_ + RankInBallot(lanes);
      // Registers cannot be indexed, so every square has a store of its own.
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        StoreIf(bit & 1u << i, &buffer_.squares[slot], products.at + 4 * i);
      }
      if (bit != 0) {
        buffer_.places[slot] = (t * kTileRows + row + FragmentRow(0)) * kTileRows + query +
                               8 * LowestBit(bit) + FirstFragmentColumn();
      }
      passing ^= bit;
      count_ += __popc(lanes);
    }
  }

  // Between tiles, registers are free for a wider drain.
  template <int kDepth>
  __device__ void DrainFrom(int least) {
    while (count_ >= least) Drain<kDepth>();
  }

 private:
  template <bool kMirrored, int kColumns>
  __device__ static uint32_t Passing(const Fragment<kColumns>& products, const RowGates& rows,
                                     const ColumnGates<kColumns>& queries) {
    uint32_t passing = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      bool passes = false;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Gate x = rows.at[j / 2], q = queries.at[i][j % 2];
        passes |= Low(x, products.at[4 * i + j]) <= q.threshold;
        if constexpr (kMirrored) passes |= Low(q, products.at[4 * i + j]) <= x.threshold;
      }
      if (passes) passing |= 1u << i;
    }
    return passing;
  }

  __device__ static void StoreIf(uint32_t wanted, float4* to, const float* square) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0;\n"
        "@wanted st.shared.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(wanted),
        "r"(SharedAddress(to)), "f"(square[0]), "f"(square[1]), "f"(square[2]), "f"(square[3])
        : "memory");
  }

  // One of a square's four rows, as the searcher of the two on the other side.
  struct Searcher {
    int32_t position, slot;
    Candidate candidates[2];
    bool takes[2];
  };

  // Each lane takes kDepth squares. All their atomics start before the first is waited for.
  template <int kDepth>
  __device__ void Drain() {
    __syncwarp();
    Searcher searchers[kDepth][4];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) Unpack(count_ - 1 - i * kWarp - Lane(), searchers[i]);
#pragma unroll
    for (int i = 0; i < 4 * kDepth; ++i) {
      Searcher& s = searchers[i / 4][i % 4];
      const int taken = s.takes[0] + s.takes[1];
      s.slot = taken > 0 ? atomicAdd(filter_.counts + s.position, taken) : 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * kDepth; ++i) {
      const Searcher& s = searchers[i / 4][i % 4];
      if (s.takes[0]) filter_.Store(s.position, s.slot, s.candidates[0]);
      if (s.takes[1]) filter_.Store(s.position, s.slot + s.takes[0], s.candidates[1]);
    }
    count_ = Max(count_ - kDepth * kWarp, 0);
    __syncwarp();
  }

  // A negative slot holds nothing.
  __device__ void Unpack(int slot, Searcher (&searchers)[4]) const {
    const float4 square = buffer_.squares[Max(slot, 0)];
    const uint32_t place = buffer_.places[Max(slot, 0)];
    const Meeting meeting = run_.meetings[place / (kTileRows * kTileRows)];
    const int32_t first_query = run_.query_tile * kTileRows + place % kTileRows;
    const int32_t first_row = meeting.data_tile * kTileRows + place / kTileRows % kTileRows;
    const float products[2][2] = {{square.x, square.y}, {square.z, square.w}};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int32_t query = first_query + c, row = first_row + 8 * r;
        const Gate q = filter_.queries.gates[query], x = filter_.data.gates[row];
        const bool counts = slot >= 0 && filter_.AreDistinct(query, row);
        Searcher &across = searchers[c], &down = searchers[2 + r];
        across.position = query, across.candidates[r] = {Low(x, products[r][c]), row};
        across.takes[r] = counts && across.candidates[r].low <= q.threshold;
        down.position = row, down.candidates[c] = {Low(q, products[r][c]), query};
        down.takes[c] = counts && meeting.mirrored && down.candidates[c].low <= x.threshold;
      }
    }
  }

  const GpuFilter& filter_;
  const Run& run_;
  HitBuffer& buffer_;
  int count_ = 0;
};

}  // namespace jaxops
