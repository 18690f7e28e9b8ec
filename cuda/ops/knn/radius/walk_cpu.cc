// The walk through the tree of a periodic box on the CPU. A thread takes a range of queries, and
// computes the 32 sums of each visit with SIMD. Candidates are queued, and ranked 32 at a time.
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/knn/radius/list_cpu.h"
#include "ops/knn/radius/walk.h"

namespace jaxops::knn {
namespace {

constexpr int64_t kItemsPerTask = 128;

// The children of a node on the path.
struct Children {
  uint32_t open;  // Those that were in reach, and have not been visited.
  uint32_t keys[kFanOut];

  // The one to visit next, or -1. The order matters only if the reach shrinks.
  int Next(Reach reach, bool nearest_first) {
    if (!open) return -1;
    int next = LowestBit(open);
    if (nearest_first) {
      uint32_t nearest = Reach::kClosed;
      for (const uint32_t key : keys) nearest = Min(nearest, key);
      if (!reach.Covers(nearest)) return -1;
      keys[next = nearest % kFanOut] = Reach::kClosed;
    }
    open &= ~(1u << next);
    return next;
  }
};

template <class T>
class Searcher {
 public:
  explicit Searcher(const Walk<T>& walk)
      : walk_(walk), best_(walk.capacity(), walk.has_radius()), path_(walk.trees.depth) {}

  void Answer(const Walker<T>& walker) {
    const bool searches = walker.searches();
    best_.Clear();
    count_ = 0;
    if (searches) Search(walker);
    walker.Write(best_, searches, count_, 0, 1);
  }

 private:
  using Sums = double[kFanOut];

  void Search(const Walker<T>& walker) {
    tree_ = walker.tree(), query_ = walker.coordinates(), periods_ = walker.periods();
    UpdateReach(walker);
    int32_t node = 0;
    Children* children = path_.data();
    Open(node, *children);
    for (bool is_done = false; !is_done;) {
      if (const int next = children->Next(reach_, !walk_.has_radius()); next >= 0) {
        const int32_t child = Tree<double>::FirstChild(node) + next;
        if (!walk_.has_radius() && tree_.min_rows_of(node)[next] > reach_.last_row) continue;
        if (child < tree_.first_leaf) {
          Open(node = child, *++children);
          continue;
        }
        Queue(child - tree_.first_leaf);
        if (queued_ < walk_.queue_batch()) continue;
      } else if (node > 0) {
        node = Tree<double>::Parent(node), --children;
        continue;
      } else {
        is_done = true;
      }
      RankQueued(walker);
    }
    best_.Finish();
  }

  void UpdateReach(const Walker<T>& walker) {
    reach_ = walker.ReachFor(best_.worst());
    // By monotonicity, no way through the boundary is shorter than that to a row on its far side.
    may_wrap_ = false;
    for (int j = 0; j < tree_.dims; ++j) {
      const double gap = periods_[j] - (std::abs(query_[j]) + periods_[j] / 2);
      may_wrap_ |= gap * gap <= reach_.sum;  // NaN, and so false, on an open axis.
    }
  }

  void Open(int32_t node, Children& children) const {
    const double *lows = tree_.lows(node, 0), *highs = tree_.highs(node, 0);
    Sums sums;
    Sum(sums, [&](int64_t j, int i, double query, auto... period) {
      return GapToBox(query, lows[j * 2 * kFanOut + i], highs[j * 2 * kFanOut + i], period...);
    });
    children.open = InReach(sums);
    if (walk_.has_radius()) return;
#pragma omp simd
    for (int i = 0; i < kFanOut; ++i) children.keys[i] = Reach::Key(sums[i], i);
  }

  void Queue(int32_t leaf) {
    const double* coordinates = tree_.coordinates_of(leaf, 0);
    const int32_t* rows = tree_.rows_of(leaf);
    Sums sums;
    Sum(sums, [&](int64_t j, int i, double query, auto... period) {
      return GapToRow(query, coordinates[j * kFanOut + i], period...);
    });
    int queued = queued_;
    for (uint32_t candidates = InReach(sums); candidates; candidates &= candidates - 1, ++queued) {
      sums_[queued] = sums[LowestBit(candidates)];
      rows_[queued] = rows[LowestBit(candidates)];
    }
    queued_ = queued;
  }

  // Leaves fewer than 32 candidates, so the next leaf's fit, and one more call ends them.
  void RankQueued(const Walker<T>& walker) {
    const int taken = Min(queued_, kFanOut);
    queued_ -= taken;
    double* sums = sums_ + queued_;
    const int32_t* rows = rows_ + queued_;
    if (walker.lattice()) FindTrueSums(walker, rows, taken, sums);
    top_k::KeyFor<T> bits[kFanOut];
#pragma omp simd
    for (int i = 0; i < kFanOut; ++i) bits[i] = Rank<T>::Of(walker.Distance(sums[i]), 0).bits;
    const uint32_t neighbors = LowBits(taken) & Ballot<top_k::KeyFor<T>>([&](int i) {
                                 return walker.IsNeighbor(BitCast<T>(bits[i]), rows[i]);
                               });
    count_ += CountBits(neighbors);
    best_.Offer(bits, rows, neighbors);
    if (!walk_.has_radius()) UpdateReach(walker);
  }

  // Most differences need only be wrapped, which is done with SIMD.
  static void FindTrueSums(const Walker<T>& walker, const int32_t* rows, int count, double* sums) {
    const Lattice& lattice = *walker.lattice();
    double differences[3][kFanOut];
    for (int i = 0; i < count; ++i) {
      const Vector3 v = walker.Difference(rows[i]);
      for (int j = 0; j < 3; ++j) differences[j][i] = v.at[j];
    }
    const auto difference = [&](int i) {
      return Vector3{{differences[0][i], differences[1][i], differences[2][i]}};
    };
    double longest = 0;
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Vector3 wrapped = lattice.Wrapped(difference(i));
      sums[i] = wrapped.Dot(wrapped);
    }
    for (int i = 0; i < count; ++i) longest = Max(longest, sums[i]);
    if (lattice.IsShortest(longest)) return;
    for (int i = 0; i < count; ++i) sums[i] = lattice.NearestSquare(difference(i));
  }

  uint32_t InReach(const Sums& sums) const {
    const double limit = reach_.sum;
    return Ballot<uint64_t>([&](int i) { return sums[i] <= limit; });
  }

  // gap(j, i, query, period) is the gap along axis j to the i-th row or box.
  template <Norm kNorm, class Gap>
  void Fold(Sums& sums, Gap gap) const {
    const double first_query = query_[0], first_period = periods_[0];
#pragma omp simd simdlen(kFanOut)
    for (int i = 0; i < kFanOut; ++i) {
      const double first = gap(0, i, first_query, first_period);
      sums[i] = kNorm == Norm::kSquares ? first * first : first;
    }
    for (int j = 1; j < tree_.dims; ++j) {
      const double query = query_[j], period = periods_[j];
#pragma omp simd simdlen(kFanOut)
      for (int i = 0; i < kFanOut; ++i) sums[i] = AddGap<kNorm>(sums[i], gap(j, i, query, period));
    }
  }

  // Most queries are too far from the boundary to reach through it, which halves the arithmetic.
  template <class Gap>
  void Sum(Sums& sums, Gap gap) const {
    if (walk_.norm == Norm::kAbsolute) return Fold<Norm::kAbsolute>(sums, gap);
    if (walk_.norm == Norm::kMaximum) return Fold<Norm::kMaximum>(sums, gap);
    if (may_wrap_) return Fold<Norm::kSquares>(sums, gap);
    Fold<Norm::kSquares>(sums,
                         [&](int j, int i, double query, double) { return gap(j, i, query); });
  }

  const Walk<T>& walk_;
  NeighborList<T> best_;
  std::vector<Children> path_;
  Tree<double> tree_;
  const double *query_, *periods_;
  Reach reach_;
  bool may_wrap_;  // Under the norm of squares.
  int32_t count_ = 0;
  int queued_ = 0;
  double sums_[2 * kFanOut] = {};
  int32_t rows_[2 * kFanOut] = {};
};

// In the tree's order, consecutive queries and their lists are far apart in memory. GCC drops a
// call that only prefetches, unless it is inlined first.
template <class T>
[[gnu::always_inline]] inline void Prefetch(const Walk<T>& walk, const Walker<T>& walker) {
  if (walker.is_padding()) return;
  __builtin_prefetch(walker.coordinates());
  __builtin_prefetch(walk.counts + walker.output(), 1);
  constexpr int kMaxSlots = 128;
  for (int slot = 0; slot < Min(walk.size, kMaxSlots); slot += kLineBytes / sizeof(T)) {
    __builtin_prefetch(walk.distances + walker.output() * walk.size + slot, 1);
    __builtin_prefetch(walk.indices + walker.output() * walk.size + slot, 1);
  }
}

}  // namespace

template <class T>
void WalkTree(const Cpu& cpu, const Walk<T>& walk, int64_t first, int64_t count, char*) {
  const int64_t grain =
      Clamp<int64_t>(count / (4 * Max<int64_t>(cpu.threads, 1)), 1, kItemsPerTask);
  ParallelFor(cpu, count, grain, [&](int64_t begin, int64_t end) {
    Searcher<T> searcher(walk);
    const auto walker_of = [&](int64_t item) {
      const int64_t element = item < walk.items() ? 0 : item / walk.items();
      return Walker<T>(walk, element, item - element * walk.items());
    };
    WithSimd([&](auto) {
      for (int64_t item = first + begin; item < first + end; ++item) {
        if (item + 1 < first + end) Prefetch(walk, walker_of(item + 1));
        if (const Walker<T> walker = walker_of(item); !walker.is_padding()) searcher.Answer(walker);
      }
    });
  });
}

template void WalkTree(const Cpu&, const Walk<float>&, int64_t, int64_t, char*);
template void WalkTree(const Cpu&, const Walk<double>&, int64_t, int64_t, char*);

}  // namespace jaxops::knn
