// The steps of chebyshev.h on the CPU: a CSR matrix times a block of vectors, parallel over
// vertices.
#include "common/cpu/threads.h"
#include "ops/umap/chebyshev.h"

namespace jaxops::umap {
namespace {

template <class T, int kWidth>
void TakeStep(const Cpu& cpu, const ChebyshevStep<T>& step) {
  using Values = Point<T, kWidth>;
  const RandomWalk<T> matrix = step.matrix;
  for (int64_t plane = 0; plane < step.planes.count; ++plane) {
    const T* current = step.current + plane * matrix.vertices * kWidth;
    ForEach(cpu, matrix.vertices, [&](int64_t v) {
      Values neighbor_mean = {};
      for (int64_t edge = matrix.offsets[v]; edge < matrix.offsets[v + 1]; ++edge) {
        const auto [neighbor, probability] = matrix.transitions[edge];
        const Values other = Values::Load(current, neighbor);
        for (int j = 0; j < kWidth; ++j) neighbor_mean.at[j] += probability * other.at[j];
      }
      const int64_t index = plane * matrix.vertices + v;
      step.Finish(index, step.template LoadIterates<Values>(index), neighbor_mean);
    });
  }
}

}  // namespace

template <class T>
void RunSteps(const Cpu& cpu, ChebyshevStep<T> step, int count) {
  const auto take = step.planes.width == 2 ? TakeStep<T, 2> : TakeStep<T, 4>;
  for (; count > 0; --count, step.Advance()) take(cpu, step);
}

template void RunSteps(const Cpu&, ChebyshevStep<float>, int);
template void RunSteps(const Cpu&, ChebyshevStep<double>, int);

}  // namespace jaxops::umap
