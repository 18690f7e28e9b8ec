// Runs many short rounds of parallel work on the CPU, each of which reads what the previous one
// wrote. The threads stay awake between rounds, because waking them takes about as long as a round.
#pragma once

#include <atomic>
#include <chrono>

#include "common/cpu/threads.h"
#include "common/cpu/vector.h"

namespace jaxops::umap {

// Counts the finished chunks of all rounds.
class alignas(kLineBytes) FinishedChunks {
 public:
  void Add(int64_t chunks_in_round) {
    if ((count_.fetch_add(1) + 1) % chunks_in_round == 0) count_.notify_all();
  }

  // `wanted` must be the end of a round. A long wait means that a thread has lost its core, so this
  // one then gives up its own.
  void Await(int64_t wanted) const {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::microseconds(200);
    for (int64_t seen; (seen = count_.load()) < wanted;) {
      if (Clock::now() > deadline) count_.wait(seen);
    }
  }

 private:
  std::atomic<int64_t> count_ = 0;
};

// Each thread works on its own copy of `round`, which provides these, and they must not throw:
//   Work(begin, end)   processes at most `grain` of the items
//   Advance()          moves on to the next round
//
// Threads take chunks in order, and wait only for chunks that a running thread has taken. So any
// number of them makes progress, even if the pool's others are busy.
template <class Round>
void RunRounds(const Cpu& cpu, const Round& first, int64_t rounds, int64_t items, int64_t grain) {
  const int64_t chunks = CeilDiv(items, grain);
  alignas(kLineBytes) std::atomic<int64_t> next = 0;
  FinishedChunks finished;
  ParallelFor(cpu, Min(Max<int64_t>(cpu.threads, 1), chunks), 1, [&](int64_t, int64_t) {
    Round round = first;
    int64_t number = 0;
    for (int64_t chunk; (chunk = next.fetch_add(1, std::memory_order_relaxed)) < rounds * chunks;) {
      if (number < chunk / chunks) {
        for (; number < chunk / chunks; ++number) round.Advance();
        finished.Await(number * chunks);
      }
      const int64_t begin = chunk % chunks * grain;
      if (!cpu.progress.cancelled()) round.Work(begin, Min(begin + grain, items));
      finished.Add(chunks);
    }
  });
}

}  // namespace jaxops::umap
