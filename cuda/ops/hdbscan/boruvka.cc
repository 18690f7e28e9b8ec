#include "ops/hdbscan/boruvka.h"

#include "common/driver.h"
#include "common/transfer.h"
#include "ops/umap/union_find.h"

namespace jaxops::hdbscan {
namespace {

// No link to a row that is missing from the list is lighter than this, or comes before a listed
// link of this weight.
template <class T>
JAXOPS_HD T ListFloor(const Boruvka<T>& b, int32_t row) {
  return Max(b.forest.cores[row], b.distances[(row + int64_t{1}) * b.k - 1]);
}

// The row's state once its candidate is the lightest link in its list that leaves its component.
template <class T>
JAXOPS_HD RowState<T> FromList(const Boruvka<T>& b, int32_t row, T floor) {
  const int32_t component = b.forest.components[row];
  const int64_t first = int64_t{row} * b.k;
  Link<T> best = Link<T>::None();
  for (int64_t i = first; i < first + b.k; ++i) {
    // The list is sorted, so a later link comes first only if it is strictly lighter.
    if (Max(b.distances[i], b.forest.cores[row]) >= best.weight) break;
    if (b.forest.components[b.neighbors[i]] == component) continue;
    best = Min(best, b.forest.LinkTo(row, b.neighbors[i], b.distances[i]));
  }
  return {best, floor, best.exists() && (best.weight <= ListFloor(b, row) || best.weight < floor)};
}

template <class T>
void BeginRows(const Device& device, Boruvka<T> b, bool has_copies) {
  ForEach(device, b.forest.rows, [=] JAXOPS_HD(int32_t row) {
    b.forest.components[row] = b.parents[row] = row;
    b.forest.exits[row] = {};
    b.edges[row] = Edge<T>::None();
    // A later copy never searches, because the first copy's edges come before its own.
    const int64_t first = int64_t{row} * b.k;
    const bool is_copy = has_copies && b.distances[first] == 0 && b.neighbors[first] < row;
    // A candidate inside the component makes the row read its list.
    b.forest.states[row] = {{0, 0, row}, is_copy ? kInfinity<T> : ListFloor(b, row), false};
  });
}

template <class T>
void ReadStaleLists(const Device& device, Boruvka<T> b) {
  ForEach(device, b.forest.rows, [=] JAXOPS_HD(int32_t row) {
    const RowState<T> state = b.forest.states[row];
    if (!state.candidate.exists()) return;
    const bool is_stale = b.forest.components[state.candidate.row] == b.forest.components[row];
    b.forest.Record(row, is_stale ? FromList(b, row, state.floor) : state);
  });
}

template <class T>
void ChooseExits(const Device& device, Forest<T> forest) {
  for (int field = 0; field < 3; ++field) {
    ForEach(device, forest.rows, [=] JAXOPS_HD(int32_t row) {
      forest.AtBothEnds(row, [&](Edge<T> edge, int32_t root) {
        Exit<T>& exit = forest.exits[root];
        if (field == 0) return exit.weight.Lower(edge.weight);
        if (edge.weight != exit.weight.get()) return;
        if (field == 1) return exit.distance.Lower(edge.distance);
        if (edge.distance == exit.distance.get()) exit.ends.Lower(edge.ends);
      });
    });
  }
}

template <class T>
void JoinComponents(const Device& device, Boruvka<T> b) {
  const Forest<T> forest = b.forest;
  // A thread counts the merges of several rows, since all add to one counter.
  constexpr int kRows = Device::kPlatform == Platform::kGpu ? 1 : 64;
  Clear(device, b.merges, sizeof(int32_t));
  ForEach(device, CeilDiv(forest.rows, kRows), [=] JAXOPS_HD(int32_t item) {
    int32_t merges = 0;
    for (int32_t root = item * kRows; root < Min((item + 1) * kRows, forest.rows); ++root) {
      if (forest.components[root] != root) continue;
      Exit<T>& exit = forest.exits[root];
      const Edge<T> edge{exit.weight.get(), exit.distance.get(), exit.ends.get()};
      if (!IsFinite(edge.weight)) continue;
      const int32_t other = forest.components[edge.low()] ^ forest.components[edge.high()] ^ root;
      // Of two components with the same exit, the lower stays a root.
      if (root < other && forest.exits[other].ends.get() == edge.ends) continue;
      b.parents[root] = other, b.edges[root] = edge, ++merges;
    }
    if (merges) AtomicAdd(*b.merges, merges);
  });
  ForEach(device, forest.rows, [=] JAXOPS_HD(int32_t row) {
    forest.components[row] = umap::FindRoot(b.parents, forest.components[row]);
    if (forest.components[row] == row) forest.exits[row] = {};
  });
}

}  // namespace

template <class T>
void Boruvka<T>::Begin(const Device& device, bool has_copies) const {
  BeginRows(device, *this, has_copies);
}

template <class T>
void Boruvka<T>::ReadLists(const Device& device) const {
  ReadStaleLists(device, *this);
}

template <class T>
int32_t Boruvka<T>::Merge(const Device& device) const {
  ChooseExits(device, forest);
  JoinComponents(device, *this);
  int32_t count;
  CopyToHost(device, &count, merges, sizeof count);
  return count;
}

template void Boruvka<float>::Begin(const Device&, bool) const;
template void Boruvka<double>::Begin(const Device&, bool) const;
template void Boruvka<float>::ReadLists(const Device&) const;
template void Boruvka<double>::ReadLists(const Device&) const;
template int32_t Boruvka<float>::Merge(const Device&) const;
template int32_t Boruvka<double>::Merge(const Device&) const;

}  // namespace jaxops::hdbscan
