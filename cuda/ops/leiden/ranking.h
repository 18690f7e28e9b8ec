// Renumbers communities from the largest to the smallest, by a stable radix sort of their sizes.
#pragma once

#include "common/atomics.h"
#include "ops/leiden/scan.h"

namespace jaxops::leiden {

JAXOPS_HD void RankBySize(auto& team, const Workspace& w, int32_t communities, int32_t vertices,
                          int32_t* labels) {
  int32_t *sizes = w.targets, *order = w.parts, *sorted = w.taken;
  team.ForEach(communities, [&](int64_t c) { sizes[c] = 0, order[c] = c; });
  team.ForEach(vertices, [&](int64_t v) { AtomicAdd(sizes[labels[v]], 1); });
  const int64_t largest = team.Max(communities, [&](int64_t c) { return sizes[c]; });
  for (int bit = 0; largest >> bit; ++bit) {
    const auto has_bit = [&](int64_t i) { return sizes[order[i]] >> bit & 1; };
    const int64_t ones = Scan(team, w, communities, has_bit,
                              [&](int64_t i, int64_t before) { w.numbers[i] = before; });
    team.ForEach(communities, [&](int64_t i) {
      sorted[has_bit(i) ? w.numbers[i] : ones + i - w.numbers[i]] = order[i];
    });
    int32_t* const free = order;
    order = sorted, sorted = free;
  }
  team.ForEach(communities, [&](int64_t rank) { w.numbers[order[rank]] = rank; });
  team.ForEach(vertices, [&](int64_t v) { labels[v] = w.numbers[labels[v]]; });
}

}  // namespace jaxops::leiden
