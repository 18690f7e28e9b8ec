#include "ops/knn/filter/grid.h"

#include "common/atomics.h"
#include "ops/distances/row_loops.h"

namespace jaxops::knn {
namespace {

using distances::RowGroup;

constexpr int kCoarsest = -2000;  // Below the fineness of any number.

// The lowest set bit of the value is 2^-fineness.
JAXOPS_HD int Fineness(double value) {
  const uint64_t bits = BitCast<uint64_t>(value);
  const uint32_t low = bits, high = bits >> 32;
  const int zeros = low != 0 ? LowestBit(low) : 32 + LowestBit(high | 1 << 20);
  const int exponent = high >> 20 & 0x7ff;
  return value == 0 || !IsFinite(value) ? kCoarsest : 1075 - Max(exponent, 1) - zeros;
}

template <class Rows>
void Survey(const Device& device, Rows rows, Mask mask, ValueGrid::Found* found) {
  const auto survey = [=] JAXOPS_ON_DEVICE(int64_t row, RowGroup group) {
    if (!mask[row]) return;
    int fineness = kCoarsest;
    WithReader(rows, [&](auto read) {
      JAXOPS_UNROLL_BY(4)
      for (int64_t j = group.rank(); j < rows.dims; j += group.kSize) {
        fineness = Max(fineness, Fineness(read(row, j)));
      }
    });
    AtomicMax(found->fineness, fineness);
    // Under dot only the queries have scales.
    if (rows.scales && rows.scales[row] > 0)
      AtomicMax(found->longest, -std::ilogb(rows.scales[row]));
  };
  distances::ForEachRowIf(device, &found->is_coarse, rows.count, rows.dims, survey);
}

}  // namespace

template <class Rows>
ValueGrid FindGrid(const Device& device, const Rows& rows, Mask mask, const Rows* queries,
                   ValueGrid::Found* found) {
  constexpr int kSamples = 64, kMaxBits = 6;
  const Rows data = rows;
  distances::ForEachRow(device, 1, kSamples, [=] JAXOPS_ON_DEVICE(int64_t, RowGroup group) {
    int fine = 0;
    WithReader(data, [&](auto read) {
      JAXOPS_UNROLL_BY(8)
      for (int i = group.rank(); i < kSamples; i += group.kSize) {
        const int64_t row = Scramble(i + 1) % data.count;
        const double value = read(row, Scramble(~i) % data.dims);
        fine += mask[row] && std::ldexp(std::abs(value), Fineness(value)) >= 1 << kMaxBits;
      }
    });
    // Most values of a grid on which ties matter have only a few significant bits.
    const bool is_coarse = group.Sum(fine) < kSamples / 8;
    if (group.rank() == 0) *found = {is_coarse, kCoarsest, kCoarsest};
  });
  Survey(device, data, mask, found);
  if (queries) Survey(device, *queries, {}, found);
  return {found};
}

using distances::StoredRows;
template ValueGrid FindGrid(const Device&, const StoredRows&, Mask, const StoredRows*,
                            ValueGrid::Found*);
template ValueGrid FindGrid(const Device&, const Points<double>&, Mask, const Points<double>*,
                            ValueGrid::Found*);

}  // namespace jaxops::knn
