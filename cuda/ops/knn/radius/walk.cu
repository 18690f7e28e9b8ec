// The walk through the tree of a periodic box on the GPU: (queries, dims) to (queries, size).
//
// A warp takes a query, and each lane one child of a node or one row of a leaf, nearest child
// first. Few of a leaf's rows are candidates, so they are queued in shared memory. The roots, the
// nearest images and the merge into the list then run with all lanes busy.
#include "common/gpu/launch.cuh"
#include "ops/knn/radius/walk.h"
#include "ops/knn/tree/list.cuh"

namespace jaxops::knn {
namespace {

constexpr int kMaxWarps = 8, kMaxDepth = 5;  // 2^30 positions make 32^5 leaves.
constexpr int64_t kMaxSharedListBytes = 80 << 10;
constexpr int kGlobalLists = 1024;  // How many warps run if their lists are in global memory.

// A warp's shared memory. Its list follows.
struct alignas(16) WarpState {
  double sums[2 * kWarp];  // The queue of candidates.
  int32_t rows[2 * kWarp];
  uint32_t path[kMaxDepth - 1][kWarp];  // The keys of the children of each node above this one.
};

template <class T>
JAXOPS_HD int64_t BytesOfList(const Walk<T>& walk) {
  return int64_t{BestRows<T>::SharedEntries(walk.capacity())} * sizeof(Rank<T>);
}

// The sums of a warp's query, one for each lane. With kDims > 0, the norm is that of squares.
template <int kDims>
class LaneSums {
 public:
  template <class T>
  __device__ LaneSums(const Walker<T>& walker, Norm norm)
      : tree(walker.tree()), norm_(norm), query_(walker.coordinates()), periods_(walker.periods()) {
    if constexpr (kDims > 0) {
      tree.dims = kDims;
      for (int j = 0; j < kDims; ++j) held_query_[j] = query_[j], held_periods_[j] = periods_[j];
    }
  }

  __device__ double Row(int32_t leaf) const {
    const double* rows = tree.coordinates_of(leaf, 0) + Lane();
    return Sum([&](int j, double query, double period) {
      return GapToRow(query, __ldg(rows + j * kFanOut), period);
    });
  }

  __device__ uint32_t ChildKey(int32_t node) const {
    const double *lows = tree.lows(node, 0) + Lane(), *highs = tree.highs(node, 0) + Lane();
    const double sum = Sum([&](int j, double query, double period) {
      return GapToBox(query, __ldg(lows + j * 2 * kFanOut), __ldg(highs + j * 2 * kFanOut), period);
    });
    return Reach::Key(sum, Lane());
  }

  Tree<double> tree;

 private:
  template <Norm kNorm, class Gap>
  __device__ double Fold(Gap gap) const {
    double sum = 0;
#pragma unroll(kDims > 0 ? kDims : 2)
    for (int j = 0; j < tree.dims; ++j) {
      sum = AddGap<kNorm>(sum, kDims > 0 ? gap(j, held_query_[j], held_periods_[j])
                                         : gap(j, __ldg(query_ + j), __ldg(periods_ + j)));
    }
    return sum;
  }

  template <class Gap>
  __device__ double Sum(Gap gap) const {
    if (kDims > 0 || norm_ == Norm::kSquares) return Fold<Norm::kSquares>(gap);
    return norm_ == Norm::kAbsolute ? Fold<Norm::kAbsolute>(gap) : Fold<Norm::kMaximum>(gap);
  }

  const Norm norm_;
  const double *const query_, *const periods_;
  double held_query_[Max(kDims, 1)], held_periods_[Max(kDims, 1)];
};

// Each lane ranks one of the `count` candidates from `first`, or else gets None.
template <class T>
__device__ Rank<T> RankQueued(const Walker<T>& walker, const WarpState& state, int first,
                              int count) {
  Rank<T> rank = Rank<T>::None();
  __syncwarp();
  if (Lane() < count) {
    const int32_t row = state.rows[first + Lane()];
    const Lattice* lattice = walker.lattice();
    const T distance = walker.Distance(lattice ? lattice->NearestSquare(walker.Difference(row))
                                               : state.sums[first + Lane()]);
    if (walker.IsNeighbor(distance, row)) rank = Rank<T>::Of(distance, row);
  }
  __syncwarp();
  return rank;
}

// Returns how many neighbours it has offered to `best`.
template <int kDims, class T>
__device__ int32_t Search(const Walk<T>& walk, const Walker<T>& walker, WarpState& state,
                          BestRows<T>& best) {
  const LaneSums<kDims> sums(walker, walk.norm);
  const Tree<double>& tree = sums.tree;
  Reach reach = walker.ReachFor(best.worst());
  int32_t node = 0, count = 0;
  int level = 0, queued = 0;
  uint32_t key = sums.ChildKey(node);
  for (bool is_done = false; !is_done;) {
    const uint32_t nearest = __reduce_min_sync(kAllLanes, key);
    if (reach.Covers(nearest)) {
      if (key == nearest) key = Reach::kClosed;
      const int32_t child = Tree<double>::FirstChild(node) + nearest % kFanOut;
      if (reach.last_row < kLargest<uint32_t> &&
          __ldg(tree.min_rows_of(node) + nearest % kFanOut) > reach.last_row) {
        continue;
      }
      if (child < tree.first_leaf) {
        state.path[level++][Lane()] = key;
        key = sums.ChildKey(node = child);
        continue;
      }
      const int32_t row = __ldg(tree.rows_of(child - tree.first_leaf) + Lane());
      const double sum = sums.Row(child - tree.first_leaf);
      const unsigned candidates = __ballot_sync(kAllLanes, sum <= reach.sum);
      if (sum <= reach.sum) {
        const int at = queued + RankInBallot(candidates);
        state.sums[at] = sum, state.rows[at] = row;
      }
      queued += __popc(candidates);
      if (queued < walk.queue_batch()) continue;
    } else if (level > 0) {
      node = Tree<double>::Parent(node);
      key = state.path[--level][Lane()];
      continue;
    } else {
      is_done = true;
    }
    // This leaves fewer than a warp of candidates, so the next leaf's fit, and one pass ends them.
    const int taken = Min(queued, kWarp);
    const Rank<T> rank = RankQueued(walker, state, queued -= taken, taken);
    count += __popc(__ballot_sync(kAllLanes, rank < Rank<T>::None()));
    best.Offer(rank);
    best.Merge();
    if (!walk.has_radius()) reach = walker.ReachFor(best.worst());
  }
  return count;
}

// A block takes `run` consecutive items at a time, whose leaves share the cache.
template <class T, int kDims>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 4)
    WalkKernel(const __grid_constant__ Walk<T> walk, int64_t first, int64_t end, int run,
               char* global_lists) {
  const int warp = Uniform<int>(threadIdx.x / kWarp), warps = blockDim.x / kWarp;
  WarpState* const states = DynamicShared<WarpState>();
  char* list = reinterpret_cast<char*>(states + warps) + warp * BytesOfList(walk);
  if (kDims == 0 && global_lists) {
    list = global_lists + (blockIdx.x * warps + warp) * BytesOfList(walk);
  }
  for (first += int64_t{blockIdx.x} * run; first < end; first += int64_t{gridDim.x} * run) {
    for (int i = warp; i < run && first + i < end; i += warps) {
      const int64_t item = first + i, element = item < walk.items() ? 0 : item / walk.items();
      const Walker<T> walker(walk, element, item - element * walk.items());
      if (Uniform(walker.is_padding())) continue;
      BestRows<T> best(reinterpret_cast<Rank<T>*>(list), walk.capacity());
      const bool searches = Uniform(walker.searches());
      const int32_t count = searches ? Search<kDims>(walk, walker, states[warp], best) : 0;
      walker.Write(best, searches, count, Lane(), kWarp);
    }
  }
}

}  // namespace

template <class T>
int64_t ListBytes(const Gpu&, const Walk<T>& walk) {
  return BytesOfList(walk) > kMaxSharedListBytes ? kGlobalLists * BytesOfList(walk) : 0;
}

template <class T>
void WalkTree(const Gpu& gpu, const Walk<T>& walk, int64_t first, int64_t count, char* lists) {
  if (ListBytes(gpu, walk) > 0) {
    return Launch(gpu, {Min<int64_t>(count, kGlobalLists), kWarp, sizeof(WarpState)},
                  WalkKernel<T, 0>, walk, first, first + count, 1, lists);
  }
  const int64_t warp_bytes = sizeof(WarpState) + BytesOfList(walk);
  const int warps = Clamp<int64_t>((32 << 10) / warp_bytes, 1, kMaxWarps);
  // Each warp takes several queries, once there are enough to fill a GPU several times over.
  const int run = warps * Clamp<int64_t>(count >> 15, 1, 8);
  const int dims = walk.norm == Norm::kSquares ? walk.trees.dims : 0;
  Launch(gpu, {StridingBlocks(count, run), warps * kWarp, warps * warp_bytes},
         dims == 3   ? WalkKernel<T, 3>
         : dims == 2 ? WalkKernel<T, 2>
                     : WalkKernel<T, 0>,
         walk, first, first + count, run, static_cast<char*>(nullptr));
}

template int64_t ListBytes(const Gpu&, const Walk<float>&);
template int64_t ListBytes(const Gpu&, const Walk<double>&);
template void WalkTree(const Gpu&, const Walk<float>&, int64_t, int64_t, char*);
template void WalkTree(const Gpu&, const Walk<double>&, int64_t, int64_t, char*);

}  // namespace jaxops::knn
