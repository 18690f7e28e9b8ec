// Runs a sequence of small parallel loops as one piece of work: on a GPU in one thread block, with
// a barrier after each loop, and on a CPU in one thread. A launch for each loop would take longer
// than the loop.
#pragma once

#include "common/driver.h"

namespace jaxops::umap {

#ifdef __CUDACC__

struct GpuTeam {
  using Group = GpuThreadGroup;
  static constexpr int kThreads = 1024;

  template <class Body>
  __device__ void ForEach(int64_t count, Body body) const {
    for (int64_t i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <class Body>
  __device__ void ForEachWithGroup(int64_t count, Body body) const {
    for (int64_t i = threadIdx.x / Group::kSize; i < count; i += kThreads / Group::kSize) body(i);
    __syncthreads();
  }

  // The sum of term(i) over [0, count), in every thread of the calling group.
  template <class Term>
  __device__ auto GroupSum(int64_t count, Term term) const {
    decltype(term(0)) sum = 0;
#pragma unroll 4
    for (int64_t i = Group{}.rank(); i < count; i += Group::kSize) sum += term(i);
    return Group{}.Sum(sum);
  }

  // The same sum in every thread of the team.
  template <class Term>
  __device__ auto Sum(int64_t count, Term term) const {
    const auto sum = GroupSum(count, term);
    __syncthreads();
    return sum;
  }

  __device__ bool leads_group() const { return Group{}.rank() == 0; }
};

using Team = GpuTeam;
#define JAXOPS_TEAM __device__

template <class Work>
__global__ void __launch_bounds__(Team::kThreads) TeamKernel(Work work) {
  work(Team{});
}

template <class Work>
void RunInTeam(const Gpu& gpu, Work work) {
  Launch(gpu, {1, Team::kThreads}, TeamKernel<Work>, work);
}

#else

struct CpuTeam {
  using Group = CpuThreadGroup;

  void ForEach(int64_t count, auto body) const {
    for (int64_t i = 0; i < count; ++i) body(i);
  }

  void ForEachWithGroup(int64_t count, auto body) const { ForEach(count, body); }

  auto GroupSum(int64_t count, auto term) const {
    // Separate sums, so that each addition need not wait for the one before.
    decltype(term(0)) sums[4] = {};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      for (int j = 0; j < 4; ++j) sums[j] += term(i + j);
    }
    for (; i < count; ++i) sums[0] += term(i);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  auto Sum(int64_t count, auto term) const { return GroupSum(count, term); }
  bool leads_group() const { return true; }
};

using Team = CpuTeam;
#define JAXOPS_TEAM

template <class Work>
void RunInTeam(const Cpu& cpu, Work work) {
  ParallelFor(cpu, 1, 1, [&](int64_t, int64_t) { work(Team{}); });
}

#endif

}  // namespace jaxops::umap
