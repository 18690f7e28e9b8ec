// Renumbers the graph, runs the subspace iteration, and restores the original order. Sums over a
// component use fixed-point arithmetic, in which atomic additions give the same bits in any order.
#include "ops/umap/eigenvectors.h"

#include <bit>
#include <numeric>
#include <utility>

#include "common/atomics.h"
#include "common/slicer.h"

namespace jaxops::umap {
namespace {

constexpr int kSteps = std::accumulate(std::begin(kFilters), std::end(kFilters), 0,
                                       [](int sum, Filter f) { return sum + f.degree; });

constexpr double kMomentUnit = 0x1p-60;  // Moments are about 1 at most.

template <class T>
struct Block {
  T* values;
  int64_t vertices;
  Planes planes;

  JAXOPS_HD T& at(int64_t vertex, int column) const {
    return values[(column / planes.width * vertices + vertex) * planes.width +
                  column % planes.width];
  }
};

struct ComponentSums {
  int64_t vertices;
  int slots;
  const int32_t* labels;
  int64_t* sums;

  JAXOPS_HD int64_t& at(int64_t vertex, int slot) const {
    return sums[int64_t{labels[vertex]} * slots + slot];
  }
};

void ClearSums(const Device& device, ComponentSums s) {
  ForEach(device, s.vertices, [=] JAXOPS_HD(int64_t v) {
    if (v > 0 && s.labels[v - 1] == s.labels[v]) return;
    for (int slot = 0; slot < s.slots; ++slot) s.at(v, slot) = 0;
  });
}

// A thread group sums a chunk of vertices locally first, because most chunks lie within one
// component.
template <class Term>
struct ChunkSum {
  static constexpr int kChunk = 32;

  ComponentSums s;
  int first_slot, slots;
  double per_unit;
  Term term;

  template <class Group>
  JAXOPS_HD void operator()(int64_t item, Group group) const {
    const int slot = first_slot + item % slots;
    const int64_t first = item / slots * kChunk, end = Min(first + kChunk, s.vertices);
    const bool one_component = s.labels[first] == s.labels[end - 1];
    uint64_t sum = 0;  // Unsigned, because weights far above 1 make it wrap around.
    for (int64_t v = first + group.rank(); v < end; v += Group::kSize) {
      const double scaled = term(v, slot) * per_unit;
      const int64_t units = std::abs(scaled) < 0x1p63 ? static_cast<int64_t>(scaled) : 0;
      if (!one_component) AtomicAdd(s.at(v, slot), units);
      sum += units;
    }
    sum = group.Sum(sum);
    if (one_component && group.rank() == 0) AtomicAdd(s.at(first, slot), sum);
  }
};

// Adds term(vertex, slot), in `unit`s, to each of `slots` sums of the vertex's component.
template <class Term>
void AddToSums(const Device& device, ComponentSums s, int first_slot, int slots, double unit,
               Term term) {
  const ChunkSum<Term> sum{s, first_slot, slots, 1 / unit, term};
  ForEachWithGroup(device, CeilDiv(s.vertices, sum.kChunk) * slots, sum);
}

// Copies a row of the graph into the new order, with its weights normalized to probabilities.
template <class T>
struct RenumberRow {
  Graph<T> graph;
  const int32_t *order, *ranks;
  const int64_t* ordered_offsets;
  Transition<T>* transitions;
  double* degrees;

  template <class Group>
  JAXOPS_HD void operator()(int64_t v, Group group) const {
    const int64_t begin = graph.offsets[order[v]], size = graph.offsets[order[v] + 1] - begin;
    const auto weight = [&](int64_t i) {
      const T given = graph.weights[begin + i];
      return given < T(kMinEdgeWeight) ? 0 : given;
    };
    double degree = 0;
    for (int64_t i = group.rank(); i < size; i += Group::kSize) degree += weight(i);
    degree = group.Sum(degree);
    if (group.rank() == 0) degrees[v] = degree;
    const double scale = degree > 0 ? 1 / degree : 0;
    for (int64_t i = group.rank(); i < size; i += Group::kSize) {
      Transition<T>& to = transitions[ordered_offsets[v] + i];
      if (sizeof(T) == 8) memset(&to, 0, sizeof to);  // The steps load the padding too.
      to.neighbor = ranks[graph.neighbors[begin + i]];
      to.probability = weight(i) * scale;
    }
  }
};

// Divides each vertex's degree by the volume (the total degree) of its component.
void NormalizeDegrees(const Device& device, ComponentSums s, int64_t edges, double* degrees) {
  // No edge weighs more than 1, so a volume is below 2^62 of these.
  const double unit = 0x1p-62 * std::bit_ceil(Max<uint64_t>(edges, uint64_t{1} << 32));
  ClearSums(device, s);
  AddToSums(device, s, 0, 1, unit, [=] JAXOPS_HD(int64_t v, int) { return degrees[v]; });
  ForEach(device, s.vertices, [=] JAXOPS_HD(int64_t v) {
    if (degrees[v] > 0) degrees[v] /= s.at(v, 0) * unit;
  });
}

// Gram-Schmidt within each component. Slot 0 holds a column's inner product with the constant
// vector, and slot c + 1 its inner product with column c.
template <class T>
void Orthonormalize(const Device& device, ComponentSums s, const double* degree_fractions,
                    Block<T> block) {
  for (int c = 0; c < s.slots - 1; ++c) {
    if (c > 1) Checkpoint(device, 0);
    ClearSums(device, s);
    AddToSums(device, s, 0, c + 1, kMomentUnit, [=] JAXOPS_HD(int64_t v, int slot) {
      return degree_fractions[v] * block.at(v, c) * (slot == 0 ? 1 : block.at(v, slot - 1));
    });
    AddToSums(device, s, c + 1, 1, kMomentUnit, [=] JAXOPS_HD(int64_t v, int) {
      double projection = s.at(v, 0);
      for (int earlier = 0; earlier < c; ++earlier) {
        projection += static_cast<double>(s.at(v, earlier + 1)) * block.at(v, earlier);
      }
      const T residual = block.at(v, c) -= projection * kMomentUnit;
      return degree_fractions[v] * residual * residual;
    });
    ForEach(device, s.vertices, [=] JAXOPS_HD(int64_t v) {
      const double mean_square = s.at(v, c + 1) * kMomentUnit;
      block.at(v, c) *= mean_square > kMinMeanSquare ? 1 / std::sqrt(mean_square) : 0;
    });
  }
}

template <class T>
void Iterate(const Device& device, const Eigenvectors& op, int64_t element,
             Eigenvectors::Scratch<T> scratch) {
  const Graph<T> graph = op.graph.view<T>(element);
  const int columns = op.block.dim(1);
  const int32_t* labels = op.labels.batched<const int32_t>()[element];
  const int32_t* order = op.order.batched<const int32_t>()[element];
  const T* given = op.block.batched<const T>()[element];
  T* vectors = op.vectors.batched<T>()[element];
  const RandomWalk<T> matrix{static_cast<int32_t>(graph.vertices), scratch.offsets,
                             scratch.transitions};
  const Block<T> block{scratch.block, graph.vertices, Planes::Of(columns)};
  const ComponentSums sums{graph.vertices, columns + 1, scratch.labels, scratch.sums};

  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    const int64_t old = order[v];
    scratch.ranks[old] = v;
    scratch.labels[v] = labels[old];
    scratch.offsets[v] = graph.offsets[old + 1] - graph.offsets[old];
    for (int c = 0; c < block.planes.count * block.planes.width; ++c) {
      block.at(v, c) = c < columns ? given[old * columns + c] : 0;
    }
  });
  SizesToOffsets(device, Offsets(scratch.offsets), graph.vertices, scratch.chunk_sums);
  ForEachWithGroup(device, graph.vertices,
                   RenumberRow<T>{graph, order, scratch.ranks, matrix.offsets, scratch.transitions,
                                  scratch.degree_fractions});
  NormalizeDegrees(device, sums, op.graph.neighbors.size(), scratch.degree_fractions);
  // A random gather takes as long as some tens of operations.
  Slicer slicer(50.0 * op.graph.neighbors.size() * block.planes.count);
  double done = 0;
  for (const auto [gap, degree] : kFilters) {
    ChebyshevStep<T> step(matrix, block.planes, gap, degree, block.values, scratch.spares);
    const double before = std::exchange(done, done + 1.0 * degree / kSteps);
    slicer.Run(PartOf(device, before, done), degree, [&](int, int count) {
      RunSteps(device, step, count);
      for (; count > 0; --count) step.Advance();
    });
    Orthonormalize(PartOf(device, done, done), sums, scratch.degree_fractions, block);
  }
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t old) {
    for (int c = 0; c < columns; ++c) vectors[old * columns + c] = block.at(scratch.ranks[old], c);
  });
}

}  // namespace

void Eigenvectors::Run(const Device& device, Arena arena) const {
  WithReal(block.dtype, [&]<class T>(T) {
    const Scratch<T> scratch = TakeScratch<T>(arena);
    for (int64_t element = 0; element < vectors.batch; ++element) {
      Iterate(device, *this, element, scratch);
    }
  });
}

}  // namespace jaxops::umap
