// Passes over stored rows on the GPU.
#include "ops/distances/stored_rows.cuh"

namespace jaxops::distances {
namespace {

constexpr int kThreads = 256;

template <bool kPlain>
__global__ void InverseNormsKernel(StoredRows rows, int64_t count, double* out,
                                   Condition condition) {
  if (!condition.holds()) return;
  using Lanes = RowLanes<kPlain>;
  for (int64_t row = GlobalThread() / Lanes::kLanes; row < count;
       row += GlobalThreads() / Lanes::kLanes) {
    double scale[1];
    Lanes::InverseNorms(rows, {rows[row].bytes}, scale);
    if (Lanes::rank() == 0) out[row] = scale[0];
  }
}

// A block takes kValues consecutive values at a time.
constexpr int kQuartets = 4, kValues = 4 * kQuartets * kThreads;

__global__ void WidenKernel(StoredRow from, int64_t count, float* to, const int32_t* wanted) {
  if (wanted && *wanted == 0) return;
  for (int64_t first = int64_t{blockIdx.x} * kValues; first < count;
       first += int64_t{gridDim.x} * kValues) {
    const StoredRows part{from.bytes + first * BytesOf(from.storage), from.storage, 1,
                          Min<int64_t>(kValues, count - first), 0};
    const QuartetReader<false> reader(part);
    Quartet values[kQuartets][1];
    const auto dim_of = [](int i) { return 4 * (i * kThreads + threadIdx.x); };
    reader.Read({part.bytes}, dim_of, values);
#pragma unroll
    for (int i = 0; i < kQuartets; ++i) {
      const int j = dim_of(i);
      if (j < part.dims) *reinterpret_cast<Quartet*>(to + first + j) = values[i][0];
    }
  }
}

}  // namespace

// `to` is scratch, so it is aligned and has room for a whole last quartet.
void WidenValues(const Gpu& gpu, StoredRow from, int64_t count, float* to, const int32_t* wanted) {
  const int64_t blocks = Min<int64_t>(CeilDiv(count, kValues), 32 * Multiprocessors());
  Launch(gpu, {blocks, kThreads}, WidenKernel, from, count, to, wanted);
}

void ComputeInverseNorms(const Gpu& gpu, const StoredRows& rows, int64_t count, double* out,
                         Condition condition) {
  Launch(gpu,
         GridIf(condition, {StridingBlocks(count * RowLanes<true>::kLanes, kThreads), kThreads}),
         IsPlain(rows) ? InverseNormsKernel<true> : InverseNormsKernel<false>, rows, count, out,
         condition);
}

}  // namespace jaxops::distances
