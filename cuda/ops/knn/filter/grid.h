// Lets the filter break ties by index on data such as bits and counts, whose distances tie in
// masses. If all values are multiples of one power of two, then so are the sums. Adding less than
// that step, in proportion to a row's index, orders equal sums and keeps the order of the others.
#pragma once

#include "ops/distances/stored_rows.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

// What is added to the bounds of a row, and the most that is added to any.
struct TieBreak {
  double bias = 0, step = 0;
};

struct ValueGrid {
  struct Found {
    int32_t is_coarse;  // If a sample says otherwise, the rows are not read.
    int32_t fineness;   // All values are multiples of 2^-fineness.
    int32_t longest;    // Under dot, all queries are shorter than 2^longest.
  };

  const Found* found = nullptr;

  // For sums of differences to the `power` 1 or 2, of rows that were multiplied by `scale`.
  JAXOPS_HD TieBreak Of(int64_t row, int64_t rows, double scale, int power) const {
    if (!found || !found->is_coarse) return {};
    const double unit = std::ldexp(scale, -found->fineness);
    if (!(unit < 0x1p20)) return {};
    const double step = power == 1 ? unit : unit * unit;
    return {step * row / rows, step};
  }

  // For dot products with queries of unit length.
  JAXOPS_HD TieBreak OfDot(int64_t row, int64_t rows, double scale) const {
    if (!found || !found->is_coarse) return {};
    const double step = std::ldexp(scale, -2 * found->fineness - found->longest);
    return step < 0x1p20 ? TieBreak{step * row / rows, step} : TieBreak{};
  }
};

// `queries` is null if they are the data.
template <class Rows>
ValueGrid FindGrid(const Cpu&, const Rows& data, Mask mask, const Rows* queries, ValueGrid::Found*);
template <class Rows>
ValueGrid FindGrid(const Gpu&, const Rows& data, Mask mask, const Rows* queries, ValueGrid::Found*);

}  // namespace jaxops::knn
