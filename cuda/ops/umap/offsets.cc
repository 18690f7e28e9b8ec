#include "ops/umap/offsets.h"

#include "common/driver.h"

namespace jaxops::umap {

void SizesToOffsets(const Device& device, Offsets offsets, int64_t lists, int64_t* chunk_sums) {
  const int64_t chunks = lists / kSizesInChunk + 1;
  if (chunks > 1) {
    ForEach(device, chunks, [=] JAXOPS_HD(int64_t chunk) {
      const int64_t first = chunk * kSizesInChunk, end = Min(first + kSizesInChunk, lists);
      int64_t sum = 0;
      for (int64_t i = first; i < end; ++i) sum += offsets[i];
      chunk_sums[chunk] = sum;
    });
    SizesToOffsets(device, Offsets(chunk_sums), chunks, chunk_sums + chunks + 1);
  }
  ForEach(device, chunks, [=] JAXOPS_HD(int64_t chunk) {
    const int64_t first = chunk * kSizesInChunk, end = Min(first + kSizesInChunk, lists);
    int64_t sum = chunk > 0 ? chunk_sums[chunk] : 0;
    for (int64_t i = first; i < end; ++i) {
      const int64_t size = offsets[i];
      offsets.set(i, sum);
      sum += size;
    }
    if (chunk == chunks - 1) offsets.set(lists, sum);
  });
}

}  // namespace jaxops::umap
