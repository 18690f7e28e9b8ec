// A team owns a vertex for the walk, and a thread for the rest. Sums over a component are taken in
// fixed point, where atomic additions give the same bits in any order.
#include "ops/umap/smooth.h"

#include <utility>

#include "common/atomics.h"
#include "common/driver.h"

namespace jaxops {
namespace {

constexpr double kVolumeUnit = 0x1p-30;  // Volumes are below 2^31, the most edges there can be.
constexpr double kMomentUnit = 0x1p-60;  // Moments are about 1 at most.
constexpr double kLift = 3;
// A column with less than this left is rounding noise: the component has too few vertices for it.
constexpr double kLeastMeanSquare = 1e-12;

struct ComponentSums {
  int64_t vertices, slots;
  const int32_t* labels;
  int64_t* sums;

  JAXOPS_HD int64_t& at(int64_t vertex, int64_t slot) const {
    return sums[labels[vertex] * slots + slot];
  }
};

// Sets the first `slots` sums of each component to the total of term(vertex, slot), in `unit`s.
template <class Term>
void SumComponents(const Device& device, ComponentSums s, int64_t slots, double unit, Term term) {
  // A thread adds up a stretch by itself first, as most graphs are one component.
  constexpr int64_t kStretch = 16;
  ForEach(device, s.vertices * s.slots, [=] JAXOPS_HD(int64_t i) { s.sums[i] = 0; });
  ForEach(device, CeilDiv(s.vertices, kStretch) * slots, [=] JAXOPS_HD(int64_t i) {
    const int64_t slot = i % slots, first = i / slots * kStretch;
    const int64_t end = Min(first + kStretch, s.vertices);
    int64_t sum = 0;
    for (int64_t v = first; v < end; ++v) {
      sum += static_cast<int64_t>(term(v, slot) / unit);
      if (v + 1 < end && s.labels[v + 1] == s.labels[v]) continue;
      AtomicAdd(s.at(v, slot), sum);
      sum = 0;
    }
  });
}

// Each vertex's degree, and its share of its component's.
template <class T>
void Weigh(const Device& device, Graph<T> graph, ComponentSums s, double* degrees, double* shares) {
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    double degree = 0;
    for (int32_t e = graph.offsets[v]; e < graph.offsets[v + 1]; ++e) degree += graph.weights[e];
    degrees[v] = degree;
  });
  SumComponents(device, s, 1, kVolumeUnit,
                [=] JAXOPS_HD(int64_t v, int64_t) { return degrees[v]; });
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    shares[v] = degrees[v] > 0 ? degrees[v] / (s.at(v, 0) * kVolumeUnit) : 0;
  });
}

// next = forward * (walk - centre) current - back * previous. `next` may be `previous`.
template <class T>
struct ChebyshevStep {
  Graph<T> graph;
  const double* degrees;
  int64_t columns;
  T centre, forward, back;
  const T *previous, *current;
  T* next;

  template <class Team>
  JAXOPS_HD void operator()(int64_t v, Team team) const {
    const int64_t begin = graph.offsets[v], end = graph.offsets[v + 1];
    const T degree = degrees[v];
    // Two columns at a time, which in the usual case is one pass over the edges.
    for (int64_t first = 0; first < columns; first += 2) {
      const int width = Min<int64_t>(columns - first, 2);
      T sums[2] = {};
      JAXOPS_UNROLL_BY(4)
      for (int64_t edge = begin + team.rank(); edge < end; edge += Team::kSize) {
        const T* other = current + graph.tails[edge] * columns + first;
        sums[0] += graph.weights[edge] * other[0];
        sums[1] += graph.weights[edge] * other[width - 1];
      }
      for (int c = 0; c < 2; ++c) {
        const T sum = team.Sum(sums[c]), walked = degree > 0 ? sum / degree : 0;
        const int64_t i = v * columns + first + c;
        if (c < width && team.rank() == 0) {
          next[i] = forward * (walked - centre * current[i]) - back * previous[i];
        }
      }
    }
  }
};

// The polynomial is scaled to be 1 at the eigenvalue 1, so that nothing grows. Where it damps, it
// ripples about zero. Lifting it by a few ripples keeps a mode at one of its roots from being lost.
template <class T>
void ApplyChebyshev(const Device& device, const Smooth& op, Graph<T> graph, const double* degrees,
                    const T* block, T* out, T* spare) {
  const double centre = -op.gap / 2, radius = 1 - op.gap / 2, at_one = (1 - centre) / radius;
  const T *previous = block, *current = block;
  T* const result = out;
  if (op.degree % 2 == 0) std::swap(out, spare);
  double ratio = 0, ripple = 1;
  for (int64_t step = 0; step < op.degree; ++step) {
    const double next_ratio = step == 0 ? 1 / at_one : 1 / (2 * at_one - ratio);
    const T forward = (step == 0 ? 1 : 2) * next_ratio / radius, back = ratio * next_ratio;
    ForEachWithTeam(device, graph.vertices,
                    ChebyshevStep<T>{graph, degrees, op.block.dim(1), T(centre), forward, back,
                                     previous, current, out});
    previous = std::exchange(current, out);
    std::swap(out, spare);
    ratio = next_ratio;
    ripple *= ratio;
  }
  const T lift = kLift * ripple;
  ForEach(device, op.block.size(), [=] JAXOPS_HD(int64_t i) { result[i] += lift * block[i]; });
}

// Gram-Schmidt. Slot 0 is the constant vector, and slot c + 1 is column c.
template <class T>
void Orthonormalise(const Device& device, ComponentSums s, const double* shares, T* block) {
  const int64_t columns = s.slots - 1;
  for (int64_t c = 0; c < columns; ++c) {
    SumComponents(device, s, c + 1, kMomentUnit, [=] JAXOPS_HD(int64_t v, int64_t slot) {
      const T* row = block + v * columns;
      return shares[v] * row[c] * (slot == 0 ? 1 : row[slot - 1]);
    });
    ForEach(device, s.vertices, [=] JAXOPS_HD(int64_t v) {
      T* row = block + v * columns;
      double known = s.at(v, 0);
      for (int64_t earlier = 0; earlier < c; ++earlier) {
        known += static_cast<double>(s.at(v, earlier + 1)) * row[earlier];
      }
      row[c] -= known * kMomentUnit;
    });
    SumComponents(device, s, 1, kMomentUnit, [=] JAXOPS_HD(int64_t v, int64_t) {
      return shares[v] * block[v * columns + c] * block[v * columns + c];
    });
    ForEach(device, s.vertices, [=] JAXOPS_HD(int64_t v) {
      const double mean_square = s.at(v, 0) * kMomentUnit;
      block[v * columns + c] *= mean_square > kLeastMeanSquare ? 1 / std::sqrt(mean_square) : 0;
    });
  }
}

}  // namespace

void Smooth::Run(const Device& device, Arena arena) const {
  const Scratch scratch = TakeScratch(arena);
  WithReal(block.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < smoothed.batch; ++element) {
      const Graph<T> view = graph.view<T>(element);
      const ComponentSums sums{view.vertices, block.dim(1) + 1,
                               labels.batched<const int32_t>()[element], scratch.sums};
      T* out = smoothed.batched<T>()[element];
      Weigh(device, view, sums, scratch.degrees, scratch.shares);
      ApplyChebyshev(device, *this, view, scratch.degrees, block.batched<const T>()[element], out,
                     reinterpret_cast<T*>(scratch.spare));
      Orthonormalise(device, sums, scratch.shares, out);
    }
  });
}

}  // namespace jaxops
