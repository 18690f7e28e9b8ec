// A stable counting sort of items by their labels. It lists the members of k-means' clusters, and
// those of the approximate search's leaves. The order does not depend on timing.
#pragma once

#include "common/arena.h"
#include "common/device.h"

namespace jaxops::knn {

// Each array has one part for each element of the batch.
struct LabelSort {
  int64_t batch, items;
  int groups;
  int chunk_bits, chunks;  // A warp or a CPU thread counts one chunk of the items.
  int32_t* labels;         // (items), which the caller fills in.
  int32_t* ranks;          // (items): among those of the same chunk and label.
  int32_t* counts;         // (groups, chunks): first the items in a chunk, then those before it.
  int32_t* starts;         // (groups): first the sizes of the groups, then their first positions.

  static LabelSort Take(Arena& scratch, Platform platform, int64_t items, int groups,
                        int64_t batch = 1) {
    // With larger chunks for more groups, there are hardly more counts than items.
    const int chunk_bits = Max(HighestBit(groups), platform == Platform::kGpu ? 10 : 14);
    const int chunks = CeilDiv(items, int64_t{1} << chunk_bits);
    return {batch,
            items,
            groups,
            chunk_bits,
            chunks,
            scratch.take<int32_t>(batch * items),
            scratch.take<int32_t>(batch * items),
            scratch.take<int32_t>(batch * groups * chunks),
            scratch.take<int32_t>(batch * groups)};
  }

  JAXOPS_HD LabelSort of(int64_t element) const {
    LabelSort one = *this;
    one.labels += element * items, one.ranks += element * items;
    one.counts += element * groups * chunks, one.starts += element * groups;
    return one;
  }

  JAXOPS_HD int64_t first_item(int64_t chunk) const { return Min(chunk << chunk_bits, items); }
  JAXOPS_HD int32_t& count(int64_t label, int chunk) const {
    return counts[label * chunks + chunk];
  }

  // After the sort.
  JAXOPS_HD int32_t position(int64_t item) const {
    return starts[labels[item]] + count(labels[item], item >> chunk_bits) + ranks[item];
  }
};

void SortByLabel(const Cpu&, Condition, const LabelSort& sort);
void SortByLabel(const Gpu&, Condition, const LabelSort& sort);

}  // namespace jaxops::knn
