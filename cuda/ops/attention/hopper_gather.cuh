// Fills a wgmma tile from heads at any addresses, which TMA cannot do. A warpgroup gathers them,
// and each of its warps takes a quarter of the rows.
#pragma once

#include "common/gpu/bytes.cuh"
#include "common/gpu/hopper.cuh"
#include "ops/attention/rows.cuh"

namespace jaxops::attention {

template <int kRows, int kColumns>
class TileGather {
 public:
  using Tile = Panels<kRows, kColumns>;

  // Each lane passes the head of its row(). Several lanes may have the same row.
  __device__ TileGather(StoredHead head, int dims) : head_(head), dims_(dims) {}

  __device__ static int row() { return FirstRow() + Lane() % kWarpRows; }

  // Starts copying half-precision heads, as one group of asynchronous copies.
  __device__ void StartCopy(Tile& tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* head = AddressInLane(head_.elements, RowInWarp(round));
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        CopyAsyncOrZero<false>(SharedAddress(Target(tile, round, panel)), head + 2 * Dim(panel),
                               head && Dim(panel) < dims_);
      }
    }
    CommitCopies();
  }

  // Widens 8-bit heads, each times the `lane_scale` of its row. It calls await_empty() before it
  // writes, when the loads are under way.
  template <class T, class AwaitEmpty>
  __device__ void Widen(Tile& tile, ByteType type, float lane_scale, AwaitEmpty await_empty) const {
    uint2 bytes[kRounds][Tile::kPanels];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* head = AddressInLane(head_.elements, RowInWarp(round));
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const auto* from = reinterpret_cast<const uint2*>(head + Dim(panel));
        bytes[round][panel] = head && Dim(panel) < dims_ ? __ldcg(from) : uint2{};
      }
    }
    await_empty();
    WithByteType(type, [&](auto as) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const float scale = __shfl_sync(kAllLanes, lane_scale, RowInWarp(round));
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel)
          *Target(tile, round, panel) = Dequantize<T>(as, bytes[round][panel], scale);
      }
    });
  }

 private:
  static constexpr int kWarpRows = kRows / kWarpgroupWarps, kRoundRows = kWarp / kFetchLanes;
  static constexpr int kRounds = kWarpRows / kRoundRows;

  __device__ static int FirstRow() { return threadIdx.x % kWarpgroupThreads / kWarp * kWarpRows; }
  __device__ static int RowInWarp(int round) { return round * kRoundRows + Lane() / kFetchLanes; }
  __device__ static int Dim(int panel) { return panel * kPanelColumns + Lane() % kFetchLanes * 8; }

  __device__ static Vector<uint32_t, 4>* Target(Tile& tile, int round, int panel) {
    const int row = FirstRow() + RowInWarp(round);
    return reinterpret_cast<Vector<uint32_t, 4>*>(
        tile.bytes + panel * Tile::kPanelBytes + row * kPanelRowBytes +
        Swizzle(RowInWarp(round), Lane() % kFetchLanes * 16));
  }

  StoredHead head_ = {};
  int dims_;
};

}  // namespace jaxops::attention
