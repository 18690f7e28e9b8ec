// Fills the tiles of keys and values that TMA cannot copy: those of an 8-bit cache, of a rolling
// one, and of small pages. A warpgroup gathers them head by head, and each warp takes a quarter of
// the rows.
#pragma once

#include "common/gpu/bytes.cuh"
#include "common/gpu/hopper.cuh"
#include "ops/attention/rows.cuh"

namespace jaxops::attention {

template <int kRows, int kColumns>
class TileGather {
 public:
  using Tile = Panels<kRows, kColumns>;

  // Looks up the heads of the positions from `origin` on. Those outside `seen` read as zeros.
  __device__ TileGather(const Problem& problem, bool is_value, int row, int head, int origin,
                        Range seen)
      : dims_((is_value ? problem.value : problem.key).dims) {
    const int position = origin + FirstRow() + Lane() % kWarpRows;
    if (seen.begin <= position && position < seen.end)
      head_ = StoredHead::At(problem.Locate(is_value, row, position), head);
  }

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

  // Dequantizes 8-bit heads. It calls await_empty() before it writes, when the loads are under way.
  template <class AwaitEmpty>
  __device__ void Dequantize(Tile& tile, const Problem& problem, AwaitEmpty await_empty) const {
    const float lane_scale = head_.elements && problem.key.scales ? *head_.scale : 1;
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
    const auto store = [&]<class T>(T) {
      WithByteType(problem.key.byte_type, [&](auto as) {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          const float scale = __shfl_sync(kAllLanes, lane_scale, RowInWarp(round));
#pragma unroll
          for (int panel = 0; panel < Tile::kPanels; ++panel)
            *Target(tile, round, panel) = jaxops::Dequantize<T>(as, bytes[round][panel], scale);
        }
      });
    };
    problem.query.type == FloatType::kFloat16 ? store(Fp16{}) : store(Bf16{});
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
