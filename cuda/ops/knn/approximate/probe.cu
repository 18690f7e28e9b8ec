// Probes on the GPU. Persistent blocks take tasks from a queue. A block rounds its 128 queries into
// a tile, and multiplies that by the leaf's rows with tile_gemm.cuh.
//
// In the accumulators, a quad of lanes holds all the products of a query. If one beats the query's
// limit, the quad extracts them nearest first, and inserts each in the query's list. Short lists
// are copied to shared memory for that, and long ones stay in global memory.
#include "common/atomics.h"
#include "ops/knn/approximate/probe.h"
#include "ops/knn/approximate/rows.cuh"
#include "ops/knn/tile_gemm.cuh"

namespace jaxops::knn::approximate {
namespace {

using Gemm = TileGemm<RowsAre::kQueries>;
using Tiles = RoundedRows<Platform::kGpu>;

constexpr int kPart = Tiles::F::kGroupDims, kQuadDims = kQuad * kPart;
// The length of a typical rounded row, which leaves float16 room on both sides.
constexpr float kTypicalLength = 32;

__device__ int QuadRank() { return Lane() % kQuad; }
__device__ unsigned QuadBallot(bool vote) {
  return __ballot_sync(kAllLanes, vote) >> (Lane() - QuadRank()) & LowBits(kQuad);
}

__device__ uint16_t* ElementAt(uint16_t* elements, int depth, int64_t position, int dim) {
  return Tiles{0, depth, elements}.at(position, dim);
}

// Stores scale * part as float16, and returns its sum of squares. An element that is out of range
// is clipped, but counts in full.
__device__ float StoreRounded(const float (&part)[kPart], float scale, uint16_t* to) {
  constexpr float kLimit = Tiles::F::kLimit;
  Vector<uint32_t, kPart / 2> pairs;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPart; i += 2) {
    const float values[] = {part[i] * scale, part[i + 1] * scale};
    pairs.at[i / 2] =
        RoundToPair<Fp16>(Clamp(values[0], -kLimit, kLimit), Clamp(values[1], -kLimit, kLimit));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float counted = std::abs(values[half]) < kLimit
                                ? WidenFromPair<Fp16>(pairs.at[i / 2], half)
                                : values[half];
      squares += counted * counted;
    }
  }
  *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  return squares;
}

// Calls visit(j, part) for this lane's parts of a member, relative to the leaf's centre.
template <class T, class Visit>
__device__ void ForEachPart(const Packing<T>& packing, int leaf, int32_t position, Visit visit) {
  const typename FloatRows<T>::Row rows[] = {packing.rows[packing.leaves.members[position]]};
#pragma unroll 2
  for (int j = QuadRank() * kPart; j < packing.leaves.depth; j += kQuadDims) {
    float parts[1][kPart];
    LoadParts(packing.rows, rows, j, parts);
    const auto centre = LoadAligned<Vector<float, kPart>>(packing.leaves.centre(leaf) + j);
#pragma unroll
    for (int i = 0; i < kPart; ++i) parts[0][i] -= centre.at[i];
    visit(j, parts[0]);
  }
}

// A warp takes a leaf. The unit follows the geometric mean of a few members' distances from the
// centre, which an outlier hardly changes.
template <class T>
__global__ void UnitsKernel(const __grid_constant__ Packing<T> packing) {
  const Leaves& leaves = packing.leaves;
  if (!packing.condition.holds()) return;
  const int leaf = blockIdx.x, member = threadIdx.x / kQuad;
  float squares = 0;
  if (member < leaves.size(leaf)) {
    ForEachPart(packing, leaf, leaves.starts[leaf] + member, [&](int, const float (&part)[kPart]) {
      for (const float value : part) squares += value * value;
    });
  }
  squares = GroupSum(squares, kQuad);
  const bool counts = squares > 0 && IsFinite(squares);
  const int exponents = __reduce_add_sync(kAllLanes, counts ? ilogbf(squares) : 0);
  const int count = __reduce_add_sync(kAllLanes, int{counts});
  const int exponent = Clamp(exponents / Max(2 * count, 1), -50, 50);
  if (Lane() == 0) leaves.units[leaf] = ldexpf(1 / kTypicalLength, exponent);
}

// A quad takes a member.
template <class T>
__global__ void PackKernel(const __grid_constant__ Packing<T> packing) {
  const Leaves& leaves = packing.leaves;
  if (!packing.condition.holds()) return;
  const int64_t position = GlobalThread() / kQuad;
  const bool exists = position < leaves.starts[leaves.count];
  float squares = 0;
  if (exists) {
    const int leaf = leaves.LeafAt(position);
    const float scale = 1 / leaves.units[leaf];
    ForEachPart(packing, leaf, position, [&](int j, const float (&part)[kPart]) {
      squares += StoreRounded(part, scale, ElementAt(leaves.elements, leaves.depth, position, j));
    });
  }
  squares = GroupSum(squares, kQuad);
  if (exists && QuadRank() == 0)
    leaves.half_norms[position] = packing.is_dot ? 0 * squares : squares / 2;
}

// The rows of a data tile. Beyond the leaf's end, the half norm is infinite.
struct TileMembers {
  float half_norms[kTileRows];
  int32_t rows[kTileRows];
};

struct Shared {
  char ring[Gemm::kSharedBytes];
  TileMembers members[2];
  int32_t visitors[kTileRows];
  float floors[kTileRows];
  int task;
  alignas(16) Entry lists[1];  // (kTileRows, ListStride), if the launch has room for them.
};

// An odd number of quads' worth, so that the quads read different banks.
JAXOPS_HD int ListStride(int length) { return length | kQuad; }

// A thread shares each of four queries with its quad. A pair's distance is
// (half_norm(row) - product) * factor + offset(query).
template <class T>
class Block {
 public:
  __device__ Block(const Probe<T>& probe, Shared& shared, Task task, bool caches_lists)
      : probe_(probe), shared_(shared), task_(task), caches_lists_(caches_lists) {}

  __device__ void Run() {
    const Leaves& leaves = probe_.leaves;
    const int first = leaves.starts[task_.leaf], size = leaves.size(task_.leaf);
    if (size == 0) return;
    const auto position = [&](int t) {
      return first + Min<int>(t * kTileRows + threadIdx.x, size - 1);
    };
    Entry next;
    const auto load_member = [&](int t) {
      const bool exists = t * kTileRows + threadIdx.x < size;
      next = {exists ? leaves.half_norms[position(t)] : kInfinity<float>,
              leaves.members[position(t)]};
    };
    const auto share_member = [&](int t) {
      shared_.members[t % 2].half_norms[threadIdx.x] = next.distance;
      shared_.members[t % 2].rows[threadIdx.x] = next.row;
      load_member(t + 1);
    };
    uint16_t* tile = probe_.workspace + int64_t{blockIdx.x} * kTileRows * leaves.depth;
    load_member(0);
    RoundQueries(tile);
    share_member(0);
    __syncthreads();
    Gemm::Run(
        shared_.ring, ElementAt(tile, leaves.depth, threadIdx.x, 0),
        [&](int t) { return ElementAt(leaves.elements, leaves.depth, position(t), 0); },
        CeilDiv(size, kTileRows), leaves.depth,
        [&](int t, Gemm::Products& products) {
          share_member(t + 1);
          Select(products, shared_.members[t % 2]);
        });
    if (caches_lists_) WriteListsBack();
  }

 private:
  static constexpr int kQueries = 4, kScores = kTileRows / kQuad;

  // The place in the tile of one of this thread's queries.
  __device__ static int TileRow(int q) {
    return Gemm::Products::first_row(q / 2) + FragmentRow(q % 2);
  }

  __device__ Entry* CachedList(int q) const {
    return shared_.lists + TileRow(q) * ListStride(probe_.lists.length);
  }

  // The copies complete with the GEMM's first stage.
  __device__ void FetchList(int q, const Entry* list) const {
    for (int i = 2 * QuadRank(); i < probe_.lists.length; i += 2 * kQuad) {
      if (caches_lists_)
        CopyAsync(SharedAddress(CachedList(q) + i), list + i);
      else
        asm volatile("prefetch.global.L2 [%0];" ::"l"(list + i));
    }
  }

  __device__ void WriteListsBack() const {
    using Pair = Vector<Entry, 2>;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      Pair* list = reinterpret_cast<Pair*>(probe_.lists[shared_.visitors[TileRow(q)]]);
      for (int i = QuadRank(); changed_ >> q & 1 && i < probe_.lists.length / 2; i += kQuad) {
        list[i] = reinterpret_cast<const Pair*>(CachedList(q))[i];
      }
    }
  }

  __device__ void RoundQueries(uint16_t* tile) {
    const Leaves& leaves = probe_.leaves;
    typename FloatRows<T>::Row rows[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const int32_t at = task_.first + Min(TileRow(q), task_.count - 1);
      const int32_t visitor = probe_.visits.queries ? probe_.visits.queries[at] : at;
      const int32_t query = probe_.subset ? probe_.subset[visitor] : visitor;
      const float floor = probe_.floors ? probe_.floors[visitor] : -kInfinity<float>;
      const bool is_live = TileRow(q) < task_.count && query >= 0 && floor < kInfinity<float>;
      rows[q] = probe_.queries[Max(query, 0)];
      limits_[q] = is_live ? probe_.lists.limit(visitor) : -kInfinity<float>;
      if (QuadRank() == 0)
        shared_.visitors[TileRow(q)] = visitor, shared_.floors[TileRow(q)] = floor;
      if (is_live) FetchList(q, probe_.lists[visitor]);
    }
    // Under dot, the queries have length 1 and are not centred.
    const float unit = leaves.units[task_.leaf], scale = probe_.is_dot ? kTypicalLength : 1 / unit;
    float sums[kQueries] = {};
#pragma unroll 2
    for (int j = QuadRank() * kPart; j < leaves.depth; j += kQuadDims) {
      float parts[kQueries][kPart];
      LoadParts(probe_.queries, rows, j, parts);
      const auto centre = LoadAligned<Vector<float, kPart>>(leaves.centre(task_.leaf) + j);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        float product = 0;
#pragma unroll
        for (int i = 0; i < kPart; ++i) {
          if (probe_.is_dot)
            product += parts[q][i] * centre.at[i];
          else
            parts[q][i] -= centre.at[i];
        }
        const float squares =
            StoreRounded(parts[q], scale, ElementAt(tile, leaves.depth, TileRow(q), j));
        sums[q] += probe_.is_dot ? -product : squares / 2;
      }
    }
    factor_ = unit / scale;
#pragma unroll
    for (int q = 0; q < kQueries; ++q)
      offsets_[q] = GroupSum(sums[q], kQuad) * (probe_.is_dot ? 1 : factor_);
  }

  __device__ void Select(Gemm::Products& products, const TileMembers& members) {
    float scores[kQueries][kScores], least[kQueries];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float half_norm = members.half_norms[Column(i, QuadRank())];
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        scores[q][i] = half_norm - products.fragments[q / 2].at[i / 2 * 4 + q % 2 * 2 + i % 2];
        least[q] = i == 0 ? scores[q][i] : fminf(least[q], scores[q][i]);
      }
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const bool passes = fmaf(least[q], factor_, offsets_[q]) < limits_[q];
      if (__any_sync(kAllLanes, passes)) Extract(q, scores[q], passes, members);
    }
  }

  __device__ static int Column(int score, int quad_rank) {
    return score / 2 * 8 + quad_rank * 2 + score % 2;
  }

  // The lowest bits of each distance are replaced by its index, so that a minimum gives both.
  __device__ void Extract(int q, float (&scores)[kScores], bool passes,
                          const TileMembers& members) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const uint32_t bits = __float_as_uint(fmaf(scores[i], factor_, offsets_[q]));
      scores[i] = __uint_as_float((bits & ~LowBits(5)) | i);
    }
    static_assert(kScores == 1 << 5);
    const int32_t visitor = shared_.visitors[TileRow(q)];
    // A lane that did not pass stays out, so that the other queries of the warp have no effect.
    float floor = passes ? shared_.floors[TileRow(q)] : kInfinity<float>;
#pragma unroll 1
    for (;;) {
      float bests[2] = {kInfinity<float>, kInfinity<float>};
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (scores[i] > floor) bests[i % 2] = fminf(bests[i % 2], scores[i]);
      }
      const float own = fminf(bests[0], bests[1]);
      if (!__any_sync(kAllLanes, own < limits_[q])) return;
      const float best = GroupReduce(own, kQuad, [](float a, float b) { return fminf(a, b); });
      const int winner = LowestBit(QuadBallot(own == best));
      if (winner == QuadRank()) floor = best;
      const Entry entry{best, members.rows[Column(__float_as_uint(best) & LowBits(5), winner)]};
      const bool is_wanted = best < limits_[q] && !(probe_.skips_own_row && entry.row == visitor);
      changed_ |= is_wanted << q;
      limits_[q] = Insert(caches_lists_ ? CachedList(q) : probe_.lists[visitor], entry, is_wanted,
                          limits_[q]);
    }
  }

  // The quad inserts the entry if it is wanted and new, and returns the list's limit.
  __device__ float Insert(Entry* list, Entry entry, bool is_wanted, float limit) const {
    constexpr int kHeld = 5, kChunk = kHeld * kQuad, kKnown = 1 << 8;
    const int length = probe_.lists.length;
    int known = 0;
    for (int i = QuadRank(); probe_.may_repeat && is_wanted && i < length - kChunk; i += kQuad) {
      if (list[i].row == entry.row) known = kKnown;
    }
    // From the end, a chunk at a time, the entries that are farther than the new one move back.
#pragma unroll 1
    for (int end = length; __any_sync(kAllLanes, is_wanted); end -= kChunk) {
      const int last = end - 1 - QuadRank();
      Entry held[kHeld];
      int farther = known;
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        held[h] =
            is_wanted && last >= h * kQuad ? list[last - h * kQuad] : Entry{-kInfinity<float>};
        farther += held[h].row == entry.row ? kKnown : held[h].distance > entry.distance;
      }
      farther = GroupSum(farther, kQuad);
      is_wanted &= farther < kKnown;
      __syncwarp();
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        const int to = last - h * kQuad + 1;
        if (is_wanted && held[h].distance > entry.distance && to < length) list[to] = held[h];
      }
      if (is_wanted && end == length) limit = fmaxf(held[0].distance, entry.distance);
      const bool has_arrived = farther < kChunk || end == kChunk;
      if (is_wanted && has_arrived && QuadRank() == 0) list[end - farther] = entry;
      is_wanted &= !has_arrived;
    }
    __syncwarp();
    // The second lane held the entry before the last.
    return __shfl_sync(kAllLanes, limit, 1, kQuad);
  }

  const Probe<T>& probe_;
  Shared& shared_;
  const Task task_;
  const bool caches_lists_;
  unsigned changed_ = 0;  // A bit for each query.

  float factor_, offsets_[kQueries], limits_[kQueries];
};

template <class T>
__global__ void __launch_bounds__(Gemm::kThreads, 2)
    ProbeKernel(const __grid_constant__ Probe<T> probe, bool caches_lists) {
  if (!probe.condition.holds()) return;
  Shared& shared = *AlignedShared<Shared>();
  for (;;) {
    if (threadIdx.x == 0) shared.task = AtomicAdd(probe.visits.queue->taken, 1);
    __syncthreads();
    const int task = shared.task;
    if (task >= probe.visits.queue->count) return;
    Block<T>(probe, shared, probe.visits.tasks[task], caches_lists).Run();
    __syncthreads();
  }
}

}  // namespace

template <class T>
void PackLeaves(const Gpu& gpu, const Packing<T>& packing) {
  constexpr int kThreads = 128;
  Launch(gpu, {packing.leaves.count, kWarp}, UnitsKernel<T>, packing);
  Launch(gpu, {CeilDiv(packing.leaves.capacity * kQuad, kThreads), kThreads}, PackKernel<T>,
         packing);
}

template <class T>
void RunProbe(const Gpu& gpu, const Probe<T>& probe, int64_t visitors) {
  const int blocks = Min(ProbeBlocks(visitors), 2 * Multiprocessors());
  // The lists must not cost a multiprocessor its second block.
  constexpr int kReserved = 1024;
  const int available = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int resident = Min<int>(available / (sizeof(Shared) + kReserved), 2);
  const int64_t with_lists =
      sizeof(Shared) + kTileRows * ListStride(probe.lists.length) * sizeof(Entry);
  const bool caches_lists = resident * (with_lists + kReserved) <= available;
  Launch(gpu, {blocks, Gemm::kThreads, caches_lists ? with_lists : int64_t{sizeof(Shared)}},
         ProbeKernel<T>, probe, caches_lists);
}

template void PackLeaves(const Gpu&, const Packing<float>&);
template void PackLeaves(const Gpu&, const Packing<double>&);
template void RunProbe(const Gpu&, const Probe<float>&, int64_t);
template void RunProbe(const Gpu&, const Probe<double>&, int64_t);

}  // namespace jaxops::knn::approximate
