// A bucket sort. The hashes are uniform, so each bucket gets a few rows, and a row finds its rank
// among those by counting.
#include "ops/umap/shuffle.h"

#include "common/atomics.h"
#include "common/driver.h"
#include "ops/umap/noise.h"

namespace jaxops::umap {
namespace {

JAXOPS_HD uint32_t HashOf(uint32_t row, uint32_t seed) {
  return Scramble(Scramble(row) ^ seed) & ~1u;
}

void Order(const Device& device, const Shuffle& op, int64_t element, Shuffle::Scratch s) {
  const int64_t size = op.included.size(), buckets = op.buckets();
  const uint8_t* included = op.included.batched<const uint8_t>()[element];
  const uint32_t* seed = op.seed.batched<const uint32_t>()[element];
  int32_t* rows = op.rows.batched<int32_t>()[element];
  int32_t* vertices = op.vertices.batched<int32_t>()[element];
  int32_t* count = op.count.batched<int32_t>()[element];

  Clear(device, s.bucket_offsets, buckets * sizeof(int32_t));
  // Until the last step, `vertices` holds the order of arrival in each bucket.
  ForEach(device, size, [=] JAXOPS_HD(int64_t row) {
    s.excluded_before[row] = !included[row];
    if (!included[row]) return;
    vertices[row] = AtomicAdd(s.bucket_offsets[Below(buckets, HashOf(row, *seed))], 1);
  });
  SizesToOffsets(device, Offsets(s.bucket_offsets), buckets, s.chunk_sums);
  SizesToOffsets(device, Offsets(s.excluded_before), size, s.chunk_sums);
  ForEach(device, size, [=] JAXOPS_HD(int64_t row) {
    if (row == 0) *count = s.bucket_offsets[buckets];
    const int32_t slot = included[row]
                             ? s.bucket_offsets[Below(buckets, HashOf(row, *seed))] + vertices[row]
                             : s.bucket_offsets[buckets] + s.excluded_before[row];
    s.bucketed[slot] = row;
  });
  ForEach(device, size, [=] JAXOPS_HD(int64_t slot) {
    const int32_t row = s.bucketed[slot];
    int32_t vertex = slot;
    if (slot < *count) {
      const uint32_t hash = HashOf(row, *seed), bucket = Below(buckets, hash);
      vertex = s.bucket_offsets[bucket];
      for (int32_t i = vertex, end = s.bucket_offsets[bucket + 1]; i < end; ++i) {
        const uint32_t other = HashOf(s.bucketed[i], *seed);
        vertex += (other < hash) | ((other == hash) & (s.bucketed[i] < row));
      }
    }
    vertices[row] = vertex;
    rows[vertex] = row;
  });
}

}  // namespace

void Shuffle::Run(const Device& device, Arena arena) const {
  const Scratch scratch = TakeScratch(arena);
  for (int64_t element = 0; element < rows.batch; ++element) Order(device, *this, element, scratch);
}

}  // namespace jaxops::umap
