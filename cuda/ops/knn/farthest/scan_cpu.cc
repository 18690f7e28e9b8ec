// The problems of a batch run in parallel. Any threads that are left share a problem's chunks.
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/knn/farthest/lazy_cpu.h"
#include "ops/knn/farthest/scan.h"

namespace jaxops::knn {
namespace {

// The squared distances from `sample` to `count` consecutive rows.
template <class T>
void NarrowDistances(const T* rows, const T* sample, int dims, int count, double* sums) {
  // With a constant stride, the compiler loads whole vectors of rows and shuffles them.
  const auto for_dims = [&](auto constant) {
#pragma omp simd
    for (int i = 0; i < count; ++i)
      sums[i] = SumOfSquares<1>(rows + i * constant(), sample, constant());
  };
  [&]<int... kDims>(std::integer_sequence<int, kDims...>) {
    ((dims == kDims ? for_dims(std::integral_constant<int, kDims>{}) : void()), ...);
  }(std::make_integer_sequence<int, kNarrowDims + 1>{});
}

// Lowers the scores of the narrow rows [begin, end), unless `sample` is -1, and returns the best.
template <class T>
Scored Update(const Sampling<T>& sampling, int32_t sample, int64_t begin, int64_t end) {
  constexpr int kTile = 256;
  const int64_t dims = sampling.data.dims;
  Scored best;
  for (int64_t first = begin; first < end; first += kTile) {
    const int count = Min<int64_t>(end - first, kTile);
    double sums[kTile], *scores = sampling.scores + first, highest = kUnavailable;
    if (sample < 0) {
      std::fill_n(sums, count, kInfinity<double>);
    } else {
      NarrowDistances(sampling.row(first), sampling.row(sample), dims, count, sums);
    }
#pragma omp simd reduction(max : highest)
    for (int i = 0; i < count; ++i) {
      scores[i] = Lowered(scores[i], sums[i], false);
      highest = Max(highest, scores[i]);
    }
    if (highest > best.score) {
      best = {highest,
              static_cast<int32_t>(std::find(scores, scores + count, highest) - sampling.scores)};
    }
  }
  return best;
}

template <class T>
void SampleOne(const Cpu& cpu, const Sampling<T>& sampling, ScanChunks chunks) {
  const int64_t rows = sampling.data.count;
  int32_t sample = -1;
  if (chunks.seen) std::fill_n(chunks.seen, rows, 0);
  for (int32_t step = 0; step < sampling.steps(); ++step) {
    ParallelFor(cpu, chunks.count, 1, [&](int64_t chunk, int64_t) {
      WithSimd([&](auto) {
        const int64_t begin = chunks.first_row(chunk, rows),
                      end = chunks.first_row(chunk + 1, rows);
        chunks.best[chunk] = chunks.seen
                                 ? LazyScores<T>(sampling, chunks.seen, step).Best(begin, end)
                                 : Update(sampling, sample, begin, end);
      });
    });
    Scored best;
    for (int32_t chunk = 0; chunk < chunks.count; ++chunk) best.Consider(chunks.best[chunk]);
    if ((sample = best.row_if_available()) < 0) return;
    sampling.indices[step] = sample;
    sampling.scores[sample] = kUnavailable;
  }
}

}  // namespace

template <class T>
void SampleByScan(const Cpu& cpu, const Sampling<T>& sampling, ScanChunks chunks) {
  Cpu share = cpu;
  share.threads = Max<int64_t>(cpu.threads / sampling.batch, 1);
  const int64_t worth = sampling.data.count / GrainFor(sampling.data.dims);
  const int32_t count = Clamp<int64_t>(Min(worth, share.threads), 1, chunks.count);
  ParallelFor(cpu, sampling.batch, 1, [&](int64_t element, int64_t) {
    int32_t* seen = chunks.seen ? chunks.seen + element * sampling.data.count : nullptr;
    SampleOne(share, sampling.from(element), {count, chunks.of(element, 0), seen});
  });
}

template void SampleByScan(const Cpu&, const Sampling<float>&, ScanChunks);
template void SampleByScan(const Cpu&, const Sampling<double>&, ScanChunks);

}  // namespace jaxops::knn
