// Passes over stored rows on the CPU.
#include "ops/distances/stored_rows_cpu.h"

#include <vector>

#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/distances/pair_cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace jaxops::distances {
namespace {

#ifdef __x86_64__
// Every processor with AVX2 has this conversion. Returns how many values it converted.
[[gnu::target("avx,f16c")]] int64_t WidenFloat16(const char* from, int64_t count, float* to) {
  for (int64_t j = 0; j + 8 <= count; j += 8) {
    _mm256_storeu_ps(to + j, _mm256_cvtph_ps(LoadAligned<__m128i>(from + 2 * j)));
  }
  return count / 8 * 8;
}
#endif

void WidenRow(StoredRow row, int64_t count, float* __restrict to) {
  int64_t done = 0;
#ifdef __x86_64__
  if (row.storage == Storage::kFloat16 && ActiveInstructionSet().vector_bytes > 16) {
    done = WidenFloat16(row.bytes, count, to);
  }
#endif
  WithSimd([=](auto) {
    WithStorage(row.storage, [=](auto as) {
#pragma omp simd
      for (int64_t j = done; j < count; ++j) to[j] = as.Read(row.bytes, j);
    });
  });
}

}  // namespace

const float* AsFloats(StoredRow row, int64_t dims, float* buffer) {
  if (row.storage == Storage::kFloat32) return reinterpret_cast<const float*>(row.bytes);
  WidenRow(row, dims, buffer);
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
    WidenRow({from.bytes + begin * BytesOf(from.storage), from.storage, 1}, end - begin,
             to + begin);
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
