// A block makes the choices of one element of the batch, and two of its warps run each trial.
#include "common/gpu/launch.cuh"
#include "ops/kmeans/greedy.h"

namespace jaxops::kmeans {
namespace {

constexpr int kParts = 2, kThreads = kTrials * kParts * kWarp;

// It orders as the value does, which must not be negative.
__device__ uint64_t Keyed(float value, int candidate) {
  return uint64_t{__float_as_uint(value)} << 32 | candidate;
}

template <class T>
__global__ void __launch_bounds__(kThreads) GreedyKernel(const Greedy<T> job) {
  constexpr int kWidth = kSampleStep / kWarp;
  using Values = Vector<T, kWidth>;
  __shared__ Vector<float, kWidth> shares[kMaxSamples / kWidth];
  __shared__ float gains[kTrials][kParts];
  __shared__ int candidates[kTrials];
  const int64_t element = blockIdx.x;
  const int trial = threadIdx.x / (kParts * kWarp), in_trial = threadIdx.x % (kParts * kWarp);
  const int vectors = job.samples / kWidth;
  const auto lowered = [&](int candidate, int i) {
    const Values distances = reinterpret_cast<const Values*>(job.distances(element, candidate))[i],
                 inverses = reinterpret_cast<const Values*>(job.inverses(element))[i];
    auto result = shares[i];
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      result.at[j] = job.Lowered(result.at[j], distances.at[j], inverses.at[j]);
    return result;
  };
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) shares[i] = {1, 1, 1, 1};
  for (int choice = 0; choice < job.count; ++choice) {
    __syncthreads();
    uint64_t best = 0;
    for (int i = trial + Lane() * kTrials; i < job.candidates; i += kWarp * kTrials)
      best = Max(best, Keyed(job.Bid(element, choice, i, shares[i / kWidth].at[i % kWidth]), i));
    const int candidate =
        GroupReduce(best, kWarp, [](uint64_t a, uint64_t b) { return Max(a, b); });
    float gain = 0;
#pragma unroll 4
    for (int i = in_trial; i < vectors; i += kParts * kWarp) {
      const auto after = lowered(candidate, i);
      for (int j = 0; j < kWidth; ++j) gain += shares[i].at[j] - after.at[j];
    }
    gain = GroupSum(gain, kWarp);
    if (Lane() == 0) gains[trial][in_trial / kWarp] = gain;
    if (in_trial == 0) candidates[trial] = candidate;
    __syncthreads();
    best = 0;
    for (int t = 0; t < kTrials; ++t)
      best = Max(best, Keyed(gains[t][0] + gains[t][1], candidates[t]));
    const int winner = best;
    if (threadIdx.x == 0) job.choices[element * job.count + choice] = winner;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) shares[i] = lowered(winner, i);
  }
}

}  // namespace

template <class T>
void ChooseGreedily(const Gpu& gpu, const Greedy<T>& greedy) {
  Launch(gpu, {greedy.batch, kThreads}, GreedyKernel<T>, greedy);
}

template void ChooseGreedily(const Gpu&, const Greedy<float>&);
template void ChooseGreedily(const Gpu&, const Greedy<double>&);

}  // namespace jaxops::kmeans
