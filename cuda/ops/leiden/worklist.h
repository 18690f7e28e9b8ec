// The vertices that wait for a turn, as a bit set. It has no order that could depend on timing.
#pragma once

#include "common/atomics.h"
#include "ops/leiden/workspace.h"

namespace jaxops::leiden {

struct VertexList {
  const int32_t* vertices;  // Null for all of them.
  int32_t size;

  JAXOPS_HD int32_t operator[](int64_t i) const { return vertices ? vertices[i] : i; }
};

JAXOPS_HD inline VertexList AllOf(Level level) { return {nullptr, level.vertices}; }

class Worklist {
 public:
  // At first all vertices wait.
  JAXOPS_HD Worklist(auto& team, Level level) : level_(level) {
    team.ForEach(words(), [&](int64_t i) {
      level.workspace->pending[i] = LowBits(level.vertices - 32 * i);
    });
  }

  JAXOPS_HD void Add(int32_t vertex) const {
    uint32_t& word = level_.workspace->pending[vertex / 32];
    const uint32_t bit = 1u << vertex % 32;
    if (!(AtomicLoad(word) & bit)) AtomicRef<uint32_t>(word).fetch_or(bit, kRelaxed);
  }

  // Removes the vertices that are `due`, and returns them in any order.
  JAXOPS_HD VertexList Take(auto& team, auto due) const {
    const Workspace& w = *level_.workspace;
    const int32_t size = team.Count(words(), [&](int64_t i, int64_t& counter) {
      uint32_t taken = 0;
      for (uint32_t bits = w.pending[i]; bits; bits &= bits - 1) {
        taken |= uint32_t{due(32 * i + LowestBit(bits))} << LowestBit(bits);
      }
      if (!taken) return;
      w.pending[i] ^= taken;
      int32_t* next = w.taken + AtomicAdd(counter, CountBits(taken));
      for (; taken; taken &= taken - 1) *next++ = 32 * i + LowestBit(taken);
    });
    return {w.taken, size};
  }

 private:
  JAXOPS_HD int64_t words() const { return CeilDiv(level_.vertices, 32); }

  Level level_;
};

}  // namespace jaxops::leiden
