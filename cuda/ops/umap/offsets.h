// Where each of a sequence of lists starts, as in a CSR matrix, and how to get that from their
// sizes.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::umap {

// int32 or int64. The width is a run-time flag, because a kernel reads only two for each row.
class Offsets {
 public:
  Offsets(const Array& array, int64_t element)
      : data_(static_cast<char*>(array.data) + element * array.stride() * array.dtype.bytes),
        is_int64_(IsInt64Index(array.dtype)) {}
  explicit Offsets(int32_t* data) : data_(data), is_int64_(false) {}
  explicit Offsets(int64_t* data) : data_(data), is_int64_(true) {}

  JAXOPS_HD int64_t operator[](int64_t i) const {
    return is_int64_ ? static_cast<int64_t*>(data_)[i] : static_cast<int32_t*>(data_)[i];
  }

  JAXOPS_HD void set(int64_t i, int64_t offset) const {
    if (is_int64_) {
      static_cast<int64_t*>(data_)[i] = offset;
    } else {
      static_cast<int32_t*>(data_)[i] = offset;
    }
  }

 private:
  void* data_;
  bool is_int64_;
};

// A thread adds up this many sizes.
inline constexpr int kSizesInChunk = 64;

// The scratch of SizesToOffsets.
inline int64_t* TakeChunkSums(Arena& arena, int64_t lists) {
  int64_t count = 0;
  for (; lists >= kSizesInChunk; count += lists + 1) lists = lists / kSizesInChunk + 1;
  return arena.take<int64_t>(count);
}

// An exclusive prefix sum in place. `offsets` has one more element than there are lists, whose
// value on entry is ignored.
void SizesToOffsets(const Cpu&, Offsets offsets, int64_t lists, int64_t* chunk_sums);
void SizesToOffsets(const Gpu&, Offsets offsets, int64_t lists, int64_t* chunk_sums);

}  // namespace jaxops::umap
