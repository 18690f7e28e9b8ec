// XLA maps fresh memory for each large buffer, and its page faults can take longer than the op.
#pragma once

#include <sys/mman.h>

#include <span>

#include "common/basics.h"

namespace jaxops {

// Only a hint, so a failure does not matter.
inline void PreferHugePages([[maybe_unused]] std::span<char> memory) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (memory.size() < 16 * kHugePage) return;
  const int64_t address = reinterpret_cast<intptr_t>(memory.data()),
                skipped = RoundUp(address, kHugePage) - address;
  madvise(memory.data() + skipped, (memory.size() - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops
