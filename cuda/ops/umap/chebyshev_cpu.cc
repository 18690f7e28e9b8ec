// The steps of chebyshev.h on the CPU: a CSR matrix times a block of vectors, parallel over
// vertices.
#include "ops/umap/chebyshev.h"
#include "ops/umap/rounds_cpu.h"

namespace jaxops::umap {
namespace {

template <class T, int kWidth>
struct Step : ChebyshevStep<T> {
  using Values = Point<T, kWidth>;

  void Work(int64_t begin, int64_t end) const {
    const ChebyshevStep<T> step = *this;
    const RandomWalk<T> matrix = step.matrix;
    for (int64_t plane = 0; plane < step.planes.count; ++plane) {
      const T* current = step.current + plane * matrix.vertices * kWidth;
      for (int64_t v = begin; v < end; ++v) {
        Values neighbor_mean = {};
        for (int64_t edge = matrix.offsets[v]; edge < matrix.offsets[v + 1]; ++edge) {
          const auto [neighbor, probability] = matrix.transitions[edge];
          const Values other = Values::Load(current, neighbor);
          for (int j = 0; j < kWidth; ++j) neighbor_mean.at[j] += probability * other.at[j];
        }
        const int64_t index = plane * matrix.vertices + v;
        step.Finish(index, step.template LoadIterates<Values>(index), neighbor_mean);
      }
    }
  }
};

}  // namespace

template <class T>
void RunSteps(const Cpu& cpu, ChebyshevStep<T> step, int count) {
  const auto run = [&](const auto& first) {
    RunRounds(cpu, first, count, step.matrix.vertices, GrainFor(128 * step.planes.count));
  };
  step.planes.width == 2 ? run(Step<T, 2>{step}) : run(Step<T, 4>{step});
}

template void RunSteps(const Cpu&, ChebyshevStep<float>, int);
template void RunSteps(const Cpu&, ChebyshevStep<double>, int);

}  // namespace jaxops::umap
