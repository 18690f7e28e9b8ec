// The walk through the tree of a periodic box on the CPU. A thread takes a range of queries, and
// computes the 32 sums of each visit with SIMD. Candidates are queued, and ranked 32 at a time.
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/knn/radius/walk.h"
#include "ops/knn/tree/list_cpu.h"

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
      : walk_(walk), best_(walk.capacity()), path_(walk.trees.depth) {}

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
    reach_ = walker.ReachFor(best_.worst());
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
  }

  void Open(int32_t node, Children& children) const {
    const double *lows = tree_.lows(node, 0), *highs = tree_.highs(node, 0);
    Sums sums;
    Sum(sums, [&](int64_t j, int i, double query, double period) {
      return GapToBox(query, lows[j * 2 * kFanOut + i], highs[j * 2 * kFanOut + i], period);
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
    Sum(sums, [&](int64_t j, int i, double query, double period) {
      return GapToRow(query, coordinates[j * kFanOut + i], period);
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
    for (int i = 0; walker.is_skewed() && i < taken; ++i) sums[i] = walker.SkewedSum(rows[i]);
    top_k::KeyFor<T> bits[kFanOut];
#pragma omp simd
    for (int i = 0; i < kFanOut; ++i) bits[i] = Rank<T>::Of(walker.Distance(sums[i]), 0).bits;
    const uint32_t neighbors = LowBits(taken) & Ballot<top_k::KeyFor<T>>([&](int i) {
                                 return walker.IsNeighbor(BitCast<T>(bits[i]), rows[i]);
                               });
    count_ += CountBits(neighbors);
    const auto worst = best_.worst().bits;
    best_.Offer(bits, rows,
                neighbors & Ballot<top_k::KeyFor<T>>([&](int i) { return bits[i] <= worst; }));
    best_.Merge();
    if (!walk_.has_radius()) reach_ = walker.ReachFor(best_.worst());
  }

  uint32_t InReach(const Sums& sums) const {
    const double limit = reach_.sum;
    return Ballot<uint64_t>([&](int i) { return sums[i] <= limit; });
  }

  // gap(j, i, query, period) is the gap along axis j to the i-th row or box.
  template <Norm kNorm, class Gap>
  void Fold(Sums& sums, Gap gap) const {
#pragma omp simd
    for (int i = 0; i < kFanOut; ++i) sums[i] = AddGap<kNorm>(0, gap(0, i, *query_, *periods_));
    for (int j = 1; j < tree_.dims; ++j) {
      const double query = query_[j], period = periods_[j];
#pragma omp simd
      for (int i = 0; i < kFanOut; ++i) sums[i] = AddGap<kNorm>(sums[i], gap(j, i, query, period));
    }
  }

  template <class Gap>
  void Sum(Sums& sums, Gap gap) const {
    if (walk_.norm == Norm::kSquares) return Fold<Norm::kSquares>(sums, gap);
    walk_.norm == Norm::kAbsolute ? Fold<Norm::kAbsolute>(sums, gap)
                                  : Fold<Norm::kMaximum>(sums, gap);
  }

  const Walk<T>& walk_;
  BestRowsOnCpu<T> best_;
  std::vector<Children> path_;
  Tree<double> tree_;
  const double *query_, *periods_;
  Reach reach_;
  int32_t count_ = 0;
  int queued_ = 0;
  double sums_[2 * kFanOut] = {};
  int32_t rows_[2 * kFanOut] = {};
};

}  // namespace

template <class T>
void WalkTree(const Cpu& cpu, const Walk<T>& walk, int64_t first, int64_t count, char*) {
  const int64_t grain =
      Clamp<int64_t>(count / (4 * Max<int64_t>(cpu.threads, 1)), 1, kItemsPerTask);
  ParallelFor(cpu, count, grain, [&](int64_t begin, int64_t end) {
    Searcher<T> searcher(walk);
    WithSimd([&](auto) {
      for (int64_t item = first + begin; item < first + end; ++item) {
        const Walker<T> walker(walk, item / walk.items(), item % walk.items());
        if (!walker.is_padding()) searcher.Answer(walker);
      }
    });
  });
}

template void WalkTree(const Cpu&, const Walk<float>&, int64_t, int64_t, char*);
template void WalkTree(const Cpu&, const Walk<double>&, int64_t, int64_t, char*);

}  // namespace jaxops::knn
