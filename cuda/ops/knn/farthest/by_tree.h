// Farthest point sampling on a k-d tree, for rows of at most kNarrowDims dimensions.
//
// Each leaf and node records its best row. A step opens only the children whose box is nearer to
// the sample than that row's score, since no other score can fall. It goes down level by level,
// updates the opened leaves, and then refreshes the records on the way up.
//
// One *team* runs a whole problem: a thread block on the GPU, and a thread on the CPU. A team has
// groups of 32 lanes, one lane for each child of a node or row of a leaf:
//
//   group(), groups()            this group's number, and their count
//   leads()                      whether this is the group's first lane
//   Sync()                       a barrier of the team
//   Best(f)                      the best of the Scored f(lane)
//   Append(f, first, list, &n)   appends first + lane to the list wherever f(lane) holds
#pragma once

#include "ops/knn/farthest/sampling.h"

namespace jaxops::knn {

// One entry for each child, which is at its number minus 1.
struct Records {
  double* scores;
  int32_t* rows;
  int32_t* opened;  // Each level lists its opened children from its first entry on.

  static constexpr int kChildBytes = sizeof(double) + 2 * sizeof(int32_t);

  JAXOPS_HD Records(char* memory, int64_t children)
      : scores(reinterpret_cast<double*>(memory)),
        rows(reinterpret_cast<int32_t*>(scores + children)),
        opened(rows + children) {}
};

template <class T>
JAXOPS_HD int64_t RecordBytes(const Tree<T>& tree) {
  return int64_t{tree.nodes} * kFanOut * Records::kChildBytes;
}

// What a team's groups tell each other in a step.
struct StepState {
  static constexpr int kMaxDepth = 6;
  static_assert(int64_t{1} << 5 * kMaxDepth >= kMaxTreePositions);

  int32_t sample;
  int32_t opened[kMaxDepth + 1];  // The length of each level's list.
};

// The loops over the dimensions are unrolled to kDims, and those beyond the rows' own add 0.
template <class T, int kDims, class Team>
class TreeSampler {
 public:
  JAXOPS_HD TreeSampler(Team team, const Sampling<T>& sampling, const Tree<T>& tree, char* records,
                        StepState& state)
      : team_(team),
        sampling_(sampling),
        tree_(tree),
        records_(records, tree.nodes * kFanOut),
        state_(state) {}

  JAXOPS_HD void Run() {
    Initialize();
    for (int32_t step = 0, steps = sampling_.steps(); step < steps; ++step) {
      if (team_.group() == 0) Begin(step);
      team_.Sync();
      if (state_.sample < 0) return;
      if (team_.group() != 0) Load(state_.sample);
      int32_t first = 1;
      for (int level = 1; level < tree_.depth; ++level, first = Tree<T>::FirstChild(first)) {
        ForOpened(level, first,
                  [&](int32_t node) { Open(node, level + 1, Tree<T>::FirstChild(first)); });
      }
      ForOpened(tree_.depth, first, [&](int32_t leaf) { Record(leaf, Update(leaf - first)); });
      for (int level = tree_.depth - 1; level > 0; --level) {
        first = Tree<T>::Parent(first);
        ForOpened(level, first, [&](int32_t node) { Record(node, BestChild(node)); });
      }
    }
  }

 private:
  // Siblings that the last of a level lacks have no available row, so they are never opened.
  JAXOPS_HD void Initialize() {
    for (int32_t first = tree_.first_leaf, count = tree_.leaves(); first > 0;
         first = Tree<T>::Parent(first), count = CeilDiv(count, kFanOut)) {
      for (int32_t i = team_.group(); i < RoundUp(count, kFanOut); i += team_.groups()) {
        const bool is_leaf = first == tree_.first_leaf;
        Record(first + i, i >= count ? Scored{}
                          : is_leaf  ? InitializeLeaf(i)
                                     : BestChild(first + i));
      }
      team_.Sync();
    }
  }

  JAXOPS_HD Scored InitializeLeaf(int32_t leaf) {
    return team_.Best([&](int lane) {
      const int32_t row = tree_.rows_of(leaf)[lane];
      return Scored{scores_of(leaf)[lane] = sampling_.InitialScore(row, row >= 0), row};
    });
  }

  // Chooses the sample, and opens the root.
  JAXOPS_HD void Begin(int32_t step) {
    const int32_t sample = BestChild(0).row_if_available();
    if (team_.leads()) state_ = {sample, {}}, sampling_.indices[step] = sample;
    if (sample < 0) return;
    Load(sample);
    Open(0, 1, 1);
  }

  JAXOPS_HD void Load(int32_t sample) {
    sample_ = sample;
    for (int j = 0; j < kDims; ++j) point_[j] = sampling_.row(sample)[column(j)];
  }

  template <class Visit>
  JAXOPS_HD void ForOpened(int level, int32_t first, Visit visit) {
    const int32_t count = state_.opened[level];
    for (int32_t i = team_.group(); i < count; i += team_.groups())
      visit(records_.opened[first - 1 + i]);
    team_.Sync();
  }

  // `level` is that of the node's children, and `first` is the number of its first member.
  JAXOPS_HD void Open(int32_t node, int level, int32_t first) {
    const auto may_change = [&](int lane) {
      // Every operation is monotonic, so no row in the box has a smaller sum.
      const double bound = Sum([&](int j, double x) {
        return Max(Max(tree_.lows(node, j)[lane] - x, x - tree_.highs(node, j)[lane]), 0.0);
      });
      const int32_t child = node * kFanOut + lane;
      return (bound < records_.scores[child]) | (records_.rows[child] == sample_);
    };
    team_.Append(may_change, Tree<T>::FirstChild(node), records_.opened + first - 1,
                 state_.opened[level]);
  }

  JAXOPS_HD Scored Update(int32_t leaf) {
    return team_.Best([&](int lane) {
      const int32_t row = tree_.rows_of(leaf)[lane];
      double& score = scores_of(leaf)[lane];
      const double sum =
          Sum([&](int j, double x) { return tree_.coordinates_of(leaf, j)[lane] - x; });
      return Scored{score = Lowered(score, sum, row == sample_), row};
    });
  }

  JAXOPS_HD Scored BestChild(int32_t node) const {
    return team_.Best([&](int lane) {
      return Scored{records_.scores[node * kFanOut + lane], records_.rows[node * kFanOut + lane]};
    });
  }

  JAXOPS_HD void Record(int32_t child, Scored best) {
    if (team_.leads()) records_.scores[child - 1] = best.score, records_.rows[child - 1] = best.row;
  }

  // The sum of the squares of difference(column, the sample's coordinate).
  template <class Difference>
  JAXOPS_HD double Sum(Difference difference) const {
    double sum = 0;
    JAXOPS_UNROLL
    for (int j = 0; j < kDims; ++j) {
      const double value = difference(column(j), point_[j]);
      sum = AddSquare(sum, j < tree_.dims ? value : 0);
    }
    return sum;
  }

  JAXOPS_HD int column(int j) const { return Min(j, tree_.dims - 1); }
  JAXOPS_HD double* scores_of(int32_t leaf) const { return sampling_.scores + leaf * kFanOut; }

  Team team_;
  Sampling<T> sampling_;
  Tree<T> tree_;
  Records records_;
  StepState& state_;
  int32_t sample_ = -1;
  double point_[kDims] = {};
};

// `records` has RecordBytes for each element of the batch.
template <class T>
void SampleByTree(const Cpu&, const Sampling<T>& sampling, const Tree<T>& trees, char* records);
template <class T>
void SampleByTree(const Gpu&, const Sampling<T>& sampling, const Tree<T>& trees, char* records);

}  // namespace jaxops::knn
