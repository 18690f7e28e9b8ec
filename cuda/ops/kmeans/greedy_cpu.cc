#include <numeric>
#include <vector>

#include "common/cpu/threads.h"
#include "ops/kmeans/greedy.h"

namespace jaxops::kmeans {
namespace {

template <class T>
void Choose(const Greedy<T>& job, int64_t element) {
  std::vector<float> shares(job.samples, 1);
  const T* inverses = job.inverses(element);
  const auto draw = [&](int choice, int trial) {
    std::pair<float, int> best{-1, trial};
    for (int i = trial; i < job.candidates; i += kTrials)
      best = std::max(best, {job.Bid(element, choice, i, shares[i]), i});
    return best.second;
  };
  const auto gain = [&](int candidate) {
    constexpr int kSums = 16;
    const T* distances = job.distances(element, candidate);
    float sums[kSums] = {};
    for (int first = 0; first < job.samples; first += kSums) {
#pragma omp simd
      for (int i = first; i < first + kSums; ++i)
        sums[i - first] += shares[i] - job.Lowered(shares[i], distances[i], inverses[i]);
    }
    return std::accumulate(sums, sums + kSums, 0.f);
  };
  for (int choice = 0; choice < job.count; ++choice) {
    std::pair<float, int> best{-1, 0};
    for (int trial = 0; trial < kTrials; ++trial) {
      const int candidate = draw(choice, trial);
      best = std::max(best, {gain(candidate), candidate});
    }
    job.choices[element * job.count + choice] = best.second;
    const T* distances = job.distances(element, best.second);
    for (int i = 0; i < job.samples; ++i)
      shares[i] = job.Lowered(shares[i], distances[i], inverses[i]);
  }
}

}  // namespace

template <class T>
void ChooseGreedily(const Cpu& cpu, const Greedy<T>& greedy) {
  ForEach(cpu, greedy.batch, [&](int64_t element) { Choose(greedy, element); }, 1);
}

template void ChooseGreedily(const Cpu&, const Greedy<float>&);
template void ChooseGreedily(const Cpu&, const Greedy<double>&);

}  // namespace jaxops::kmeans
