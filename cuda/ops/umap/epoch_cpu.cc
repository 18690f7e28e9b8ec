// The layout's SGD epochs on the CPU. epoch.h has the algorithm.
//
// A thread processes one vertex group at a time, with one vertex in each SIMD lane. No sum crosses
// lanes, so the result depends on neither the instruction set nor the number of threads. A force is
// a long chain of dependent operations. It is cut into short loops over a batch of samples, so that
// the processor overlaps their iterations.
#include <utility>
#include <vector>

#include "common/cpu/simd.h"
#include "ops/umap/epoch.h"
#include "ops/umap/power_cpu.h"
#include "ops/umap/rounds_cpu.h"

namespace jaxops::umap {
namespace {

template <class T>
struct alignas(kLineBytes) Lanes {
  T at[kGroupSize];

  T& operator[](int lane) { return at[lane]; }
};

void ForLanes(auto body, int count = kGroupSize) {
#pragma omp simd
  for (int lane = 0; lane < count; ++lane) body(lane);
}

// An epoch's window of negative samples, transposed, with its start repeated after its end. Even
// and odd epochs have their own, so that an epoch can fill that of the next.
template <class T>
class Window {
 public:
  explicit Window(const Epoch<T>& epoch)
      : start_(epoch.negatives(0).window_start),
        size_(epoch.negatives(0).window_size),
        width_(epoch.width),
        points_(epoch.from),
        rows_(epoch.spare + epoch.number % 2 * stride() * width_) {}

  int64_t stride() const { return size_ + kGroupSize; }
  const T* rows() const { return rows_; }

  // Copies those of these vertices that are in the window.
  void Fill(int64_t begin, int64_t end) const {
    begin = Max(begin - start_, 0), end = Min(end - start_, size_);
    for (int64_t j = 0; begin < end && j < width_; ++j) {
      T* row = rows_ + j * stride();
      for (int64_t i = begin; i < end; ++i) row[i] = points_[(start_ + i) * width_ + j];
      for (int64_t i = begin; i < Min<int64_t>(end, kGroupSize); ++i) {
        for (int64_t again = i + size_; again < stride(); again += size_) row[again] = row[i];
      }
    }
  }

 private:
  int64_t start_, size_, width_;
  const T* points_;
  T* rows_;
};

// Where kWidth is 0, the width is known only at run time.
template <class T, int kWidth>
class EpochInLanes {
 public:
  explicit EpochInLanes(const Epoch<T>& epoch)
      : epoch_(epoch), next_(epoch), rows_((2 + batch()) * int64_t{width()}) {
    next_.Advance();
  }

  void Work(int64_t begin, int64_t end) {
    const Window<T> window(epoch_);
    WithSimd([&](auto) {
      for (int64_t group = begin; group < end; ++group) Move(group, group + 1 < end, window);
    });
    Window<T>(next_).Fill(begin * kGroupSize, end * kGroupSize);
  }

  void Advance() {
    epoch_ = next_;
    next_.Advance();
  }

 private:
  static constexpr int kMaxBatch = 14;

  int width() const { return kWidth ? kWidth : epoch_.width; }
  // The differences of a batch stay in the first cache.
  int batch() const { return Clamp(128 / width(), 1, kMaxBatch); }
  const T* previous(int64_t vertex) const { return epoch_.from + vertex * width(); }
  Lanes<T>& position(int j) { return rows_[j]; }
  Lanes<T>& gradient(int j) { return rows_[int64_t{width()} + j]; }
  Lanes<T>& difference(int sample, int j) { return rows_[int64_t{2 + sample} * width() + j]; }

  void Move(int32_t group, bool prefetches, const Window<T>& window) {
    const int32_t first = group * kGroupSize, count = Min(epoch_.vertices - first, kGroupSize);
    const int next_count = prefetches ? Min(epoch_.vertices - first - count, kGroupSize) : 0;
    Begin(first, count);
    NegativeSampler negatives = epoch_.negatives(group);
    int samples = 0;
    const auto add_sample = [&](bool attracts, const T* others, int64_t stride) {
      Subtract(samples, others, stride);
      attracts_[samples] = attracts;
      if (++samples == batch()) AddForces(std::exchange(samples, 0));
    };
    for (int step = 0; step < epoch_.steps; ++step) {
      const int32_t* positives = &epoch_.positive(first, step);
      for (int lane = 0; lane < next_count; ++lane)
        __builtin_prefetch(previous(positives[kGroupSize + lane]));
      __builtin_prefetch(positives + Min(3 * kGroupSize, epoch_.vertices - first));
      __builtin_prefetch(positives + Min(7 * kGroupSize / 2, epoch_.vertices - first));
      Gather(samples, positives, count);
      add_sample(true, reinterpret_cast<const T*>(&difference(samples, 0)), kGroupSize);
      for (int i = 0; i < epoch_.negative_samples; ++i)
        add_sample(false, window.rows() + negatives.NextRun(), window.stride());
    }
    AddForces(samples);
    TakeStep(first, count);
  }

  // Lanes after the last vertex compute on leftovers, and are never stored.
  void Begin(int64_t first, int count) {
    const T *points = previous(first), tether = epoch_.tether;
    const T* anchors = epoch_.anchors ? epoch_.anchors + first * width() : nullptr;
    for (int j = 0; j < width(); ++j) {
      Lanes<T>&own = position(j), &pull = gradient(j) = {};
      const int64_t stride = width();
      ForLanes([&](int lane) { own[lane] = points[lane * stride + j]; }, count);
      if (!anchors) continue;
      ForLanes([&](int lane) { pull[lane] = tether * (anchors[lane * stride + j] - own[lane]); },
               count);
    }
  }

  // Leaves the positions of the positive samples in the sample's difference.
  void Gather(int sample, const int32_t* positives, int count) {
    Lanes<T>* gathered = &difference(sample, 0);
    if constexpr (kWidth == 2) {
      // One load fetches a point, and vector shuffles separate the coordinates.
      T points[2 * kGroupSize];
#pragma GCC unroll 8
      for (int lane = 0; lane < count; ++lane)
        memcpy(points + 2 * lane, previous(positives[lane]), 2 * sizeof(T));
      ForLanes(
          [&](int lane) {
            gathered[0][lane] = points[2 * lane], gathered[1][lane] = points[2 * lane + 1];
          },
          count);
    } else {
      for (int lane = 0; lane < count; ++lane) {
        for (int j = 0; j < width(); ++j) gathered[j][lane] = previous(positives[lane])[j];
      }
    }
  }

  // Sets a sample's difference and its squared length. The rows of `others` are `stride` apart.
  void Subtract(int sample, const T* others, int64_t stride) {
    T* squared = squared_ + sample * kGroupSize;
    for (int j = 0; j < width(); ++j) {
      Lanes<T>&own = position(j), &deltas = difference(sample, j);
      ForLanes([&](int lane) {
        const T delta = deltas[lane] = own[lane] - others[j * stride + lane];
        squared[lane] = j == 0 ? delta * delta : squared[lane] + delta * delta;
      });
    }
  }

  void AddForces(int samples) {
    const Forces<T> forces = epoch_.forces;
    const T bound = max_logarithm_, repulsion_scale = epoch_.RepulsionScale();
    const int count = samples * kGroupSize;
    ForLanes([&](int i) { powers_[i] = Clip(forces.b * Log2(squared_[i]), bound); }, count);
    ForLanes([&](int i) { powers_[i] = Exp2(powers_[i]); }, count);
    for (int sample = 0; sample < samples; ++sample) {
      if (attracts_[sample]) {
        AddForce(sample, kAttractionScale,
                 [&](T squared, T power) { return forces.Attract(squared, power); });
      } else {
        AddForce(sample, repulsion_scale,
                 [&](T squared, T power) { return forces.Repel(squared, power); });
      }
    }
  }

  void AddForce(int sample, T scale, auto factor_of) {
    const Forces<T> forces = epoch_.forces;
    const T *squared = squared_ + sample * kGroupSize, *powers = powers_ + sample * kGroupSize;
    Lanes<T> factors;
    ForLanes([&](int lane) { factors[lane] = factor_of(squared[lane], powers[lane]); });
    for (int j = 0; j < width(); ++j) {
      Lanes<T>&sums = gradient(j), &deltas = difference(sample, j);
      ForLanes([&](int lane) {
        sums[lane] += scale * forces.ClippedGradient(factors[lane], deltas[lane]);
      });
    }
  }

  void TakeStep(int32_t first, int count) {
    const Epoch<T> epoch = epoch_;
    const T rate_scale = *epoch.rate_scale;
    const int32_t* positives = &epoch.positive(first, 0);
    T *mean_squares = epoch.mean_squares + first, *moved = epoch.to + int64_t{first} * width();
    Lanes<T> squared = {}, step_sizes;
    for (int j = 0; j < width(); ++j) {
      Lanes<T>& pull = gradient(j);
      ForLanes([&](int lane) { squared[lane] += pull[lane] * pull[lane]; });
    }
    ForLanes(
        [&](int lane) {
          mean_squares[lane] = epoch.MeanSquare(mean_squares[lane], squared[lane]);
          step_sizes[lane] =
              epoch.StepSize(mean_squares[lane], positives[lane] == first + lane, rate_scale);
        },
        count);
    ForLanes(
        [&](int lane) {
          for (int j = 0; j < width(); ++j) {
            T& point = moved[int64_t{lane} * width() + j];
            point = epoch.Moved(position(j)[lane], point, step_sizes[lane], gradient(j)[lane]);
          }
        },
        count);
  }

  Epoch<T> epoch_, next_;
  std::vector<Lanes<T>> rows_;
  alignas(kLineBytes) T squared_[kMaxBatch * kGroupSize] = {}, powers_[kMaxBatch * kGroupSize] = {};
  bool attracts_[kMaxBatch] = {};
  // Keeps the powers from becoming subnormal, because subnormal arithmetic is slow.
  const T max_logarithm_ = T(0.9) * std::numeric_limits<T>::max_exponent;
};

}  // namespace

template <class T>
void RunEpochs(const Cpu& cpu, Epoch<T> first, int64_t count) {
  const int64_t forces = kGroupSize * first.steps * (int64_t{first.negative_samples} + 1);
  const auto run = [&](const auto& epoch) {
    RunRounds(cpu, epoch, count, CeilDiv(first.vertices, kGroupSize),
              GrainFor(forces * (first.width + 2)));
  };
  Window<T>(first).Fill(0, first.vertices);
  first.width == 2 ? run(EpochInLanes<T, 2>(first)) : run(EpochInLanes<T, 0>(first));
}

template void RunEpochs(const Cpu&, Epoch<float>, int64_t);
template void RunEpochs(const Cpu&, Epoch<double>, int64_t);

}  // namespace jaxops::umap
