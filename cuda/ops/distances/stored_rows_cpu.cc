// Passes over stored rows on the CPU.
#include "ops/distances/stored_rows_cpu.h"

#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/widen.h"
#include "ops/distances/pair_cpu.h"

namespace jaxops::distances {

const float* AsFloats(StoredRow row, int64_t dims, float* buffer) {
  if (row.storage == Storage::kFloat32) return reinterpret_cast<const float*>(row.bytes);
  WidenStored(row.storage, row.bytes, dims, buffer);
  return buffer;
}

double InverseNormOf(const float* row, int64_t dims) {
  double squares;
  WithSimd([&](auto) { squares = SumTerms(row, row, dims, Product{}); });
  return InverseNorm(squares, 1);
}

void WidenValues(const Cpu& cpu, StoredRow from, int64_t count, float* to, const int32_t* wanted) {
  if (wanted && *wanted == 0) return;
  ParallelFor(cpu, count, GrainFor(1), [&](int64_t begin, int64_t end) {
    WidenStored(from.storage, from.bytes + begin * BytesOf(from.storage), end - begin, to + begin);
  });
}

void ComputeInverseNorms(const Cpu& cpu, const StoredRows& rows, int64_t count, double* out,
                         Condition condition) {
  if (!condition.holds()) return;
  ParallelFor(cpu, count, GrainFor(rows.dims), [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(rows.dims);
    for (int64_t row = begin; row < end; ++row) {
      out[row] = InverseNormOf(AsFloats(rows[row], rows.dims, buffer.data()), rows.dims);
    }
  });
}

}  // namespace jaxops::distances
