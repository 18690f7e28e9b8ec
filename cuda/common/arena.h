// A bump allocator over the scratch buffer that XLA allocates for a call.
#pragma once

#include <stdexcept>
#include <string>

#include "common/portable.h"

namespace jaxops {

// A default-constructed arena only counts bytes, so the code that lays out scratch also measures
// it. A copy continues from the original's offset, which lets consecutive steps reuse the same
// memory.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  Arena() = default;
  Arena(void* memory, int64_t bytes) : memory_(static_cast<char*>(memory)), bytes_(bytes) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t start = used_;
    used_ += RoundUp(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    if (used_ > bytes_) {
      throw std::logic_error("needs " + std::to_string(used_) + " bytes of scratch, got " +
                             std::to_string(bytes_));
    }
    return memory_ ? reinterpret_cast<T*>(memory_ + start) : nullptr;
  }

  int64_t used() const { return used_; }
  int64_t left() const { return bytes_ - used_; }

 private:
  char* memory_ = nullptr;
  int64_t bytes_ = kLargest<int64_t>;
  int64_t used_ = 0;
};

// The bytes that op.TakeScratch(arguments..., arena) lays out.
int64_t BytesTakenBy(const auto& op, const auto&... arguments) {
  Arena counter;
  op.TakeScratch(arguments..., counter);
  return counter.used();
}

}  // namespace jaxops
