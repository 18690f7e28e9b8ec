// The layout's SGD epochs on the GPU, on points (vertices, width). epoch.h has the algorithm.
//
// A lane holds a point of up to 8 coordinates in registers, so a warp handles one vertex group. Up
// to a width of 256, several lanes hold 8 coordinates each. A wider point stays in global memory,
// and a whole warp strides over its coordinates.
#include "common/gpu/floats.cuh"
#include "ops/umap/epoch.h"
#include "ops/umap/point.h"
#include "ops/umap/rounds.cuh"

namespace jaxops::umap {
namespace {

constexpr int kMaxLaneWidth = 8;
static_assert(kGroupSize == kWarp && kMaxRegisterWidth == kWarp * kMaxLaneWidth);

// As __powf, but without handling subnormal numbers.
__device__ float Power(float base, float exponent) {
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(base));
  return Exp2(exponent * logarithm);
}

__device__ __noinline__ double Power(double base, double exponent) {
  return exp2(exponent * log2(base));
}

// Bypasses L1, to leave that cache to the window of negative samples.
template <class Block, class T>
__device__ Block LoadPastL1(const T* from) {
  using Word = std::conditional_t<sizeof(Block) == 8, int2, int4>;
  struct {
    Word at[sizeof(Block) / sizeof(Word)];
  } words;
#pragma unroll
  for (int i = 0; i < sizeof(Block) / sizeof(Word); ++i)
    words.at[i] = __ldcg(reinterpret_cast<const Word*>(from) + i);
  return BitCast<Block>(words);
}

// A lane holds a part of kWidth coordinates. Unless kSplit, that is the whole point.
template <class T, int kWidth, bool kSplit = false>
struct EpochInRegisters : Epoch<T> {
  using Part = Point<T, kWidth>;

  // Samples are fetched this many at a time, so that their loads overlap. By default a point has 7
  // positive samples and 35 negative ones.
  static constexpr int kBatch = Max<int>(56 / sizeof(Part), 1);
  static constexpr int kWarpBytes = 0;
  // The most that leave each thread the registers that it needs.
  static constexpr int kMaxWarps = sizeof(Part) <= 16 ? 24 : sizeof(Part) <= 32 ? 20 : 12;

  struct Positives {
    int32_t at[kBatch];
  };

  struct Fetched {
    Positives neighbors;
    NegativeSampler negatives;
    T repulsion_scale;
  };

  // A point has 2^shift() lanes.
  __device__ int shift() const { return kSplit ? LowestBit(this->width / kWidth) : 0; }
  __device__ int part() const { return Lane() & LowBits(shift()); }
  __device__ int32_t VertexOf(int item) const {
    return (int64_t{item} * kWarp + Lane()) >> shift();
  }
  __device__ int64_t IndexOf(uint32_t vertex) const {
    return (int64_t{vertex} << shift()) + part();
  }
  __device__ Part LoadOnce(const T* points, int32_t vertex) const {
    return LoadPastL1<Part>(points + IndexOf(vertex) * kWidth);
  }

  // Beyond the last step, the vertex stands in for a neighbour. It exerts no force on itself.
  __device__ Positives FetchPositives(int32_t vertex, int first_step) const {
    Positives neighbors;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = i == 0 || first_step + i < this->steps;
      neighbors.at[i] = exists ? this->positive(vertex, first_step + i) : vertex;
    }
    return neighbors;
  }

  __device__ Fetched Fetch(int item) const {
    return {FetchPositives(Min(VertexOf(item), this->vertices - 1), 0),
            this->negatives(item >> shift()), this->RepulsionScale()};
  }

  __device__ T SquaredLength(const Part& part) const {
    T squared = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) squared += part.at[j] * part.at[j];
    return GroupSum(squared, 1 << shift());
  }

  template <bool kAttracts>
  __device__ void AddForce(const Part& position, const Part& other, T scale, Part& gradient) const {
    const Forces<T>& forces = this->forces;
    Part difference;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) difference.at[j] = position.at[j] - other.at[j];
    const T squared = SquaredLength(difference), power = Power(squared, forces.b);
    const T factor = kAttracts ? forces.Attract(squared, power) : forces.Repel(squared, power);
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      gradient.at[j] += scale * forces.ClippedGradient(factor, difference.at[j]);
  }

  template <int kCount>
  __device__ void Repel(const Part& position, uint32_t member, Fetched& fetched,
                        Part& gradient) const {
    Part others[kCount];
#pragma unroll
    for (Part& other : others)
      other = Part::Load(this->from, IndexOf(fetched.negatives.Next(member)));
#pragma unroll
    for (const Part& other : others)
      AddForce<false>(position, other, fetched.repulsion_scale, gradient);
  }

  __device__ void Work(int item, Fetched fetched) const {
    const int32_t vertex = Min(VertexOf(item), this->vertices - 1);
    const bool exists = vertex == VertexOf(item), is_isolated = fetched.neighbors.at[0] == vertex;
    Part position = LoadOnce(this->from, vertex), gradient = {}, positives[kBatch];
    const Part earlier = exists ? LoadOnce(this->to, vertex) : position;
    const Part anchor = this->anchors ? LoadOnce(this->anchors, vertex) : position;
    const T mean_square_before = exists ? __ldcg(this->mean_squares + vertex) : 0;
    const auto load_positives = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) positives[i] = LoadOnce(this->from, fetched.neighbors.at[i]);
    };
    // The first positive samples arrive while the negative ones are processed.
    load_positives();
    const uint32_t member = uint32_t(vertex) % kGroupSize % fetched.negatives.window_size;
    int64_t left = int64_t{this->steps} * this->negative_samples;
#pragma unroll 1
    for (; left >= kBatch; left -= kBatch) Repel<kBatch>(position, member, fetched, gradient);
#pragma unroll 1
    for (; left > 0; --left) Repel<1>(position, member, fetched, gradient);
    for (int next = kBatch;; next += kBatch) {
      if (next < this->steps) fetched.neighbors = FetchPositives(vertex, next);
#pragma unroll
      for (const Part& other : positives)
        AddForce<true>(position, other, kAttractionScale, gradient);
      if (next >= this->steps) break;
      load_positives();
    }
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      gradient.at[j] += this->tether * (anchor.at[j] - position.at[j]);
    const T mean_square = this->MeanSquare(mean_square_before, SquaredLength(gradient));
    const T step_size = this->StepSize(mean_square, is_isolated);
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      position.at[j] = this->Moved(position.at[j], earlier.at[j], step_size, gradient.at[j]);
    if constexpr (kSplit) __syncwarp();  // All of a point's lanes have read its mean square.
    if (!exists) return;
    position.Store(this->to, IndexOf(vertex));
    if (part() == 0) this->mean_squares[vertex] = mean_square;
  }
};

template <class T>
struct EpochInMemory : Epoch<T> {
  static constexpr int kWarpBytes = 0, kMaxWarps = 24;

  __device__ void ForCoordinates(auto body) const {
    for (int j = Lane(); j < this->width; j += kWarp) body(j);
  }

  __device__ T SquaredLength(auto coordinate) const {
    T squared = 0;
    ForCoordinates([&](int j) { squared += coordinate(j) * coordinate(j); });
    return GroupSum(squared, kWarp);
  }

  __device__ NegativeSampler Fetch(int32_t vertex) const {
    return this->negatives(vertex / kGroupSize);
  }

  __device__ void Work(int32_t vertex, NegativeSampler negatives) const {
    const Forces<T>& forces = this->forces;
    const int64_t width = this->width;
    const T* position = this->from + vertex * width;
    T *moved = this->to + vertex * width, *gradient = this->spare + vertex * width;
    const auto add_force = [&](int32_t other, bool attracts, T scale) {
      const auto difference = [&](int j) { return position[j] - this->from[other * width + j]; };
      const T squared = SquaredLength(difference), power = Power(squared, forces.b);
      const T factor = attracts ? forces.Attract(squared, power) : forces.Repel(squared, power);
      ForCoordinates(
          [&](int j) { gradient[j] += scale * forces.ClippedGradient(factor, difference(j)); });
    };
    const uint32_t member = vertex % kGroupSize % negatives.window_size;
    const T* anchor = this->anchors ? this->anchors + vertex * width : position;
    ForCoordinates([&](int j) { gradient[j] = this->tether * (anchor[j] - position[j]); });
    for (int step = 0; step < this->steps; ++step) {
      add_force(this->positive(vertex, step), true, kAttractionScale);
      for (int i = 0; i < this->negative_samples; ++i)
        add_force(negatives.Next(member), false, this->RepulsionScale());
    }
    const T mean_square = this->MeanSquare(this->mean_squares[vertex],
                                           SquaredLength([&](int j) { return gradient[j]; }));
    const T step_size = this->StepSize(mean_square, this->positive(vertex, 0) == vertex);
    ForCoordinates(
        [&](int j) { moved[j] = this->Moved(position[j], moved[j], step_size, gradient[j]); });
    __syncwarp();
    if (Lane() == 0) this->mean_squares[vertex] = mean_square;
  }
};

}  // namespace

template <class T>
void RunEpochs(const Gpu& gpu, Epoch<T> first, int64_t count) {
  const auto run = [&](auto epoch, int64_t lanes_per_point) {
    RunRounds(gpu, epoch, count, CeilDiv(first.vertices * lanes_per_point, kWarp));
  };
  if (first.width == 2) return run(EpochInRegisters<T, 2>{first}, 1);
  if (first.width == 4) return run(EpochInRegisters<T, 4>{first}, 1);
  if (first.width == kMaxLaneWidth) return run(EpochInRegisters<T, kMaxLaneWidth>{first}, 1);
  if (first.width > kMaxRegisterWidth) return run(EpochInMemory<T>{first}, kWarp);
  run(EpochInRegisters<T, kMaxLaneWidth, true>{first}, first.width / kMaxLaneWidth);
}

template void RunEpochs(const Gpu&, Epoch<float>, int64_t);
template void RunEpochs(const Gpu&, Epoch<double>, int64_t);

}  // namespace jaxops::umap
