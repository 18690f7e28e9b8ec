// A launch for each step. Every block finds the sample among the chunks' best rows of the previous
// launch, and then updates its own chunk.
#include "common/gpu/launch.cuh"
#include "ops/knn/farthest/scan.h"
#include "ops/knn/farthest/screens.cuh"

namespace jaxops::knn {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 4;

// The whole block must call it, with `exchange` not in use.
__device__ Scored BlockBest(Scored own, Scored* exchange) {
  own = WarpBest(own);
  if (Lane() == 0) exchange[threadIdx.x / kWarp] = own;
  __syncthreads();
  return WarpBest(exchange[Lane() % (kThreads / kWarp)]);
}

// kLanes lanes share a row. Step -1 has no sample, and only finds the chunks' best rows.
template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    ScanStepKernel(Sampling<T> batch, ScanChunks chunks, int32_t step) {
  __shared__ Scored exchange[2][kThreads / kWarp];
  ReleaseNextKernel();
  const unsigned element = blockIdx.x / chunks.count, chunk = blockIdx.x % chunks.count;
  const Sampling<T> sampling = batch.from(element);
  const int64_t rows = sampling.data.count;
  const int64_t begin = chunks.first_row(chunk, rows), end = chunks.first_row(chunk + 1, rows);
  AwaitPreviousKernel();
  int32_t sample = -1;
  if (step >= 0) {
    Scored previous;
    for (int i = threadIdx.x; i < chunks.count; i += kThreads) {
      previous.Consider(chunks.of(element, step - 1)[i]);
    }
    sample = BlockBest(previous, exchange[0]).row_if_available();
    if (chunk == 0 && threadIdx.x == 0) sampling.indices[step] = sample;
    if (step + 1 == sampling.steps()) return;
  }
  Scored best;
  const int rank = threadIdx.x % kLanes;
  const unsigned group = LowBits(kLanes) << (Lane() - rank);
  for (int64_t i = threadIdx.x / kLanes; i < end - begin; i += kThreads / kLanes) {
    // Steps alternate in direction, so each starts with the rows that are still in the L2 cache.
    const int64_t row = step & 1 ? end - 1 - i : begin + i;
    const double before = sampling.scores[row];
    double score = before;
    if (sample >= 0 && (kLanes == 1 || MayFall(sampling, row, sample, before, group))) {
      const double part = SumOfSquares<kLanes>(
          sampling.row(row) + rank, sampling.row(sample) + rank, sampling.data.dims - rank);
      score = Lowered(before, GroupSum(part, kLanes, group), row == sample);
    }
    if (rank == 0 && score != before) sampling.scores[row] = score;
    best.Consider({score, static_cast<int32_t>(row)});
  }
  best = BlockBest(best, exchange[1]);
  if (threadIdx.x == 0) chunks.of(element, step)[chunk] = best;
}

}  // namespace

template <class T>
void SampleByScan(const Gpu& gpu, const Sampling<T>& sampling, ScanChunks chunks) {
  chunks.count = Clamp<int64_t>(kBlocksPerMultiprocessor * Multiprocessors() / sampling.batch, 1,
                                chunks.count);
  const auto kernel =
      sampling.data.dims <= kNarrowDims ? ScanStepKernel<T, 1> : ScanStepKernel<T, kNarrowDims>;
  const Grid grid{
      .blocks = sampling.batch * chunks.count, .threads = kThreads, .starts_early = true};
  for (int32_t step = -1; step < sampling.steps(); ++step) {
    Launch(gpu, grid, kernel, sampling, chunks, step);
  }
}

template void SampleByScan(const Gpu&, const Sampling<float>&, ScanChunks);
template void SampleByScan(const Gpu&, const Sampling<double>&, ScanChunks);

}  // namespace jaxops::knn
