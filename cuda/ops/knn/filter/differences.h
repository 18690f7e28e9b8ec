// Sets a filter up to sum direct differences in float32 instead of dot products. Nothing cancels in
// such a sum, so its error is small beside the distance, wherever the rows lie. This is the filter
// of manhattan, and the second pass of the other metrics, which resolves tight clusters.
#pragma once

#include "common/driver.h"
#include "ops/knn/filter/bounds.h"

namespace jaxops::knn {

using DeviceFilter = Filter<Device::kPlatform>;

struct DifferencesJob {
  Search<float> search;
  distances::StoredRows queries, data;
  const double* scale;  // Of the centring.
  ValueGrid grid;
};

// For the only pass. `norms` is scratch, with a place for each row and each separate query.
void BeginDifferences(const Device&, const DifferencesJob& job, double* norms,
                      DeviceFilter& filter);

// Whether the second pass is still expected to beat the scan. It is decided on the device.
struct SecondPass {
  bool runs;
  int64_t sampled_pairs;
};

struct SecondPassPolicy {
  SecondPass* state;
  const int32_t* failed;  // How many queries the first pass left.
  double relative_time;   // Of a pair, compared with the scan.
  int64_t queries, rows;
};

// Takes over the filter's order and pruning, for the queries whose lists overflowed.
void BeginSecondPass(const Device&, const DifferencesJob& job, SecondPassPolicy policy,
                     DeviceFilter& filter);

// Before the far rounds, gives up if too few of their tiles can be pruned.
void ReviewSecondPass(const Device&, SecondPassPolicy policy, const DeviceFilter& filter);

}  // namespace jaxops::knn
