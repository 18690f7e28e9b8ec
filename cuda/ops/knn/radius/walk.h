// What a query computes as it walks the tree of a periodic box, on both platforms.
//
// Coordinates are wrapped to half a period around 0, and an open axis has an infinite period. The
// *sum* of a row is its distance before the root. That of a box comes from the same monotonic
// steps, so it never exceeds the sum of a row inside. A row whose sum is in reach is a *candidate*.
#pragma once

#include "ops/knn/radius/lattice.h"
#include "ops/knn/tree/traversal.h"

namespace jaxops::knn {

enum class Norm { kSquares, kAbsolute, kMaximum };

// The NaN coordinates of an excluded row give a NaN sum.
template <Norm kNorm>
JAXOPS_HD double AddGap(double sum, double gap) {
  return kNorm == Norm::kMaximum ? Max(gap, sum) : AddTerm(kNorm == Norm::kAbsolute, sum, gap);
}

// Along one axis, the gap to a row or a box. With a period, the way may lead through the boundary.
JAXOPS_HD inline double GapToRow(double query, double row) { return std::abs(query - row); }

JAXOPS_HD inline double GapToRow(double query, double row, double period) {
  return Min(GapToRow(query, row), period - GapToRow(query, row));
}

JAXOPS_HD inline double GapToBox(double query, double low, double high) {
  return Max(Max(low - query, query - high), 0.0);
}

JAXOPS_HD inline double GapToBox(double query, double low, double high, double period) {
  return Min(GapToBox(query, low, high), period + Min(low - query, query - high));
}

// What a query may still find.
struct Reach {
  double sum;         // Finite, so that an empty box is never in reach.
  uint32_t last_row;  // Once the whole list is at distance 0, only lower indices can enter.

  // A child's key orders it by the leading bits of its sum, and ends with its number.
  static constexpr uint32_t kClosed = kLargest<uint32_t>;

  JAXOPS_HD static uint32_t Key(double sum, uint32_t child) {
    return (BitCast<uint64_t>(sum) >> 32 & (kLargest<int32_t> - (kFanOut - 1))) | child;
  }
  JAXOPS_HD bool Covers(uint32_t key) const { return key <= Key(sum, kFanOut - 1); }
};

template <class T>
struct Walk {
  Norm norm;
  bool takes_sqrt;
  Self self;
  bool in_tree_order;  // Whether the queries are the tree's rows, taken in its order.
  bool shares_tree;    // Whether one tree serves the whole batch.
  Tree<double> trees;
  int32_t rows, queries, size;
  Batched<const double> periods;            // (dims): all NaN if the box is invalid
  Batched<const double> query_coordinates;  // (queries, dims)
  // In a skewed cell the sums are only lower bounds, and these give the true distances.
  Batched<const Lattice> lattices;
  Batched<const Vector3> query_positions, row_positions;
  Mask query_mask;
  Batched<const T> radii;
  int radius_stride;  // 0 if the queries share a radius.
  T* distances;       // (batch, queries, size)
  int32_t* indices;   // The same.
  int32_t* counts;    // (batch, queries)

  // The work items of one element of the batch: its queries, and padding.
  JAXOPS_HD int32_t items() const { return in_tree_order ? trees.positions : queries; }

  JAXOPS_HD bool has_radius() const { return radii.data != nullptr; }

  // How many rows a query lists, besides itself.
  JAXOPS_HD int32_t wanted() const { return size - (self == Self::kFirst); }
  JAXOPS_HD int32_t capacity() const { return Max(Min(wanted(), rows), 1); }

  // How many candidates are queued before they are ranked. Without a radius, the reach is out of
  // date meanwhile.
  JAXOPS_HD int queue_batch() const { return has_radius() ? kFanOut : MergeBatchSize(capacity()); }
};

template <class T>
class Walker {
 public:
  JAXOPS_HD Walker(const Walk<T>& walk, int64_t element, int32_t item)
      : walk_(walk), element_(element), query_(item) {
    if (walk.in_tree_order) query_ = Max(tree().rows[item], ~tree().rows[item]);
    if (walk.has_radius() && !is_padding()) {
      // Adding 0 clears the sign of -0, whose bits would rank last.
      radius_ = Min(walk.radii[element][query_ * walk.radius_stride] + T{0}, kLargest<T>);
    }
  }

  JAXOPS_HD bool is_padding() const { return query_ >= walk_.queries; }

  JAXOPS_HD Tree<double> tree() const { return walk_.trees.from(walk_.shares_tree ? 0 : element_); }
  JAXOPS_HD const double* periods() const { return walk_.periods[element_]; }
  JAXOPS_HD const double* coordinates() const {
    return walk_.query_coordinates[element_] + int64_t{query_} * walk_.trees.dims;
  }

  JAXOPS_HD int64_t output() const { return element_ * walk_.queries + query_; }

  JAXOPS_HD bool searches() const {
    bool searches = radius_ >= 0 && walk_.query_mask.from(element_)[query_];
    JAXOPS_UNROLL_BY(1)
    for (int j = 0; j < walk_.trees.dims; ++j) searches &= IsFinite(coordinates()[j]);
    return searches;
  }

  // `worst` ends the list so far. With a radius, the rows after it must still be counted.
  JAXOPS_HD Reach ReachFor(Rank<T> worst) const {
    if (walk_.has_radius()) worst = Rank<T>::Of(radius_, kLargest<uint32_t>);
    double sum = SumLimit(walk_.takes_sqrt ? Metric::kEuclidean : Metric::kSqEuclidean, worst);
    if (walk_.lattices.data) {
      // The tree's coordinates are rounded, relative to the positions of the query and the row.
      const Vector3 position = walk_.query_positions[element_][query_];
      const double length = std::sqrt(sum);
      const double widened = length + 0x1p-40 * (length + std::sqrt(position.Dot(position)));
      sum = widened * widened;
    }
    return {Min(sum, kLargest<double>), worst.bits == 0 ? worst.row : kLargest<uint32_t>};
  }

  // Null unless the cell is skewed. A candidate's true sum is then NearestSquare(Difference(row)).
  JAXOPS_HD const Lattice* lattice() const { return walk_.lattices[element_]; }
  JAXOPS_HD Vector3 Difference(int32_t row) const {
    return walk_.query_positions[element_][query_].Minus(walk_.row_positions[element_][row]);
  }

  JAXOPS_HD T Distance(double sum) const { return walk_.takes_sqrt ? std::sqrt(sum) : sum; }

  JAXOPS_HD bool IsNeighbor(T distance, int32_t row) const {
    return (distance <= radius_) & ((row != query_) | (walk_.self == Self::kCompetes));
  }

  // Writes every `step`-th slot from `first`. best[i] is the i-th of the `count` neighbours.
  template <class List>
  JAXOPS_HD void Write(const List& best, bool searched, int32_t count, int first, int step) const {
    const bool is_valid = periods()[0] > 0, has_self = walk_.self == Self::kFirst;
    const T empty = is_valid ? kInfinity<T> : kNaN<T>;
    T* const distances = walk_.distances + output() * walk_.size;
    int32_t* const indices = walk_.indices + output() * walk_.size;
    count += has_self && searched;
    const int32_t filled = Min(count, walk_.size);
    int64_t slot = first;
    JAXOPS_UNROLL_BY(1)
    for (; slot < filled; slot += step) {
      const Rank<T> rank = slot < has_self ? Rank<T>::Of(0, query_) : best[slot - has_self];
      distances[slot] = rank.distance(), indices[slot] = rank.row;
    }
    JAXOPS_UNROLL_BY(1)
    for (; slot < walk_.size; slot += step) distances[slot] = empty, indices[slot] = -1;
    if (first == 0) walk_.counts[output()] = !is_valid ? -1 : walk_.has_radius() ? count : filled;
  }

 private:
  const Walk<T>& walk_;
  int64_t element_;
  int32_t query_;
  T radius_ = kLargest<T>;
};

// The scratch for lists that are too long for a GPU's shared memory.
template <class T>
int64_t ListBytes(const Cpu&, const Walk<T>&) {
  return 0;
}
template <class T>
int64_t ListBytes(const Gpu&, const Walk<T>& walk);

// Answers the work items [first, first + count), which are numbered across the batch.
template <class T>
void WalkTree(const Cpu&, const Walk<T>& walk, int64_t first, int64_t count, char* lists);
template <class T>
void WalkTree(const Gpu&, const Walk<T>& walk, int64_t first, int64_t count, char* lists);

}  // namespace jaxops::knn
