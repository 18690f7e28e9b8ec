// The state of Boruvka's algorithm on the graph of mutual reachability. docs/internals/hdbscan.md
// defines the terms.
#pragma once

#include "common/arena.h"
#include "common/atomics.h"
#include "ops/top_k/order.h"

namespace jaxops::hdbscan {

// Weights and distances are never negative, so their bits order them, with NaN after +inf.
template <class T>
using Bits = top_k::KeyFor<T>;

// An edge as one of its ends sees it. Links have the order of their edges.
template <class T>
struct Link {
  T weight, distance;
  int32_t row;  // The other end.

  // Every link of finite weight comes before this.
  JAXOPS_HD static Link None() { return {kInfinity<T>, 0, -1}; }

  JAXOPS_HD bool exists() const { return row >= 0; }

  JAXOPS_HD bool operator<(Link other) const {
    if (weight != other.weight) return weight < other.weight;
    return distance != other.distance ? distance < other.distance : row < other.row;
  }
};

// Edges have a total order, so the minimum spanning tree is unique.
template <class T>
struct Edge {
  T weight, distance;
  uint64_t ends;  // The lower row is in the upper half.

  JAXOPS_HD static Edge None() { return {kInfinity<T>, 0, kLargest<uint64_t>}; }
  JAXOPS_HD static Edge Of(int32_t row, Link<T> link) {
    const uint64_t low = Min(row, link.row), high = Max(row, link.row);
    return {link.weight, link.distance, low << 32 | high};
  }

  JAXOPS_HD int32_t low() const { return ends >> 32; }
  JAXOPS_HD int32_t high() const { return ends; }

  // A merge would mispredict any branch.
  JAXOPS_HD bool operator<(Edge other) const {
    const bool nearer =
        (distance < other.distance) | ((distance == other.distance) & (ends < other.ends));
    return (weight < other.weight) | ((weight == other.weight) & nearer);
  }
};

// A minimum that threads lower atomically.
template <class T>
class AtomicMinimum {
 public:
  JAXOPS_HD explicit AtomicMinimum(T value) : complement_(~BitCast<Bits<T>>(value)) {}

  JAXOPS_HD T get() { return BitCast<T>(~AtomicLoad(complement_)); }
  JAXOPS_HD void Lower(T value) { AtomicMax(complement_, ~BitCast<Bits<T>>(value)); }

 private:
  Bits<T> complement_;
};

// The lightest edge that leaves a component.
template <class T>
struct Exit {
  // It falls during the searches, also by candidates that their rows then replace.
  AtomicMinimum<T> limit{kInfinity<T>};
  // These are chosen from the final candidates, each in a pass of its own.
  AtomicMinimum<T> weight{kInfinity<T>}, distance{kInfinity<T>};
  AtomicMinimum<uint64_t> ends{kLargest<uint64_t>};
};

// What a row knows about its links to other components.
template <class T>
struct RowState {
  Link<T> candidate;  // The lightest that it has seen.
  T floor;            // No link that is neither the candidate nor in its list is lighter.
  bool is_settled;    // Whether the candidate is the lightest of all.
};

template <class T>
struct Forest {
  int32_t rows;
  T* cores;             // Times alpha, which leaves the distances as they are.
  int32_t* components;  // The root of each row's component.
  RowState<T>* states;
  Exit<T>* exits;  // By root.

  static Forest Take(Arena& scratch, int32_t rows) {
    return {rows, scratch.take<T>(rows), scratch.take<int32_t>(rows),
            scratch.take<RowState<T>>(rows), scratch.take<Exit<T>>(rows)};
  }

  JAXOPS_HD Link<T> LinkTo(int32_t row, int32_t other, T distance) const {
    distance = std::abs(distance);  // A precomputed one may be -0.
    return {Max(distance, Max(cores[row], cores[other])), distance, other};
  }

  // No heavier edge can be the exit of the row's component.
  JAXOPS_HD T Limit(int32_t row) const { return exits[components[row]].limit.get(); }

  JAXOPS_HD bool MustSearch(int32_t row, T limit) const {
    const RowState<T>& state = states[row];
    return !state.is_settled && state.floor <= limit && state.floor < kInfinity<T>;
  }

  // Calls f(edge, root) for the components at both ends of the row's candidate. Two methods may
  // round a distance differently, but exits that are chosen from one set of edges close no cycle.
  template <class F>
  JAXOPS_HD void AtBothEnds(int32_t row, F f) const {
    const Link<T> link = states[row].candidate;
    if (!link.exists()) return;
    f(Edge<T>::Of(row, link), components[row]);
    f(Edge<T>::Of(row, link), components[link.row]);
  }

  // Stores what the row now knows, and lowers the limits with it.
  JAXOPS_HD void Record(int32_t row, RowState<T> state) const {
    states[row] = state;
    AtBothEnds(row, [&](Edge<T> edge, int32_t root) { exits[root].limit.Lower(edge.weight); });
  }
};

}  // namespace jaxops::hdbscan
