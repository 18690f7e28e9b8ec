// Sums the pieces of the clusters on a CPU.
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "common/cpu/vector.h"
#include "ops/kmeans/means.h"

namespace jaxops::kmeans {
namespace {

template <class T>
void SumChunk(const Means<T>& means, int64_t element, int64_t chunk) {
  // The members of a cluster lie all over the input.
  constexpr int kAhead = 8, kMaxPrefetched = 8 * kLineBytes / sizeof(T);
  const int64_t dims = means.rows.points.dims;
  const int32_t* last = means.members(element) + means.sort.items - 1;
  means.ForEachPiece(element, chunk, [&](int32_t cluster, const int32_t* members, int count) {
    const T* origin = means.origin(element, cluster);
    double* sums = means.piece(element, chunk, cluster);
    std::fill_n(sums, dims + 1, 0);
    for (const int32_t* member = members; member < members + count; ++member) {
      const T* later = means.rows.at(element, member[Min<int64_t>(kAhead, last - member)]);
      for (int j = 0; j < Min<int64_t>(dims, kMaxPrefetched); j += kLineBytes / sizeof(T))
        __builtin_prefetch(later + j);
      __builtin_prefetch(later + dims - 1);
      const T* row = means.rows.at(element, *member);
      const double weight = means.rows.weight(element, *member);
#pragma omp simd
      for (int64_t j = 0; j < dims; ++j) sums[j] += weight * (double{row[j]} - origin[j]);
      sums[dims] += weight;
    }
  });
}

}  // namespace

template <class T>
void SumPieces(const Cpu& cpu, Condition condition, const Means<T>& means) {
  if (!condition.holds()) return;
  const int64_t chunks = means.chunks();
  ParallelFor(cpu, means.rows.batch * chunks,
              GrainFor(means.chunk_rows * means.rows.points.dims / 4),
              [&](int64_t begin, int64_t end) {
                WithSimd([&](auto) {
                  for (int64_t i = begin; i < end; ++i) SumChunk(means, i / chunks, i % chunks);
                });
              });
}

template void SumPieces(const Cpu&, Condition, const Means<float>&);
template void SumPieces(const Cpu&, Condition, const Means<double>&);

}  // namespace jaxops::kmeans
