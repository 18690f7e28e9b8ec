// Loops for drivers in which a group of threads works through a row: eight lanes on the GPU, and
// the SIMD lanes of one thread on the CPU.
#pragma once

#include "common/driver.h"

#ifndef __CUDACC__
#include "common/cpu/simd.h"
#endif

namespace jaxops::distances {

// JAXOPS_ON_DEVICE marks the functions that use a RowGroup.
#ifdef __CUDACC__
#define JAXOPS_ON_DEVICE __device__
using RowGroup = GpuThreadGroup;
#else
#define JAXOPS_ON_DEVICE
using RowGroup = CpuThreadGroup;
#endif

// ForEachWithGroup, for items of about `cost` operations.
template <class Body>
void ForEachRow(const Device& device, int64_t count, [[maybe_unused]] int64_t cost, Body body) {
#ifdef __CUDACC__
  ForEachWithGroup(device, count, body);
#else
  ParallelFor(device, count, GrainFor(cost), [&](int64_t begin, int64_t end) {
    WithSimd([&](auto) {
      for (int64_t i = begin; i < end; ++i) body(i, CpuThreadGroup{});
    });
  });
#endif
}

template <class Body>
struct RowRuns {
  const int32_t* flag;
  int64_t run, count;
  Body body;

  JAXOPS_ON_DEVICE void operator()(int64_t i, RowGroup group) const {
    if (*flag == 0) return;
    for (int64_t row = i * run; row < Min((i + 1) * run, count); ++row) body(row, group);
  }
};

// ForEachRow if `*flag` is not 0. A group takes a run of rows, so that an idle launch is short.
template <class Body>
void ForEachRowIf(const Device& device, const int32_t* flag, int64_t count, int64_t cost,
                  Body body) {
  constexpr int64_t kMaxGroups = 1 << 16;
  const int64_t run = CeilDiv(count, kMaxGroups);
  ForEachRow(device, Min(count, kMaxGroups), run * cost, RowRuns<Body>{flag, run, count, body});
}

// The sum of term(j) over [0, count), in every thread of the group.
template <class Group, class Term>
JAXOPS_HD double SumOver(Group group, int64_t count, Term term) {
  double total = 0;
  int64_t j = group.rank();
#ifndef __CUDACC__
  // Separate sums let the compiler use vectors without reordering additions.
  constexpr int kSums = 16;
  if (count >= kSums) {
    double sums[kSums] = {};
    for (; j + kSums <= count; j += kSums) {
#pragma omp simd
      for (int lane = 0; lane < kSums; ++lane) sums[lane] += term(j + lane);
    }
    for (double sum : sums) total += sum;
  }
#endif
  for (; j < count; j += Group::kSize) total += term(j);
  return group.Sum(total);
}

}  // namespace jaxops::distances
