// Chooses centres one by one among a sample of the rows, which was drawn by their costs.
//
// Each sampled row stands for the same part of the total cost. Its *share* is the fraction of its
// cost that the choices so far have left. For each choice, kTrials rows are drawn by their shares,
// and the one that lowers the sum of all shares the most wins.
#pragma once

#include "common/device.h"
#include "ops/kmeans/rows.h"

namespace jaxops::kmeans {

inline constexpr int kTrials = 16, kMaxSamples = 8192, kSampleStep = 128;

template <class T>
struct Greedy {
  int64_t batch;
  int samples;       // A multiple of kSampleStep.
  int candidates;    // The first samples. Trial t draws among every kTrials-th from t on.
  int first, count;  // The centres to choose.
  Batched<const uint32_t> seeds;
  const T* all_distances;  // (batch, candidates, samples)
  const T* all_inverses;   // (batch, samples): of the distances from the earlier centres.
  int32_t* choices;        // (batch, count)

  JAXOPS_HD const T* distances(int64_t element, int candidate) const {
    return all_distances + (element * candidates + candidate) * samples;
  }
  JAXOPS_HD const T* inverses(int64_t element) const { return all_inverses + element * samples; }

  // The candidate with the highest bid is a draw in proportion to the shares.
  JAXOPS_HD float Bid(int64_t element, int choice, int candidate, float share) const {
    const float draw = Uniform01(*seeds[element], 2 * (first + choice) + 1, candidate);
    return share / (0x1p-24f - std::log(draw));
  }

  JAXOPS_HD static float Lowered(float share, T distance, T inverse) {
    const float ratio = distance * inverse;
    return Min(share, ratio * ratio);
  }
};

template <class T>
void ChooseGreedily(const Cpu&, const Greedy<T>& greedy);
template <class T>
void ChooseGreedily(const Gpu&, const Greedy<T>& greedy);

}  // namespace jaxops::kmeans
