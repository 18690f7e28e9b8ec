#include <utility>
#include <vector>

#include "common/cpu/threads.h"
#include "ops/knn/label_sort.h"

namespace jaxops::knn {
namespace {

// Replaces each value by the sum of those before it, and returns the total.
int32_t ExclusiveScan(int32_t* values, int length) {
  int32_t total = 0;
  for (int i = 0; i < length; ++i) total += std::exchange(values[i], total);
  return total;
}

}  // namespace

void SortByLabel(const Cpu& cpu, Condition condition, const LabelSort& sort) {
  if (!condition.holds()) return;
  const auto count_chunk = [&](int64_t i) {
    const LabelSort one = sort.of(i / sort.chunks);
    const int chunk = i % sort.chunks;
    std::vector<int32_t> counts(sort.groups);
    for (int64_t item = one.first_item(chunk); item < one.first_item(chunk + 1); ++item)
      one.ranks[item] = counts[one.labels[item]]++;
    for (int label = 0; label < sort.groups; ++label) one.count(label, chunk) = counts[label];
  };
  ForEach(cpu, sort.batch * sort.chunks, count_chunk, GrainFor(sort.first_item(1)));
  ForEach(cpu, sort.batch * sort.groups, [&](int64_t i) {
    sort.starts[i] = ExclusiveScan(sort.counts + i * sort.chunks, sort.chunks);
  });
  ForEach(cpu, sort.batch, [&](int64_t i) { ExclusiveScan(sort.of(i).starts, sort.groups); });
}

}  // namespace jaxops::knn
