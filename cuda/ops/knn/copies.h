// Keeps rows that are repeated many times from tying in masses. Ties go to the lower index, so only
// the first k + 1 copies of a row can be in any answer. The others are masked. As queries, they
// have the answer of the last copy that was kept.
#pragma once

#include "common/arena.h"
#include "ops/knn/plan.h"

namespace jaxops::knn {

// Rows of any type. Two are copies if their bytes are equal.
struct RawRows {
  const char* bytes;
  int64_t row_bytes, batch_stride;

  static RawRows Of(const Array& array) {
    return {static_cast<const char*>(array.data), array.dim(1) * array.dtype.bytes,
            array.stride() * array.dtype.bytes};
  }
};

struct SurplusCopies {
  bool* found;       // If not, `sources` is undefined.
  uint8_t* kept;     // (batch, rows): the caller's mask without the surplus copies.
  int32_t* sources;  // (batch, rows): the row whose answer a surplus copy takes, or -1.

  static SurplusCopies Take(Arena& scratch, const SearchShape& shape) {
    return {scratch.take<bool>(1), scratch.take<uint8_t>(shape.batch * shape.rows),
            scratch.take<int32_t>(shape.batch * shape.rows)};
  }
};

// The further scratch that MaskSurplusCopies needs while it runs.
int64_t CopyTableBytes(const Cpu&, const SearchShape& shape);
int64_t CopyTableBytes(const Gpu&, const SearchShape& shape);

// Returns the mask to search with.
Mask MaskSurplusCopies(const Cpu&, const SearchShape&, RawRows, Mask, SurplusCopies, Arena scratch);
Mask MaskSurplusCopies(const Gpu&, const SearchShape&, RawRows, Mask, SurplusCopies, Arena scratch);

// After a search of the rows themselves. `indices` reads the search's output.
template <class T>
void AnswerSurplusCopies(const Cpu&, const Search<T>&, Integers indices, SurplusCopies);
template <class T>
void AnswerSurplusCopies(const Gpu&, const Search<T>&, Integers indices, SurplusCopies);

}  // namespace jaxops::knn
