// An int8 copy of wide rows, which shows for most rows that a sample leaves their score as it is.
//
// A centred row is within its `radius` of scale * codes. The dot product of two rows' codes is
// exact, so the distance of the copies, minus both radii, is a lower bound on that of the rows.
#pragma once

#include "common/arena.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

struct alignas(16) CodeTerms {
  float scale, radius;
  float squares;  // Of the copy. NaN if there is no bound.
};

// Whether the squared distance of two rows may be at most `score`. The factors cover float32's
// roundings here, and the radii have a floor that covers its underflow.
JAXOPS_HD inline bool MayBeWithin(double score, CodeTerms x, CodeTerms y, int32_t product) {
  const float cross = x.scale * (y.scale * static_cast<float>(product));
  const float apart = (x.squares + y.squares) * (1 - 0x1p-20f) - 2 * cross;
  const float reach = std::sqrt(static_cast<float>(score)) + x.radius + y.radius;
  return !(apart > reach * reach * (1 + 0x1p-20f));
}

struct RowCodes {
  static constexpr int kPackBytes = 16;

  int64_t stride = 0;        // A row is padded with zeros to whole packs.
  int64_t batch_stride = 0;  // In rows. Zero if the batch shares them.
  int8_t* codes = nullptr;
  CodeTerms* terms = nullptr;
  double* centres = nullptr;

  // Making the copy takes as long as several steps. More dimensions could overflow a product.
  static bool PayFor(int64_t dims, int64_t steps) {
    return dims >= 64 && dims <= 1 << 17 && steps >= 32;
  }

  static RowCodes Take(Arena& scratch, const Array& data) {
    const int64_t rows = data.batch * data.dim(0), stride = RoundUp(data.dim(1), kPackBytes);
    return {stride, data.batch > 1 ? data.dim(0) : 0, scratch.take<int8_t>(rows * stride),
            scratch.take<CodeTerms>(rows), scratch.take<double>(data.batch * data.dim(1))};
  }

  JAXOPS_HD bool present() const { return stride > 0; }
  JAXOPS_HD int8_t* of(int64_t row) const { return codes + row * stride; }

  JAXOPS_HD RowCodes from(int64_t element) const {
    const int64_t row = element * batch_stride;
    return {stride, batch_stride, of(row), terms + row};
  }
};

// Fills the copy that RowCodes::Take has allocated for `data`.
void Encode(const Cpu&, const Array& data, const RowCodes& codes);
void Encode(const Gpu&, const Array& data, const RowCodes& codes);

}  // namespace jaxops::knn
