// The passes of the filter over rows that are prepared: the first, and the later ones for the
// queries whose lists overflowed. A later pass decides on the device whether it runs.
#pragma once

#include "ops/knn/filter/differences.h"
#include "ops/knn/filter/filtered.h"

namespace jaxops::knn {

// Without thresholds every pair passes, and `first_rows` must then fit a list.
void RunRounds(const Device&, const DeviceFilter& filter, int first_rows,
               const std::function<void()>& before_far_rounds = {});

// Re-ranks the lists, and leaves the queries that are still unanswered in `job.fallback`.
template <class T>
void Finish(const Device&, const FilteredSearch<T>& job, const DeviceFilter& filter);

// Comes before the first pass's Finish.
void MarkTiedForScan(const Device&, DeviceFilter filter);

// Searches again for the tied queries, from their final thresholds. The rows that filled their
// lists usually tied only with the k-th nearest of an early round.
template <class T>
void RetryTiedQueries(const Device&, const FilteredSearch<T>& job, SecondPass* state,
                      DeviceFilter& filter);

// Sums differences for the queries that are left, if that beats the scan.
void RunSecondPass(const Device&, const FilteredSearch<float>& job,
                   const DifferencesJob& differences, SecondPass* state, DeviceFilter& filter);

}  // namespace jaxops::knn
