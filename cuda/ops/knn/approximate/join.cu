// Joins on the GPU. A warp takes a neighbourhood, and computes its Gram matrix with TF32 mma.sync.
// Both operands are the same rows, and the order of the dimensions does not matter. So each lane
// loads adjacent elements of a few rows straight into the registers of the fragments.
#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"
#include "ops/knn/approximate/join.h"
#include "ops/knn/approximate/rows.cuh"

namespace jaxops::knn::approximate {
namespace {

constexpr int kWarps = 4, kOctets = kNeighborhood / 8, kFragments = kNeighborhood / kFragmentRows;
constexpr int kCachedEntries = 20;
constexpr int kSlotBits = 6, kPairBits = kSlotBits + 4;

struct Neighborhood {
  int32_t rows[kNeighborhood];
  float limits[kNeighborhood], half_norms[kNeighborhood];
  // The first rows of each neighbour's list. Most pairs that pass are already among them.
  Vector<int32_t, 4> listed[kNeighborhood][kCachedEntries / 4];
  // The pairs of one fragment that pass: a distance, with the pair's place in its lowest bits.
  uint32_t queue[kFragmentRows * kNeighborhood];
};

using Gram = Fragment<kNeighborhood>[kFragments];

template <class T>
__device__ void Multiply(const FloatRows<T>& source, int32_t joiner, const Neighborhood& hood,
                         Gram& gram) {
  constexpr int kPart = 4;
  // The joiner comes last, and also stands in for the missing neighbours.
  typename FloatRows<T>::Row rows[kOctets + 1];
#pragma unroll
  for (int octet = 0; octet <= kOctets; ++octet) {
    const int32_t row = octet < kOctets ? hood.rows[8 * octet + Lane() / kQuad] : -1;
    rows[octet] = source[row < 0 ? joiner : row];
  }
#pragma unroll 1
  for (int j = 0; j < source.points.dims; j += kQuad * kPart) {
    float parts[kOctets + 1][kPart];
    LoadParts(source, rows, j + Lane() % kQuad * kPart, parts);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPart; i += 2) {
      uint32_t operands[kOctets][2];
#pragma unroll
      for (int e = 0; e < 2 * kOctets; ++e) {
        operands[e / 2][e % 2] = RoundToTf32(parts[e / 2][i + e % 2] - parts[kOctets][i + e % 2]);
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const uint32_t left[] = {operands[2 * f][0], operands[2 * f + 1][0], operands[2 * f][1],
                                 operands[2 * f + 1][1]};
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          MultiplyAdd<float>(gram[f].at + 4 * octet, left, operands[octet]);
        }
      }
    }
  }
}

__device__ void CacheLists(const Lists& lists, Neighborhood& hood) {
  constexpr int kPairs = kCachedEntries / 2;
  using Pair = Vector<Entry, 2>;
  Pair pairs[kNeighborhood * kPairs / kWarp];
#pragma unroll
  for (int step = 0; step < kNeighborhood * kPairs / kWarp; ++step) {
    const int i = step * kWarp + Lane(), row = hood.rows[i / kPairs], first = i % kPairs * 2;
    pairs[step] = row >= 0 && first < lists.length ? LoadAligned<Pair>(lists[row] + first) : Pair{};
  }
#pragma unroll
  for (int step = 0; step < kNeighborhood * kPairs / kWarp; ++step) {
    reinterpret_cast<int2*>(hood.listed)[step * kWarp + Lane()] = {pairs[step].at[0].row,
                                                                   pairs[step].at[1].row};
  }
}

__device__ bool IsCached(const Neighborhood& hood, int slot, int32_t row) {
  bool is_cached = false;
#pragma unroll
  for (const Vector<int32_t, 4> part : hood.listed[slot]) {
    is_cached |= part.at[0] == row || part.at[1] == row || part.at[2] == row || part.at[3] == row;
  }
  return is_cached;
}

__device__ void OfferNearPairs(const Neighborhoods& offers, Neighborhood& hood, Gram& gram) {
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int slot = 8 * octet + Lane() / kQuad;
    const float* diagonal = gram[octet / 2].at + 4 * octet + octet % 2 * 2;
    if (slot % 8 / 2 != Lane() % kQuad) continue;
    hood.half_norms[slot] =
        hood.rows[slot] < 0 ? kInfinity<float> : (slot % 2 ? diagonal[1] : diagonal[0]) / 2;
  }
  __syncwarp();
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const int first = f * kFragmentRows;
    float half_norms[2], limits[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      half_norms[side] = hood.half_norms[first + FragmentRow(side)];
      limits[side] = hood.limits[first + FragmentRow(side)];
    }
    uint32_t passing = 0;
#pragma unroll
    for (int i = 0; i < Fragment<kNeighborhood>::kSize; ++i) {
      const int side = gram[f].ThreadRow(i), other = FirstFragmentColumn() + gram[f].Column(i);
      gram[f].at[i] = half_norms[side] + hood.half_norms[other] - gram[f].at[i];
      if (gram[f].at[i] < limits[side] && other != first + FragmentRow(side)) passing |= 1u << i;
    }
    const int end = WarpPrefixSum(__popc(passing)), count = __shfl_sync(kAllLanes, end, kWarp - 1);
    uint32_t* next = hood.queue + end - __popc(passing);
#pragma unroll
    for (int i = 0; i < Fragment<kNeighborhood>::kSize; ++i) {
      const int pair = FragmentRow(gram[f].ThreadRow(i)) << kSlotBits |
                       (FirstFragmentColumn() + gram[f].Column(i));
      if (passing >> i & 1) *next++ = (__float_as_uint(gram[f].at[i]) & ~LowBits(kPairBits)) | pair;
    }
    __syncwarp();
    for (int i = Lane(); i < count; i += kWarp) {
      const uint32_t packed = hood.queue[i], pair = packed & LowBits(kPairBits);
      const int slot = first + (pair >> kSlotBits);
      const Entry entry{__uint_as_float(packed - pair), hood.rows[pair & LowBits(kSlotBits)]};
      if (!IsCached(hood, slot, entry.row)) offers.Offer(hood.rows[slot], entry, kCachedEntries);
    }
    __syncwarp();
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 4 ? 3 : 2)
    JoinKernel(const __grid_constant__ Join<T> join) {
  if (!join.condition.holds()) return;
  Neighborhood& hood = *WarpShared<Neighborhood>(1);
  for (int64_t i = GlobalThread() / kWarp; i < join.rows.points.count;
       i += GlobalThreads() / kWarp) {
    const int32_t joiner = join.joiners[i];
    if (joiner < 0) return;
    for (int slot = Lane(); slot < kNeighborhood; slot += kWarp) {
      const int32_t row = hood.rows[slot] = join.offers.neighbor(joiner, slot);
      hood.limits[slot] = row < 0 ? -kInfinity<float> : join.offers.limits[row];
    }
    __syncwarp();
    CacheLists(join.offers.lists, hood);
    Gram gram = {};
    Multiply(join.rows, joiner, hood, gram);
    OfferNearPairs(join.offers, hood, gram);
  }
}

}  // namespace

template <class T>
void OfferPairs(const Gpu& gpu, const Join<T>& join) {
  // All blocks are resident, so they move through the leaves together.
  const int blocks = Multiprocessors() * (sizeof(T) == 4 ? 3 : 2);
  Launch(gpu, {blocks, kWarps * kWarp, kWarps * sizeof(Neighborhood)}, JoinKernel<T>, join);
}

template void OfferPairs(const Gpu&, const Join<float>&);
template void OfferPairs(const Gpu&, const Join<double>&);

}  // namespace jaxops::knn::approximate
