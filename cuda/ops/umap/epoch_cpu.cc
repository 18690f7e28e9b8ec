// The layout's SGD epochs on the CPU. epoch.h has the algorithm.
//
// A thread processes one vertex group at a time, with one vertex in each SIMD lane. No sum crosses
// lanes, so the result depends on neither the instruction set nor the number of threads. Each loop
// over the lanes is kept short, so that the processor overlaps its iterations.
#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/umap/epoch.h"
#include "ops/umap/power_cpu.h"

namespace jaxops::umap {
namespace {

template <class T>
struct alignas(64) Lanes {
  T at[kGroupSize];

  T& operator[](int lane) { return at[lane]; }
};

void ForLanes(auto body) {
#pragma omp simd
  for (int lane = 0; lane < kGroupSize; ++lane) body(lane);
}

// Where kWidth is 0, the width is known only at run time.
template <class T, int kWidth>
class VertexGroup {
 public:
  explicit VertexGroup(const Epoch<T>& epoch) : epoch_(epoch), rows_(3 * width()) {}

  void Move(int32_t group) {
    const int32_t first = group * kGroupSize, count = Min(epoch_.vertices - first, kGroupSize);
    const auto vertex = [&](int lane) { return first + Min(lane, count - 1); };
    NegativeSampler negatives = epoch_.negatives(group);
    for (int lane = 0; lane < kGroupSize; ++lane) {
      for (int j = 0; j < width(); ++j) {
        position(j)[lane] = previous(vertex(lane))[j];
        gradient(j)[lane] = TetherForce(vertex(lane), j);
      }
    }
    for (int step = 0; step < epoch_.steps; ++step) {
      for (int lane = 0; lane < kGroupSize; ++lane) {
        const T* positive = previous(epoch_.positive(vertex(lane), step));
        for (int j = 0; j < width(); ++j) difference(j)[lane] = positive[j];
      }
      Attract();
      for (int i = 0; i < epoch_.negative_samples; ++i) {
        Repel(epoch_.spare + negatives.NextRun(), negatives.window_size + kGroupSize);
      }
    }
    TakeStep(first, count);
  }

 private:
  int width() const { return kWidth ? kWidth : epoch_.width; }
  const T* previous(int64_t vertex) const { return epoch_.from + vertex * width(); }
  Lanes<T>& position(int j) { return rows_[3 * j]; }
  Lanes<T>& difference(int j) { return rows_[3 * j + 1]; }
  Lanes<T>& gradient(int j) { return rows_[3 * j + 2]; }

  T TetherForce(int64_t vertex, int j) const {
    if (!epoch_.anchors) return 0;
    return epoch_.tether * (epoch_.anchors[vertex * width() + j] - previous(vertex)[j]);
  }

  // Sets difference(), its squared length in squared_, and that to the power b in factors_.
  void ComputeDifference(auto subtract) {
    for (int j = 0; j < width(); ++j) {
      ForLanes([&](int lane) {
        const T delta = difference(j)[lane] = subtract(j, lane);
        squared_[lane] = j == 0 ? delta * delta : squared_[lane] + delta * delta;
      });
    }
    const T b = epoch_.forces.b, bound = max_logarithm_;
    ForLanes([&](int lane) { factors_[lane] = Clip(b * Log2(squared_[lane]), bound); });
    ForLanes([&](int lane) { factors_[lane] = Exp2(factors_[lane]); });
  }

  void AddForces(T scale) {
    const Forces<T> forces = epoch_.forces;
    for (int j = 0; j < width(); ++j) {
      ForLanes([&](int lane) {
        gradient(j)[lane] += scale * forces.ClippedGradient(factors_[lane], difference(j)[lane]);
      });
    }
  }

  // Expects the positions of the positive samples in difference().
  void Attract() {
    const Forces<T> forces = epoch_.forces;
    ComputeDifference([&](int j, int lane) { return position(j)[lane] - difference(j)[lane]; });
    ForLanes([&](int lane) { factors_[lane] = forces.Attract(squared_[lane], factors_[lane]); });
    AddForces(kAttractionScale);
  }

  // `run` points into the transposed window, whose rows are `stride` apart.
  void Repel(const T* run, int64_t stride) {
    const Forces<T> forces = epoch_.forces;
    ComputeDifference([&](int j, int lane) { return position(j)[lane] - run[j * stride + lane]; });
    ForLanes([&](int lane) { factors_[lane] = forces.Repel(squared_[lane], factors_[lane]); });
    AddForces(epoch_.RepulsionScale());
  }

  void TakeStep(int32_t first, int count) {
    for (int lane = 0; lane < count; ++lane) {
      const int32_t vertex = first + lane;
      T squared = 0;
      for (int j = 0; j < width(); ++j) squared += gradient(j)[lane] * gradient(j)[lane];
      T& mean_square = epoch_.mean_squares[vertex];
      mean_square = epoch_.MeanSquare(mean_square, squared);
      const T step_size = epoch_.StepSize(mean_square, epoch_.positive(vertex, 0) == vertex);
      T* moved = epoch_.to + int64_t{vertex} * width();
      for (int j = 0; j < width(); ++j)
        moved[j] = epoch_.Moved(position(j)[lane], moved[j], step_size, gradient(j)[lane]);
    }
  }

  const Epoch<T> epoch_;
  std::vector<Lanes<T>> rows_;
  Lanes<T> squared_, factors_;
  // Keeps the powers from becoming subnormal, because subnormal arithmetic is slow.
  const T max_logarithm_ = T(0.9) * std::numeric_limits<T>::max_exponent;
};

template <class T, int kWidth>
void MoveGroups(const Epoch<T>& epoch, int64_t begin, int64_t end) {
  VertexGroup<T, kWidth> group(epoch);
  WithSimd([&](auto) {
    for (int64_t i = begin; i < end; ++i) group.Move(i);
  });
}

template <class T>
void TransposeWindow(const Cpu& cpu, const Epoch<T>& epoch) {
  const NegativeSampler negatives = epoch.negatives(0);
  const int64_t size = negatives.window_size, stride = size + kGroupSize, width = epoch.width;
  const T* window = epoch.from + negatives.window_start * width;
  ParallelFor(cpu, width, GrainFor(size), [&](int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; ++j) {
      T* row = epoch.spare + j * stride;
      for (int64_t i = 0; i < size; ++i) row[i] = window[i * width + j];
      for (int64_t i = size; i < stride; ++i) row[i] = row[i - size];
    }
  });
}

}  // namespace

template <class T>
void RunEpochs(const Cpu& cpu, Epoch<T> epoch, int64_t count) {
  const auto move = epoch.width == 2 ? MoveGroups<T, 2> : MoveGroups<T, 0>;
  const int64_t forces = kGroupSize * epoch.steps * (int64_t{epoch.negative_samples} + 1);
  for (; count > 0; --count, epoch.Advance()) {
    TransposeWindow(cpu, epoch);
    ParallelFor(cpu, CeilDiv(epoch.vertices, kGroupSize), GrainFor(forces * (epoch.width + 2)),
                [&](int64_t begin, int64_t end) { move(epoch, begin, end); });
  }
}

template void RunEpochs(const Cpu&, Epoch<float>, int64_t);
template void RunEpochs(const Cpu&, Epoch<double>, int64_t);

}  // namespace jaxops::umap
