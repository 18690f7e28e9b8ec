// A thread ranks any number of rows by their exact distances from one query at a time.
#pragma once

#include <vector>

#include "common/cpu/vector.h"
#include "ops/knn/screen/screen.h"

namespace jaxops::knn {

class CpuRanking {
 public:
  explicit CpuRanking(const ScreenedSearch& job)
      : job_(job), query_values_(job.data.dims), buffer_(job.data.dims) {}

  void Begin(int64_t query);

  // Skips a row that does not compete.
  void Add(int32_t row);

  // The worst of the best so far, or none while there are too few.
  uint64_t threshold() const { return threshold_; }

  // Writes the query's answer and its number of candidates.
  void Write();

 private:
  uint64_t ExactEntry(int32_t row);

  const ScreenedSearch job_;
  int64_t query_ = 0;
  double query_scale_ = 1;
  LineVector<double> query_values_;
  LineVector<float> buffer_;
  std::vector<uint64_t> entries_;
  uint64_t threshold_ = RankedEntry::kNone;
  int32_t ranked_ = 0;
};

}  // namespace jaxops::knn
