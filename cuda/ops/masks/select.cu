// Single-pass stream compaction on the GPU, from (batch, length) to (batch, size).
//
// After tiles.cuh has ranked a tile, each thread lists the offsets of its word's set bits in shared
// memory. The threads are then assigned to results, so stores are contiguous, a sparser mask takes
// less work, and only the selected elements are loaded.
#include "ops/masks/compaction.h"
#include "ops/masks/tiles.cuh"

namespace jaxops::masks {
namespace {

// The offsets of up to kRound true elements, indexed by rank.
class OffsetList {
 public:
  // The offset of rank `rank + step * kTileThreads`. A constant step costs no instruction.
  __device__ int At(int rank, int step = 0) const {
    return offsets_[Slot(rank) + step * Slot(kTileThreads)];
  }

  __device__ void Add(const Ranks& ranks, int word, int first_rank) {
    uint32_t bits = ranks.words[word];
    for (int rank = ranks.before[word + 1] - first_rank; bits != 0;) {
      const int bit = HighestBit(bits);
      bits ^= 1u << bit;
      offsets_[Slot(--rank)] = word * kWordBits + bit;
    }
  }

 private:
  // Padding against bank conflicts: with a full mask, all threads would write to two banks.
  __device__ static constexpr int Slot(int rank) { return rank + (rank >> 6) * 2; }

  uint16_t offsets_[kRound + kRound / 32];
};

// Fills out[0, count), with each warp's stores aligned to a cache line. make(first, step) returns
// the value for first + step * kTileThreads.
template <int kInFlight, class T, class Make>
__device__ void StoreAll(T* out, int count, Make make) {
  const int skew = reinterpret_cast<uintptr_t>(out) / sizeof(T) % kWarp;
#pragma unroll 1
  for (int first = threadIdx.x - skew; first < count; first += kInFlight * kTileThreads) {
    const int left = count - first;
    const auto inside = [&](int step) {
      return step == 0 ? first >= 0 : step * kTileThreads < left;
    };
    T made[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (inside(step)) made[step] = make(first, step);
    }
    T* to = out + first;
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (inside(step)) to[step * kTileThreads] = made[step];
    }
  }
}

template <class T, bool kIndices>
struct CompactTile {
  static constexpr int kResidentBlocks = kIndices ? 6 : 5;
  static constexpr int kInFlight = kIndices ? 4 : Min<int>(32 / sizeof(T), 8);

  Compaction<T, kIndices> op;
  SmallDivider by_size;

  template <bool kShortRows>
  __device__ void Run(const Tiling&, const Tile& tile, const Ranks& ranks, int64_t carry) const {
    __shared__ OffsetList list;
    if constexpr (kShortRows) {
      ShortRows(tile, ranks, list);
    } else {
      Part(tile, ranks, carry, list);
    }
  }

  __device__ void Part(const Tile& tile, const Ranks& ranks, int64_t carry,
                       OffsetList& list) const {
    T* values = op.values[tile.row];
    const auto elements = op.From(tile.row, tile.column);
    const int total = ranks.total();
    const int wanted = Clamp<int64_t>(op.size - carry, 0, total);
    const auto write = [&](int first_rank, int end_rank) {
      __syncthreads();
      StoreAll<kInFlight>(values + carry + first_rank, end_rank - first_rank,
                          [&](int first, int step) { return elements[list.At(first, step)]; });
    };
    if (total <= kRound) {
      // The general loop below also works here, but its overhead is measurable on a sparse mask.
#pragma unroll
      for (int round = 0; round < kMaxRounds; ++round)
        list.Add(ranks, round * kTileThreads + threadIdx.x, 0);
      write(0, wanted);
    } else {
      for (int round = 0, written = 0; written < wanted; ++round) {
        list.Add(ranks, round * kTileThreads + threadIdx.x, written);
        const int listed = Min<int>(ranks.before[(round + 1) * kTileThreads], wanted);
        // If the next round fits in the list too, write both together.
        if (listed < wanted && ranks.before[(round + 2) * kTileThreads] - written <= kRound)
          continue;
        write(written, listed);
        written = listed;
        if (written < wanted) __syncthreads();
      }
    }

    const int64_t end = tile.column + tile.end(), padding = op.PaddingEnd(end, carry + total);
    if (padding < op.size) {
      const int count = op.PaddingEnd(end - tile.width, carry) - padding;
      StoreAll<4>(values + padding, count, [fill = op.Fill(tile.row)](int, int) { return fill; });
    }
    if (threadIdx.x == 0 && tile.width > 0 && end == op.length)
      op.counts.set(tile.row, carry + total);
  }

  __device__ void ShortRows(const Tile& tile, const Ranks& ranks, OffsetList& list) const {
    __shared__ uint16_t first_ranks[kMaxRows + 1];
    list.Add(ranks, threadIdx.x, 0);
    for (int i = threadIdx.x; i <= tile.rows; i += kTileThreads) {
      first_ranks[i] = ranks.At(tile.RowBegin(i));
      if (i < tile.rows) op.counts.set(tile.row + i, ranks.InRow(tile, i));
    }
    __syncthreads();

    const auto elements = op.From(tile.row, tile.column);
    const T* fills = op.fill[tile.row];
    // Offsets continue from row to row, but indices restart, and so does an x that the rows share.
    const int rewind = op.x.stride == 0 ? tile.width : 0;
    const int size = op.size, fill_step = op.fill.stride;
    // Without a branch, so that several loads can be in flight.
    const auto value = [&](int first, int step) {
      const int result = first + step * kTileThreads;
      const int row = by_size.Quotient(result), rank = first_ranks[row] + result - row * size;
      const bool set = rank < first_ranks[row + 1];
      const int offset = list.At(set ? rank : 0) - row * rewind;
      if constexpr (kIndices) {
        return set ? elements[offset] : op.Fill(tile.row + row);
      } else {
        return *(set ? elements.x + offset : fills + row * fill_step);
      }
    };
    if (op.values.stride <= size)
      return StoreAll<kInFlight>(op.values[tile.row], tile.rows * size, value);
    // The output rows are longer than the input rows, so the results are not contiguous.
    for (int result = threadIdx.x; result < tile.rows * size; result += kTileThreads) {
      const int row = by_size.Quotient(result);
      op.values[tile.row + row][result - row * size] = value(result, 0);
    }
  }
};

}  // namespace

void Compact(const Gpu& gpu, const MaskedSelect& select, Arena scratch) {
  const Broadcast mask(select.mask, select.values.batch, select.ranked_shape());
  WithCompaction(select, [&]<class T, bool kIndices>(const Compaction<T, kIndices>& op) {
    const Tiling tiling(select.values.batch, op.length);
    ScanTiles(gpu, mask, tiling, scratch, CompactTile<T, kIndices>{op, SmallDivider(op.size)});
  });
}

}  // namespace jaxops::masks
