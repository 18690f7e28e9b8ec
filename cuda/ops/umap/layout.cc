// In each epoch a thread owns a vertex. It reads the others where the previous epoch left them,
// moves its own point edge by edge, and writes only that. Random numbers are hashes of the epoch
// and the edge. So there are no atomics, and a layout repeats bit for bit.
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
  T values[kDims];

  Position() = default;
  JAXOPS_HD explicit Position(const T* from) {
    for (int j = 0; j < kDims; ++j) values[j] = from[j];
  }
  JAXOPS_HD T operator[](int j) const { return values[j]; }
};

template <class T>
struct Position<T, 0> {
  const T* values;

  Position() = default;
  JAXOPS_HD explicit Position(const T* from) : values(from) {}
  JAXOPS_HD T operator[](int j) const { return values[j]; }
};

template <class T, int kDims>
struct Epoch {
  using Other = Position<T, kDims>;
  // Repulsions act together in groups of this many, so that their loads and powers overlap.
  static constexpr int kGroup = 5;

  Graph<T> graph;
  Forces<T> forces;
  const int32_t *members, *member_count;
  const uint32_t* seed;
  int runtime_dims, negative_samples, number;
  T rate;
  const T* from;
  T* to;

  JAXOPS_HD int dims() const { return kDims ? kDims : runtime_dims; }
  JAXOPS_HD Other at(int64_t vertex) const { return Other(from + vertex * dims()); }
  JAXOPS_HD static T Limit(T step) { return Clamp(step, -4, 4); }

  // An edge of weight w acts in one epoch out of 1 / w.
  JAXOPS_HD bool Acts(int32_t edge) const {
    const T weight = graph.weights[edge];
    return std::floor((number + 1) * weight) > std::floor(number * weight);
  }

  JAXOPS_HD T SquaredDistance(const T* own, const Other& other) const {
    T sum = 0;
    for (int j = 0; j < dims(); ++j) sum += (own[j] - other[j]) * (own[j] - other[j]);
    return sum;
  }

  JAXOPS_HD void Attract(T* own, const Other& other) const {
    const T factor = forces.Attract(SquaredDistance(own, other));
    for (int j = 0; j < dims(); ++j) own[j] += rate * Limit(factor * (own[j] - other[j]));
  }

  struct Group {
    Other others[kGroup];
    bool counts[kGroup];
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

  JAXOPS_HD void Repel(T* own, const Group& group) const {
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
      own[j] += rate * step;
    }
  }

  JAXOPS_HD void operator()(int64_t vertex) const {
    T registers[kDims ? kDims : 1];
    T* own = kDims ? registers : to + vertex * dims();
    for (int j = 0; j < dims(); ++j) own[j] = from[vertex * dims() + j];
    const uint32_t epoch_key = Scramble(seed[0] + number), edge_key = seed[1];
    const uint32_t choices = *member_count;
    const int32_t end = graph.offsets[vertex + 1];
    for (int32_t edge = graph.offsets[vertex];; ++edge) {
      // Skipping in a loop of its own keeps the lanes of a warp together for the costly part.
      while (edge < end && !Acts(edge)) ++edge;
      if (edge == end) break;
      const Other neighbor = at(graph.tails[edge]);
      const uint32_t stream = Scramble(Scramble(edge ^ edge_key) + epoch_key);
      const Group group = Draw(vertex, stream, 0, choices);
      // Twice, since UMAP moves both ends of an edge, and the reverse edge acts in the same epoch.
      Attract(own, neighbor);
      Repel(own, group);
      for (int first = kGroup; first < negative_samples; first += kGroup) {
        Repel(own, Draw(vertex, stream, first, choices));
      }
      Attract(own, neighbor);
    }
    for (int j = 0; j < kDims; ++j) to[vertex * kDims + j] = own[j];
  }
};

template <class T, int kDims>
void RunEpochs(const Device& device, const Layout& op, int64_t element, T* spare) {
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
                        out};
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
    T* spare = scratch.take<T>(start.size());
    const int64_t dims = start.dim(1);
    const auto run = dims == 2 ? RunEpochs<T, 2> : dims == 3 ? RunEpochs<T, 3> : RunEpochs<T, 0>;
    for (int64_t element = 0; element < embedding.batch; ++element) {
      run(device, *this, element, spare);
    }
  });
}

}  // namespace jaxops
