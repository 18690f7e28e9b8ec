// The CPU's team. The calling thread runs the algorithm, and each step is a parallel loop.
#include <bit>
#include <vector>

#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/leiden/algorithm.h"

namespace jaxops::leiden {
namespace {

struct OneThread {
  int rank() const { return 0; }
  int size() const { return 1; }
  int64_t Sum(int64_t x) const { return x; }
  int64_t Max(int64_t x) const { return x; }
  int64_t PrefixSum(int64_t x) const { return x; }
};

// Whether an edge is skipped, and whether its key is new, is too hard to predict for a branch.
class RowThread : public OneThread {
 public:
  explicit RowThread(const Graph& graph) : graph_(graph) {}

  void Prefetch(const void* address) const { __builtin_prefetch(address); }

  int64_t Tally(Row row, auto key_of, auto visit) {
    // A sparse table makes collisions rare.
    const uint64_t slots = std::bit_ceil<uint64_t>(jaxops::Max<int64_t>(2 * row.size(), 512));
    if (table_.size() < slots)
      table_.resize(slots), edges_.resize(slots / 2), used_.resize(slots / 2);
    Entry *const table = table_.data(), *const edges = edges_.data(), **const used = used_.data();

    int64_t kept = 0, keys = 0;
    for (int64_t edge = row.begin; edge < row.end; ++edge) {
      const Weight weight = graph_.weights[edge];
      const int32_t key = key_of(graph_.neighbors[edge], weight);
      edges[kept] = {key, weight};
      kept += key != kNone;
    }
    const int shift = std::countl_zero(slots) + 1;
    for (int64_t i = 0; i < kept; ++i) {
      const int32_t key = edges[i].key;
      uint64_t slot = uint32_t(key) * 0x9e3779b97f4a7c15u >> shift;
      while (Min<uint32_t>(table[slot].key ^ key, table[slot].key ^ kNone)) {
        slot = (slot + 1) & (slots - 1);
      }
      used[keys] = table + slot;
      keys += table[slot].key == kNone;
      table[slot] = {key, table[slot].sum + edges[i].sum};
    }
    for (int64_t i = 0; i < keys; ++i) {
      visit(i, used[i]->key, used[i]->sum);
      *used[i] = {};
    }
    return keys;
  }

 private:
  struct Entry {
    int32_t key = kNone;
    Weight sum = 0;
  };

  const Graph& graph_;
  std::vector<Entry> table_, edges_;
  std::vector<Entry*> used_;
};

class CpuTeam {
 public:
  explicit CpuTeam(const Cpu& cpu) : cpu_(cpu) {}

  void ForEach(int64_t count, auto f) const {
    InChunks(count, kMinItems, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) f(i);
    });
  }

  int64_t Count(int64_t count, auto f) const {
    alignas(kLineBytes) int64_t counter = 0;
    ForEach(count, [&](int64_t i) { f(i, counter); });
    return counter;
  }

  int64_t Sum(int64_t count, auto f) const {
    int64_t total = 0;
    InChunks(count, kMinItems, [&](int64_t begin, int64_t end) {
      int64_t sum = 0;
      for (int64_t i = begin; i < end; ++i) sum += f(i);
      AtomicAdd(total, sum);
    });
    return total;
  }

  int64_t Max(int64_t count, auto f) const {
    int64_t largest = 0;
    ForEach(count, [&](int64_t i) { AtomicMax(largest, f(i)); });
    return largest;
  }

  void ForEachChunk(int64_t count, auto f) const {
    InChunks(count, kMinScanChunks, [&](int64_t begin, int64_t end) {
      OneThread thread;
      for (int64_t i = begin; i < end; ++i) f(i, thread);
    });
  }

  void ForEachRow(Level level, VertexList list, auto f) const {
    const Graph& g = level.graph();
    InChunks(list.size, kMinRows, [&](int64_t begin, int64_t end) {
      RowThread thread(g);
      for (int64_t i = begin; i < end; ++i) {
        if (list.vertices && i + 2 * kLookahead < end) {
          __builtin_prefetch(g.rows + list[i + 2 * kLookahead]);
          const int64_t edge = g.rows[list[i + kLookahead]].begin;
          for (int line = 0; line < 2; ++line) __builtin_prefetch(g.neighbors + edge + 16 * line);
          for (int line = 0; line < 3; ++line) __builtin_prefetch(g.weights + edge + 8 * line);
        }
        f(list[i], g.rows[list[i]], thread);
      }
    });
  }

 private:
  // Less work than this is not worth waking a thread for.
  static constexpr int64_t kMinItems = 4096, kMinRows = 256, kMinScanChunks = 32;
  static constexpr int kLookahead = 4;

  void InChunks(int64_t count, int64_t min_grain,
                const std::function<void(int64_t, int64_t)>& body) const {
    const int64_t share = count / (8 * jaxops::Max<int64_t>(cpu_.threads, 1));
    ParallelFor(cpu_, count, jaxops::Max(min_grain, share), body);
  }

  const Cpu& cpu_;
};

}  // namespace

void Leiden::Run(const Cpu& cpu, Arena arena) const {
  const Workspace workspace = TakeScratch(arena);
  const CpuTeam team(cpu);
  for (int64_t element = 0; element < labels.batch; ++element) {
    FindCommunities(team, problem(element), workspace);
  }
}

}  // namespace jaxops::leiden
