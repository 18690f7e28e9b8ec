// The load pipeline of the portable kernels. A block copies its outer tiles once, and
// double-buffers the inner tiles in shared memory with cp.async.
#pragma once

#include "common/gpu/bytes.cuh"
#include "common/gpu/products.cuh"
#include "ops/attention/prefill/step_iterator.cuh"

namespace jaxops::attention {

inline constexpr int kPortableWarps = 4, kPortableThreads = kPortableWarps * kWarp;

// kFetchLanes lanes fill one row of a tile from `count` bytes, and pad it with zeros.
template <class T>
__device__ __noinline__ void FetchBytes(char* to, int row, int width, const char* from,
                                        ByteType type, int count, float scale) {
  const bool is_aligned = IsAligned(from, 8) && count % 8 == 0;
#pragma unroll 2
  for (int dim = Lane() % kFetchLanes * 8; dim < width; dim += kFetchLanes * 8) {
    uint64_t bytes = is_aligned && dim < count ? *reinterpret_cast<const uint64_t*>(from + dim) : 0;
    for (int i = 0; !is_aligned && i < Min(count - dim, 8); ++i)
      bytes |= uint64_t{static_cast<uint8_t>(from[dim + i])} << 8 * i;
    WithByteType(type, [&](auto as) {
      const auto words =
          Dequantize<T>(as, {uint32_t(bytes), uint32_t(bytes >> 32)}, dim < count ? scale : 0);
#pragma unroll
      for (int i = 0; i < sizeof(T) / 2; ++i) {
        *reinterpret_cast<uint4*>(to + Swizzle(row, dim * sizeof(T) + 16 * i)) = {
            words.at[4 * i], words.at[4 * i + 1], words.at[4 * i + 2], words.at[4 * i + 3]};
      }
    });
  }
}

// The whole block loads `count` rows, starting at position `first` of the row that begins at
// `slot`. Rows outside `wanted` are filled with zeros.
template <class T, int kDims>
__device__ void FetchTile(Rows<T, kDims> to, int count, const Heads& source, int64_t slot, int head,
                          int first, Range wanted, int first_dim = 0) {
  const int lane_groups = blockDim.x / kFetchLanes, lane_group = threadIdx.x / kFetchLanes,
            dims = source.dims - first_dim;
  const int64_t stride = source.slot_bytes();
  const char* from = source.At(slot + first + lane_group, head) + first_dim * BytesOf(source.type);
  if (CanCopy(to, source) && wanted.begin <= first && first + count <= wanted.end) {
#pragma unroll 1
    for (int i = lane_group; i < count; i += lane_groups, from += lane_groups * stride)
      to.Copy(i, from, dims);
    return;
  }
#pragma unroll 1
  for (int i = lane_group; i < count; i += lane_groups, from += lane_groups * stride) {
    const int fetched = wanted.begin <= first + i && first + i < wanted.end ? dims : 0;
    CanCopy(to, source) ? to.Copy(i, from, fetched) : to.Convert(i, from, fetched, source.type);
  }
}

// The same for the keys or values of any cache. Keys are not scaled: see ApplyKeyScales.
template <class T, int kDims>
__device__ void GatherTile(Rows<T, kDims> to, int count, const Problem& problem, bool is_value,
                           int row, int head, int first, Range wanted, int first_dim) {
  const Heads& source = is_value ? problem.value : problem.key;
  const bool can_copy = CanCopy(to, source) && problem.has_aligned_keys();
#pragma unroll 1
  for (int i = threadIdx.x / kFetchLanes; i < count; i += blockDim.x / kFetchLanes) {
    const bool is_wanted = wanted.begin <= first + i && first + i < wanted.end;
    const StoredHead stored =
        is_wanted ? StoredHead::At(problem.Locate(is_value, row, first + i), head) : StoredHead{};
    const char* from = stored.elements + first_dim * source.element_bytes();
    const int dims = stored.elements ? source.dims - first_dim : 0;
    if (source.has_bytes()) {
      FetchBytes<T>(to.memory + i * to.kBytes, i, kDims, from, source.byte_type, dims,
                    is_value && stored.elements && source.scales ? *stored.scale : 1);
    } else {
      can_copy ? to.Copy(i, from, dims) : to.Convert(i, from, dims, source.type);
    }
  }
}

struct LaunchPlan {
  Grid grid;
  TileScheduler scheduler;
};

// A block holds kOuterTiles outer tiles, and each step has two inner tiles. The tiles are sized to
// fit in 99 KB together, except for wide heads of float32. The second tile may be a slice of the
// heads.
template <class T, int kDims, int kOuterTiles, bool kKeysOuter, int kSecondDims = kDims>
class PortablePipeline {
 public:
  using Tile = Rows<T, kDims>;
  using SecondTile = Rows<T, kSecondDims>;

  static constexpr int kStep = Clamp((kOuterTiles == 1 ? 16384 : 8192) / Tile::kBytes, 16, 64);

  // A block gets fewer warps if the sequence is short, or if large heads would not fit in shared
  // memory.
  static LaunchPlan Plan(const Gpu& gpu, const AttentionPass& pass) {
    const Problem& problem = pass.problem;
    const auto bytes = [](int warps) {
      return kOuterTiles * warps * kFragmentRows * Tile::kBytes + 2 * kStageBytes;
    };
    const int max_bytes = MaxSharedBytes(gpu);
    int warps = kPortableWarps;
    const int tokens = kKeysOuter ? problem.keys : problem.query.tokens;
    const bool is_short = Max(problem.keys, problem.query.tokens) <= kShortSequence;
    while (warps > 1 &&
           (bytes(warps) > max_bytes || (is_short && tokens <= warps / 2 * kFragmentRows)))
      warps /= 2;
    const TileScheduler scheduler(gpu, problem, pass.packed_tiles, kKeysOuter,
                                  warps * kFragmentRows, Multiprocessors());
    return {{scheduler.max_work_tiles(), warps * kWarp, bytes(warps)}, scheduler};
  }

  __device__ PortablePipeline(const AttentionPass& pass, const WorkTile& work)
      : pass_(pass), work_(work) {}

  __device__ void FetchOuter(int i, const Heads& source) const {
    FetchTile(Memory().From(i * outer_rows()), outer_rows(), source,
              pass_.problem.TokenSlot(source, work_.row, 0), work_.head, work_.outer.begin,
              {0, work_.band.outer_end});
  }

  // Returns this warp's rows of outer tile i.
  __device__ Tile outer(int i) const {
    return Memory().From(i * outer_rows() + threadIdx.x / kWarp * kFragmentRows);
  }

  // Calls visit(step, its tile of `first`, its tile of `second`).
  template <bool kMayGather = false, class Visit>
  __device__ void Run(const Heads& first, const Heads& second, Visit visit,
                      int first_second_dim = 0) const {
    StepIterator<kKeysOuter, kStep> steps(pass_, work_);
    const auto first_tile = [&](int stage) {
      return Tile{Memory().From(kOuterTiles * outer_rows()).memory + stage * kStageBytes};
    };
    const auto second_tile = [&](int stage) {
      return SecondTile{first_tile(stage).From(kStep).memory};
    };
    const int key_head = work_.head / pass_.problem.group();
    Step step, next;
    // Each iteration loads the next step and visits the current one, so the first only loads.
    bool has_step = false;
    for (int stage = 0;; stage ^= 1, step = next, has_step = true) {
      const bool more = steps.Next(next);
      if (has_step) {
        AwaitCopies<0>();
        __syncthreads();
      }
      if (more) {
        const int head = kKeysOuter ? next.head : key_head;
        const auto fetch = [&](auto to, const Heads& source, bool is_second, int first_dim) {
          if (kMayGather && !pass_.problem.has_plain_keys()) {
            GatherTile(to, kStep, pass_.problem, is_second, work_.row, head, next.begin,
                       steps.seen(), first_dim);
          } else {
            FetchTile(to, kStep, source, source.Slot(work_.row, 0), head, next.begin, steps.seen(),
                      first_dim);
          }
        };
        fetch(first_tile(stage), first, false, 0);
        fetch(second_tile(stage), second, true, first_second_dim);
      }
      CommitCopies();
      if (has_step) visit(step, first_tile(stage ^ 1), second_tile(stage ^ 1));
      if (!more) return AwaitCopies<0>();
    }
  }

 private:
  static constexpr int kStageBytes = kStep * (Tile::kBytes + SecondTile::kBytes);

  __device__ static int outer_rows() { return blockDim.x / kWarp * kFragmentRows; }
  __device__ static Tile Memory() { return {AlignedShared()}; }

  const AttentionPass& pass_;
  const WorkTile& work_;
};

}  // namespace jaxops::attention
