// Depth-first traversal of the k-d tree on the CPU. A thread takes a range of queries, and computes
// the 32 distances of each visit with SIMD.
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/knn/tree/list_cpu.h"

namespace jaxops::knn {
namespace {

constexpr int64_t kItemsPerTask = 64;

// The children of a node on the path. One that has been visited is infinitely far.
template <class T>
struct Children {
  using Bits = top_k::KeyFor<T>;

  Bits bits[kFanOut];
  const uint32_t* min_rows;

  Rank<T> operator[](int child) const { return {min_rows[child], bits[child]}; }

  // The one to visit next, or -1 if none ranks before `worst`.
  int Next(Rank<T> worst) const {
    Bits minimum = kLargest<Bits>;
    for (int i = 0; i < kFanOut; ++i) minimum = Min(minimum, bits[i]);
    if (minimum > worst.bits) return -1;
    uint32_t tied = Ballot<Bits>([&](int i) { return bits[i] == minimum; });
    int next = LowestBit(tied);
    while (tied &= tied - 1) {
      if (min_rows[LowestBit(tied)] < min_rows[next]) next = LowestBit(tied);
    }
    return (*this)[next] < worst ? next : -1;
  }
};

template <class T, class C>
class Traverser {
 public:
  explicit Traverser(const Traversal<T, C>& traversal)
      : traversal_(traversal), best_(traversal.wanted()), path_(traversal.tree.depth) {}

  void Answer(int32_t query) {
    const PointCloud<T> queries{traversal_.search.queries};
    const bool searches = traversal_.search.query_mask[query] && queries.is_finite(query);
    const int wanted = traversal_.wanted();
    int32_t leaves = 0;
    best_.Clear();
    if (searches && wanted > 0) {
      for (int j = 0; j < traversal_.tree.dims; ++j) query_[j] = queries.at(query, j);
      if (traversal_.resumes) best_.Load(&traversal_.carry(query, 0));
      leaves = Descend(traversal_.self_row(query));
      best_.Merge();
    }
    for (int slot = 0; slot < wanted; ++slot) traversal_.Write(query, slot, best_[slot]);
    traversal_.WriteStatus(query, searches, leaves);
  }

 private:
  using Sums = double[kFanOut];

  // Returns how many leaves it opened.
  int32_t Descend(uint32_t self_row) {
    int32_t node = 0, leaves = 0;
    Children<T>* children = path_.data();
    RankChildren(node, *children);
    while (true) {
      const int next = children->Next(best_.worst());
      if (next < 0) {
        if (node == 0) return leaves;
        node = Tree<C>::Parent(node);
        --children;
        continue;
      }
      children->bits[next] = Rank<T>::None().bits;
      const int32_t child = Tree<C>::FirstChild(node) + next;
      if (child < traversal_.tree.first_leaf) {
        RankChildren(node = child, *++children);
      } else {
        OfferRows(child - traversal_.tree.first_leaf, self_row);
        ++leaves;
      }
    }
  }

  void RankChildren(int32_t node, Children<T>& children) const {
    const C *lows = traversal_.tree.lows(node, 0), *highs = traversal_.tree.highs(node, 0);
    Sums sums;
    Sum(sums, [&](int j, int i) {
      return Clamp(query_[j], lows[j * 2 * kFanOut + i], highs[j * 2 * kFanOut + i]);
    });
    Round(sums, children.bits);
    children.min_rows = traversal_.tree.min_rows_of(node);
  }

  void OfferRows(int32_t leaf, uint32_t self_row) {
    const C* coordinates = traversal_.tree.coordinates_of(leaf, 0);
    const int32_t* rows = traversal_.tree.rows_of(leaf);
    Sums sums;
    Sum(sums, [&](int j, int i) { return coordinates[j * kFanOut + i]; });
    const double limit = SumLimit(traversal_.search.metric, best_.worst());
    if (!Ballot<uint64_t>([&](int i) { return sums[i] <= limit; })) return;
    top_k::KeyFor<T> bits[kFanOut];
    Round(sums, bits);
    const Rank<T> worst = best_.worst();
    best_.Offer(bits, rows, Ballot<top_k::KeyFor<T>>([&](int i) -> bool {
                  const uint32_t row = rows[i];
                  return (row != self_row) &
                         ((bits[i] < worst.bits) | ((bits[i] == worst.bits) & (row < worst.row)));
                }));
  }

  // Turns sums into the bits of distances.
  void Round(const Sums& sums, top_k::KeyFor<T> (&bits)[kFanOut]) const {
    const auto round = [&](auto finish) {
#pragma omp simd
      for (int i = 0; i < kFanOut; ++i) bits[i] = Rank<T>::Of(finish(sums[i]), 0).bits;
    };
    switch (TraitsOf(traversal_.search.metric).epilogue) {
      case Epilogue::kSqrt:
        return round([](double sum) { return std::sqrt(sum); });
      case Epilogue::kCosine:
        return round([](double sum) { return FinishCosine(sum); });
      case Epilogue::kIdentity:
        return round([](double sum) { return sum; });
      case Epilogue::kNegate:
        return;  // IsImplemented allows it no tree.
    }
  }

  // target(j, i) is coordinate j of the i-th row or box.
  template <class Target>
  void Sum(Sums& sums, Target target) const {
    const auto add_up = [&](bool manhattan) {
#pragma omp simd
      for (int i = 0; i < kFanOut; ++i)
        sums[i] = AddTerm(manhattan, 0, double{query_[0]} - target(0, i));
      for (int j = 1; j < traversal_.tree.dims; ++j) {
        const double query = query_[j];
#pragma omp simd
        for (int i = 0; i < kFanOut; ++i)
          sums[i] = AddTerm(manhattan, sums[i], query - target(j, i));
      }
    };
    SumsAbsoluteDifferences(traversal_.search.metric) ? add_up(true) : add_up(false);
  }

  const Traversal<T, C> traversal_;
  BestRowsOnCpu<T> best_;
  std::vector<Children<T>> path_;
  C query_[kMaxTreeDims + 1];
};

}  // namespace

template <class T, class C>
void TraverseTree(const Cpu& cpu, const Traversal<T, C>& traversal) {
  const int64_t items = traversal.items;
  ParallelFor(cpu, traversal.search.batch * items, kItemsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t element = begin / items; element * items < end; ++element) {
      const Traversal<T, C> one = traversal.of(element);
      const int64_t first = element * items;
      Traverser<T, C> traverser(one);
      WithSimd([&](auto) {
        for (int64_t i = Max(begin, first); i < Min(end, first + items); ++i) {
          const int32_t query = one.query(i - first);
          if (query < one.search.queries.count) traverser.Answer(query);
        }
      });
    }
  });
}

template void TraverseTree(const Cpu&, const Traversal<float, float>&);
template void TraverseTree(const Cpu&, const Traversal<float, double>&);
template void TraverseTree(const Cpu&, const Traversal<double, double>&);

}  // namespace jaxops::knn
