// Atomic counters place the incoming edges in their rows, and each row's are then sorted, so their
// order does not depend on timing. A hub's are merge-sorted by many threads. That needs no scratch,
// because the hub's weights serve as the second buffer and are looked up again afterwards.
#include "ops/umap/edges_by_row.h"

#include "common/atomics.h"
#include "common/slicer.h"
#include "ops/umap/strengths.h"

namespace jaxops::umap {
namespace {

constexpr int kRun = EdgesByRow::kRun;

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
struct Edges : EdgesByRow::Scratch {
  int64_t rows, width;
  const int32_t* listed;
  const T* listed_weights;
  const uint8_t* mutual;
  Offsets offsets;
  int32_t* neighbors;
  T* weights;

  JAXOPS_HD int64_t first_incoming(int64_t row) const { return offsets[row] + outgoing[row]; }

  // An insertion sort, because the edges arrive nearly in order.
  JAXOPS_HD void Sort(int64_t begin, int64_t end) const {
    for (int64_t edge = begin + 1; edge < end; ++edge) {
      const int32_t neighbor = neighbors[edge];
      const T weight = weights[edge];
      int64_t slot = edge;
      for (; slot > begin && neighbors[slot - 1] > neighbor; --slot) {
        neighbors[slot] = neighbors[slot - 1];
        weights[slot] = weights[slot - 1];
      }
      neighbors[slot] = neighbor;
      weights[slot] = weight;
    }
  }

  // The neighbour at one of a hub's edges, after this many merges.
  JAXOPS_HD int32_t Load(int merges, int64_t edge) const {
    return merges % 2 ? BitCast<BitsOf<T>>(weights[edge]) : neighbors[edge];
  }

  JAXOPS_HD void Store(int merges, int64_t edge, int32_t neighbor) const {
    if (merges % 2) {
      weights[edge] = BitCast<T>(BitsOf<T>{neighbor});
    } else {
      neighbors[edge] = neighbor;
    }
  }
};

// Step 0 sorts each run of the hubs, and each later one merges pairs of sorted blocks. The step
// after a hub's last merge restores its weights.
template <class T>
struct SortHubs : Edges<T> {
  int64_t workers;
  int step;

  // Only the device knows the number of runs, so a fixed number of thread groups share them.
  template <class Group>
  JAXOPS_HD void operator()(int64_t worker, Group group) const {
    const int64_t count = *this->run_count, share = CeilDiv(count, workers);
    for (int64_t i = worker * share; i < Min((worker + 1) * share, count); ++i) {
      const auto [row, number] = this->runs[i];
      const int64_t first = this->first_incoming(row), size = this->incoming[row];
      const int64_t begin = int64_t{number} * kRun, end = Min(begin + kRun, size);
      if (step == 0) {
        if (group.rank() == 0) this->Sort(first + begin, first + end);
        continue;
      }
      if (size <= block() / 2) continue;
      for (int64_t at = begin + group.rank(); at < end; at += Group::kSize) {
        size > block() ? Merge(first, size, at) : Restore(row, first + at);
      }
    }
  }

  JAXOPS_HD int64_t block() const { return int64_t{kRun} << (step - 1); }

  // An edge's new place is its place in its own block plus its rank in the other. None are equal.
  JAXOPS_HD void Merge(int64_t first, int64_t size, int64_t at) const {
    const int32_t neighbor = this->Load(step - 1, first + at);
    const int64_t other = Min((at & -block()) ^ block(), size);
    int64_t low = other, high = Min(other + block(), size);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (this->Load(step - 1, first + middle) < neighbor) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    this->Store(step, first + (at & ~block()) + (low - other), neighbor);
  }

  JAXOPS_HD void Restore(int32_t row, int64_t edge) const {
    const int32_t neighbor = this->neighbors[edge] = this->Load(step - 1, edge);
    int64_t listing = neighbor * this->width;
    while (this->listed[listing] != row) ++listing;
    this->weights[edge] = this->listed_weights[listing];
  }
};

template <class T>
void Arrange(const Device& device, Edges<T> e, int64_t max_runs) {
  const int64_t listings = e.rows * e.width;
  Clear(device, e.incoming, e.rows * sizeof(int32_t));
  Clear(device, e.run_count, sizeof(int64_t));
  ForEach(device, listings, [=] JAXOPS_HD(int64_t i) {
    if (e.listed[i] >= 0 && !e.mutual[i]) AtomicAdd(e.incoming[e.listed[i]], 1);
  });
  ForEach(device, e.rows, [=] JAXOPS_HD(int64_t row) {
    int32_t count = e.width;
    while (count > 0 && e.listed[row * e.width + count - 1] < 0) --count;
    e.outgoing[row] = count;
    e.offsets.set(row, count + e.incoming[row]);
    e.incoming[row] = 0;
  });
  SizesToOffsets(device, e.offsets, e.rows, e.chunk_sums);
  ForEach(device, listings, [=] JAXOPS_HD(int64_t i) {
    const int64_t row = i / e.width, neighbor = e.listed[i];
    if (neighbor < 0) return;
    const int64_t edge = e.offsets[row] + (i - row * e.width);
    e.neighbors[edge] = neighbor;
    e.weights[edge] = e.listed_weights[i];
    if (e.mutual[i]) return;
    const int64_t reverse = e.first_incoming(neighbor) + AtomicAdd(e.incoming[neighbor], 1);
    e.neighbors[reverse] = row;
    e.weights[reverse] = e.listed_weights[i];
  });
  ForEach(device, 2 * listings, [=] JAXOPS_HD(int64_t edge) {
    if (edge < e.offsets[e.rows]) return;
    e.neighbors[edge] = -1;
    e.weights[edge] = 0;
  });
  Checkpoint(device, 0.5);
  ForEach(device, e.rows, [=] JAXOPS_HD(int64_t row) {
    if (e.incoming[row] <= kRun) return e.Sort(e.first_incoming(row), e.offsets[row + 1]);
    const int32_t count = CeilDiv(e.incoming[row], kRun);
    EdgesByRow::HubRun* runs = e.runs + AtomicAdd(*e.run_count, count);
    for (int32_t i = 0; i < count; ++i) runs[i] = {static_cast<int32_t>(row), i};
  });
  const int64_t workers = Min<int64_t>(max_runs, 1 << 15);
  for (int step = 0; int64_t{kRun} << step < 4 * e.rows; ++step) {
    ForEachWithGroup(device, workers, SortHubs<T>{e, workers, step});
  }
}

// Weakens the edges between classes. It then rescales each row's strongest edge to 1, so that no
// row becomes disconnected, and makes the graph symmetric again.
template <class T>
struct Supervise : Edges<T> {
  Integers labels;
  int64_t element;
  bool may_be_unknown;
  const T* cross_class_factor;
  bool rescales = false;

  JAXOPS_HD T Factor(int64_t a, int64_t b) const {
    if (may_be_unknown && (a == kUnknownClass || b == kUnknownClass)) return T(kUnknownClassFactor);
    return a == b ? 1 : *cross_class_factor;
  }

  template <class Group>
  JAXOPS_HD void operator()(int64_t row, Group group) const {
    // The bits of floats that are not negative sort as the floats do.
    auto* const strongest = reinterpret_cast<BitsOf<T>*>(this->strongest);
    const int64_t end = this->offsets[row + 1], label = labels.get(element, row);
    T largest = 0;
    for (int64_t edge = this->offsets[row] + group.rank(); edge < end; edge += Group::kSize) {
      const int32_t neighbor = this->neighbors[edge];
      T& weight = this->weights[edge];
      if (!rescales) {
        weight *= Factor(label, labels.get(element, neighbor));
        // As in XLA, so that a weight too small to scale accurately does not become the strongest.
        if (weight < kSmallestNormal) weight = 0;
        largest = Max(largest, weight);
      } else if (weight > 0) {
        weight = FuzzyUnion(weight / BitCast<T>(strongest[row]),
                            weight / BitCast<T>(strongest[neighbor]));
      }
    }
    if (!rescales) AtomicMax(strongest[row], BitCast<BitsOf<T>>(largest));
  }

  static constexpr T kSmallestNormal = std::numeric_limits<T>::min();
};

template <class T>
void ApplyLabels(const Device& device, const EdgesByRow& op, int64_t element, Edges<T> edges) {
  // Read as signed, the largest unsigned labels stay distinct.
  Array labels = op.labels;
  labels.dtype.kind = Kind::kSigned;
  Supervise<T> supervise{edges, Integers(labels), element, op.labels.dtype.kind == Kind::kSigned,
                         op.cross_class_factor.batched<const T>()[element]};
  Clear(device, edges.strongest, edges.rows * sizeof(T));
  ForEachWithGroup(device, edges.rows, supervise);
  supervise.rescales = true;
  ForEachWithGroup(device, edges.rows, supervise);
}

}  // namespace

void EdgesByRow::Run(const Device& device, Arena arena) const {
  const Scratch scratch = TakeScratch(arena);
  WithReal(weights.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < graph.offsets.batch; ++element) {
      const Edges<T> edges{scratch,
                           neighbors.dim(0),
                           neighbors.dim(1),
                           neighbors.batched<const int32_t>()[element],
                           weights.batched<const T>()[element],
                           mutual.batched<const uint8_t>()[element],
                           Offsets(graph.offsets, element),
                           graph.neighbors.batched<int32_t>()[element],
                           graph.weights.batched<T>()[element]};
      Arrange(device, edges, max_runs());
      if (labels.present) ApplyLabels(device, *this, element, edges);
    }
  });
}

}  // namespace jaxops::umap
