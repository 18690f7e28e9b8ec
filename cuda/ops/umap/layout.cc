// In each epoch a thread owns a vertex. It reads the others where the previous epoch left them, and
// writes only its own point. Random numbers are hashes of the epoch and the edge. So there are no
// atomics, and a layout repeats bit for bit.
//
// Attractions move the point edge by edge. Repulsions are added up and applied at the end: as the
// neighbours stand still, each attraction would undo those before it, and clusters would not part.
#include "ops/umap/layout.h"

#include <utility>

#include "common/driver.h"

namespace jaxops {
namespace {

template <class T>
JAXOPS_HD T Power(T base, T exponent) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __powf(base, exponent);
#endif
  return std::pow(base, exponent);
}

template <class T>
JAXOPS_HD T Divide(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fdividef(a, b);
#endif
  return a / b;
}

// Gradients of UMAP's loss, as factors of the difference between two points.
template <class T>
struct Forces {
  T a, b, repulsion;

  JAXOPS_HD T Attract(T squared) const {
    const T curve = a * Power(squared, b);
    return squared > T(1e-30) ? Divide(-2 * b * curve, squared * (1 + curve)) : 0;
  }

  JAXOPS_HD T Repel(T squared) const {
    return Divide(2 * repulsion * b, (T(0.001) + squared) * (1 + a * Power(squared, b)));
  }
};

// A point in registers. Where kDims is 0, the size is known only at run time and it stays in
// memory.
template <class T, int kDims>
struct Position {
  alignas(kDims == 2 ? 2 * sizeof(T) : sizeof(T)) T values[kDims];

  Position() = default;
  JAXOPS_HD explicit Position(const T* from) { *this = LoadAligned<Position>(from); }
  JAXOPS_HD T operator[](int j) const { return values[j]; }
};

template <class T>
struct Position<T, 0> {
  const T* values;

  Position() = default;
  JAXOPS_HD explicit Position(const T* from) : values(from) {}
  JAXOPS_HD T operator[](int j) const { return values[j]; }
};

// The edges of one vertex that act in an epoch. One of weight w acts in one epoch out of 1 / w.
template <class T>
struct ActingEdges {
  // Tested together, so that the loads of their weights overlap.
  static constexpr int kBatch = 16;

  const T* weights;
  int64_t untested, end;
  T time;
  uint32_t acting = 0;  // A bit for each edge of the batch that ends at `untested`.

  // Returns -1 after the last.
  JAXOPS_HD int32_t Next() {
    for (; acting == 0; untested += kBatch) {
      if (untested >= end) return -1;
      JAXOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const T weight = untested + i < end ? weights[untested + i] : 0;
        acting |= (std::floor((time + 1) * weight) > std::floor(time * weight)) << i;
      }
    }
    const int bit = LowestBit(acting);
    acting &= acting - 1;
    return untested - kBatch + bit;
  }
};

template <class T, int kDims>
struct Epoch {
  using Other = Position<T, kDims>;
  // Repelling vertices are drawn in groups of this many, so that their loads and powers overlap.
  static constexpr int kGroup = 5;
  // umap-learn attracts a point twice for each edge, once from each end. With both ends moving at
  // once that overshoots; this much gives its quality.
  static constexpr T kPull = 1.5;
  // For one epoch. Without it, a vertex with thousands of edges would be thrown far out.
  static constexpr T kMostPush = 20;

  Graph<T> graph;
  Forces<T> forces;
  const int32_t *members, *member_count;
  const uint32_t* seed;
  int runtime_dims, negative_samples, number;
  T rate;
  const T* from;
  T* to;
  T* pushes;  // Used only where kDims is 0.

  JAXOPS_HD int dims() const { return kDims ? kDims : runtime_dims; }
  JAXOPS_HD Other at(int64_t vertex) const { return Other(from + vertex * dims()); }
  JAXOPS_HD static T Limit(T step) { return Clamp(step, -4, 4); }

  JAXOPS_HD T SquaredDistance(const T* own, const Other& other) const {
    T sum = 0;
    for (int j = 0; j < dims(); ++j) sum += (own[j] - other[j]) * (own[j] - other[j]);
    return sum;
  }

  JAXOPS_HD void Attract(T* own, const Other& other) const {
    const T factor = forces.Attract(SquaredDistance(own, other));
    for (int j = 0; j < dims(); ++j) own[j] += kPull * rate * Limit(factor * (own[j] - other[j]));
  }

  struct Group {
    Other others[kGroup];
    bool counts[kGroup];
  };

  struct Step {
    Other neighbor;
    Group group;
    uint32_t stream;
  };

  JAXOPS_HD Group Draw(int64_t vertex, uint32_t stream, int first, uint32_t choices) const {
    Group group;
    JAXOPS_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const int32_t pick = uint64_t{Scramble(stream + (first + i) * 0x9e3779b9u)} * choices >> 32;
      const int32_t other = choices == graph.vertices ? pick : members[pick];
      group.others[i] = at(other);
      group.counts[i] = first + i < negative_samples && other != vertex;
    }
    return group;
  }

  JAXOPS_HD void Repel(const T* own, const Group& group, T* push) const {
    T factors[kGroup];
    JAXOPS_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const T factor = forces.Repel(SquaredDistance(own, group.others[i]));
      factors[i] = group.counts[i] ? factor : 0;
    }
    for (int j = 0; j < dims(); ++j) {
      T step = 0;
      JAXOPS_UNROLL
      for (int i = 0; i < kGroup; ++i) step += Limit(factors[i] * (own[j] - group.others[i][j]));
      push[j] += step;
    }
  }

  JAXOPS_HD void operator()(int64_t vertex) const {
    T registers[2][kDims ? kDims : 1];
    T* own = kDims ? registers[0] : to + vertex * dims();
    T* push = kDims ? registers[1] : pushes + vertex * dims();
    for (int j = 0; j < dims(); ++j) own[j] = from[vertex * dims() + j], push[j] = 0;
    const uint32_t epoch_key = Scramble(seed[0] + number), edge_key = seed[1];
    const uint32_t choices = *member_count;
    ActingEdges<T> edges{graph.weights, graph.offsets[vertex], graph.offsets[vertex + 1],
                         T(number)};
    const auto fetch = [&](int32_t edge) {
      const uint32_t stream = Scramble(Scramble(edge ^ edge_key) + epoch_key);
      return Step{at(graph.tails[edge]), Draw(vertex, stream, 0, choices), stream};
    };
    // An epoch lasts as long as its busiest vertex, so each step is fetched during the one before.
    int32_t edge = edges.Next();
    Step next = edge < 0 ? Step{} : fetch(edge);
    while (edge >= 0) {
      const Step step = next;
      if ((edge = edges.Next()) >= 0) next = fetch(edge);
      Attract(own, step.neighbor);
      Repel(own, step.group, push);
      for (int first = kGroup; first < negative_samples; first += kGroup) {
        Repel(own, Draw(vertex, step.stream, first, choices), push);
      }
    }
    for (int j = 0; j < dims(); ++j) {
      to[vertex * dims() + j] = own[j] + rate * Clamp(push[j], -kMostPush, kMostPush);
    }
  }
};

template <class T, int kDims>
void RunEpochs(const Device& device, const Layout& op, int64_t element, T* spare) {
  T* const pushes = spare + op.start.size();
  const T* start = op.start.batched<const T>()[element];
  T* out = op.embedding.batched<T>()[element];
  if (op.epochs % 2 == 0) std::swap(out, spare);
  Epoch<T, kDims> epoch{op.graph.view<T>(element),
                        {T(op.a), T(op.b), T(op.repulsion)},
                        op.members.batched<const int32_t>()[element],
                        op.member_count.batched<const int32_t>()[element],
                        op.seed.batched<const uint32_t>()[element],
                        static_cast<int>(op.start.dim(1)),
                        static_cast<int>(op.negative_samples),
                        0,
                        0,
                        start,
                        out,
                        pushes};
  for (; epoch.number < op.epochs; ++epoch.number) {
    epoch.rate = op.learning_rate * (1 - static_cast<double>(epoch.number) / op.epochs);
    ForEach(device, epoch.graph.vertices, epoch);
    epoch.from = epoch.to;
    std::swap(epoch.to, spare);
  }
}

}  // namespace

void Layout::Run(const Device& device, Arena scratch) const {
  if (epochs < 1) throw std::invalid_argument("needs an epoch, got " + std::to_string(epochs));
  WithReal(start.dtype, [&]<class T>(T) {
    T* spare = scratch.take<T>(2 * start.size());
    const int64_t dims = start.dim(1);
    const auto run = dims == 2 ? RunEpochs<T, 2> : dims == 3 ? RunEpochs<T, 3> : RunEpochs<T, 0>;
    for (int64_t element = 0; element < embedding.batch; ++element) {
      run(device, *this, element, spare);
    }
  });
}

}  // namespace jaxops
