// The streaming screen's pass over the rows on the GPU: a GEMM of (rows, dims) and (queries, dims),
// whose epilogue keeps the two lowest bounds of each group.
//
// A block keeps a tile of queries in shared memory. The rows go straight from memory to the
// registers that the tensor cores read. A sum does not depend on the order of the dimensions, so a
// lane takes 32 adjacent bytes, and the queries are arranged to match.
#pragma once

#include <cuda_fp16.h>

#include "common/gpu/launch.cuh"
#include "common/gpu/mma.cuh"
#include "ops/knn/screen/streaming.h"

namespace jaxops::knn::streaming {

using Bounds = StreamingBounds;
using Words = Vector<uint32_t, 4>;

// A quad reads a whole cache line of a row at a time, and each lane two adjacent Words of it. A
// chunk is 32 dimensions, or one Words of 16-bit values in each lane.
inline constexpr int kOctet = 8, kLaneBytes = 2 * sizeof(Words), kLineBytes = kQuad * kLaneBytes;

__device__ inline int LaneOffset() { return Lane() % kQuad * kLaneBytes; }

// A quad's rows of a group's tile. What it reads beyond their ends is undefined.
template <int kOwned, bool kAligned>
class RowStream {
 public:
  __device__ explicit RowStream(const Streaming& pass)
      : pass_(pass), bytes_(pass.job.data.row_bytes()) {}

  __device__ void Open(int group, int first_member) {
    offset_ = LaneOffset();
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const int32_t row =
          Min<int>(pass_.row(group, first_member + FragmentRow(r)), pass_.job.data.count - 1);
      rows_[r] = pass_.job.data.bytes + int64_t{row} * bytes_;
    }
  }

  __device__ void Read(Words (&to)[2][kOwned]) {
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < 2 * kOwned; ++i) {
        uint32_t* const words = to[i % 2][i / 2].at;
        const unsigned offset = Min<int>(offset_ + i % 2 * sizeof(Words), bytes_ - sizeof(Words));
        // A row's first load brings the line into L1 for its second. It also prefetches the next
        // line into L2, since DRAM is faster with long bursts.
        asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(rows_[i / 2] + offset));
      }
    } else {
      pass_.job.data.is_aligned(4) ? Gather<uint32_t>(to) : Gather<uint8_t>(to);
    }
    offset_ += kLineBytes;
  }

 private:
  // This does give zeros beyond the ends, which may be within a Words.
  template <class Piece>
  __device__ void Gather(Words (&to)[2][kOwned]) const {
#pragma unroll
    for (int i = 0; i < 2 * kOwned; ++i) to[i % 2][i / 2] = {};
#pragma unroll 1
    for (int byte = 0; byte < 4; byte += sizeof(Piece)) {
#pragma unroll
      for (int i = 0; i < 8 * kOwned; ++i) {
        const int word = i % 8, r = i / 8, offset = offset_ + 4 * word + byte;
        if (offset >= bytes_) continue;
        to[word / 4][r].at[word % 4] |= __ldg(reinterpret_cast<const Piece*>(rows_[r] + offset))
                                        << 8 * byte;
      }
    }
  }

  const Streaming& pass_;
  const int bytes_;
  const char* rows_[kOwned];
  int offset_;
};

// Bytes 2 i and 2 i + 1 of a word as float16, which holds them exactly.
template <Storage kStorage>
__device__ uint32_t AsFloat16(StoredAs<kStorage>, uint32_t word, int i) {
  const uint32_t to_low_bytes = i == 0 ? 0x4140 : 0x4342;
  const auto fma = [](uint32_t pair, float factor, float term) {
    return BitCast<uint32_t>(
        __hfma2(BitCast<__half2>(pair), __float2half2_rn(factor), __float2half2_rn(term)));
  };
  if constexpr (kStorage == Storage::kFloat8E5M2) {
    return __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
  } else if constexpr (kStorage == Storage::kFloat8E4M3) {
    return fma(ShrunkE4M3(__byte_perm(word, 0, to_low_bytes)), 256, 0);
  } else {
    // Below the byte 0x64, a byte b makes the number 1024 + b.
    constexpr bool kIsSigned = kStorage == Storage::kInt8;
    return fma(__byte_perm(kIsSigned ? word ^ 0x80808080 : word, 0x64, to_low_bytes), 1,
               kIsSigned ? -1152 : -1024);
  }
}

struct TwoLowest {
  float first, second;

  __device__ void Add(float low) {
    second = fminf(second, fmaxf(first, low)), first = fminf(first, low);
  }
  __device__ void Add(TwoLowest other) { Add(other.first), second = fminf(second, other.second); }
};

// The left operand of the products of half a chunk, with a quad's rows 2 f and 2 f + 1.
template <int kOwned>
__device__ Words FragmentOf(const Words (&chunk)[kOwned], int f, int half) {
  const Words &upper = chunk[2 * f], &lower = chunk[2 * f + 1];
  return {upper.at[2 * half], lower.at[2 * half], upper.at[2 * half + 1], lower.at[2 * half + 1]};
}

// A warp's rows of one group, multiplied by a tile of queries. `Products` has the accumulators
// `sums`. Its Add(chunks, queries, meanwhile) adds the products of two chunks to them, and calls
// meanwhile() while the tensor cores work.
template <class Products, int kStoredBytes>
class WarpTile {
 public:
  static constexpr int kOwned = Products::kOwned, kRows = 8 * kOwned, kLines = Products::kLines;
  static constexpr int kKept = Products::kWidth / kWarp;

  __device__ WarpTile(const Streaming& pass, int group, int first_member)
      : pass_(pass), first_member_(first_member) {
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const int32_t row = pass.row(group, member(r));
      const uint8_t* mask = pass.job.search.data_mask.bytes.data;
      mask_bytes_[r] = row < pass.job.data.count;
      if (mask && mask_bytes_[r]) mask_bytes_[r] = __ldg(mask + row);
    }
  }

  // Multiplies the lines that a RowStream has read. If they are the last, only `bytes` are still in
  // the rows. It calls refill() once it no longer needs them, and returns the queries of the next
  // dimensions.
  template <bool kIsLast, class Refill>
  __device__ const Words* Add(const Words (&lines)[kLines][2][kOwned], int bytes,
                              const Words* queries, Refill refill) {
    Words held[2 * kLines][kOwned], chunks[2][kOwned];
#pragma unroll
    for (int i = 0; i < 2 * kLines * kOwned; ++i) {
      const int line = i / kOwned / 2, half = i / kOwned % 2;
      const bool is_beyond =
          kIsLast && line * kLineBytes + LaneOffset() + half * int{sizeof(Words)} >= bytes;
      held[i / kOwned][i % kOwned] = is_beyond ? Words{} : lines[line][half][i % kOwned];
    }
#pragma unroll
    for (int first = 0; first < 2 * kLines; first += kStoredBytes) {
      if (kIsLast && first >= 2 && first / 2 * kLineBytes >= bytes) break;
      Unpack(held + first, chunks);
      products_.Add(chunks, queries, [&] {
        if (first == 0) refill();
        AddSquares(chunks[0]), AddSquares(chunks[1]);
      });
      queries += 2 * Products::kWidth * kQuad;
    }
    return queries;
  }

  // Adds the bounds to those that the lane keeps, which are of the queries KeptQuery(i). Stores
  // the norms of the group's rows, unless `norms` is null.
  __device__ void Bound(const Bounds::QueryTerms* query_terms, TwoLowest (&kept)[kKept],
                        float* norms) {
    Bounds::RowTerms rows[kOwned];
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      asm volatile("" : "+r"(mask_bytes_[r]));
      const uint32_t bits =
          GroupReduce(bits_[r], kQuad, [](uint32_t a, uint32_t b) { return a | b; });
      rows[r] = pass_.bounds.OfRow(GroupSum(squares_[r], kQuad), (bits & 0x7fff7fff) == 0,
                                   mask_bytes_[r] != 0);
      if (norms && Lane() % kQuad == 0) norms[member(r)] = rows[r].norm;
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      TwoLowest columns[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const int octet = 4 * i + c / 2;
        const Bounds::QueryTerms query =
            query_terms[octet * kOctet + FirstFragmentColumn() + c % 2];
        const auto low = [&](int r) {
          return Bounds::Low(products_.sums[r / 2].at[4 * octet + r % 2 * 2 + c % 2], rows[r],
                             query, member(r));
        };
        columns[c] = {fminf(low(0), low(1)), fmaxf(low(0), low(1))};
#pragma unroll
        for (int r = 2; r < kOwned; ++r) columns[c].Add(low(r));
      }
      // At each step, a lane keeps half of its columns and sends the others to its partner.
#pragma unroll
      for (int half = 4; half > 0; half /= 2) {
        const bool keeps_upper = Lane() & half * kQuad;
#pragma unroll
        for (int c = 0; c < half; ++c) {
          const TwoLowest sent = keeps_upper ? columns[c] : columns[c + half];
          columns[c] = keeps_upper ? columns[c + half] : columns[c];
          columns[c].Add({__shfl_xor_sync(kAllLanes, sent.first, half * kQuad),
                          __shfl_xor_sync(kAllLanes, sent.second, half * kQuad)});
        }
      }
      kept[i].Add(columns[0]);
    }
  }

  __device__ static int KeptQuery(int i) {
    const int c = Lane() / kQuad;
    return (4 * i + c / 2) * kOctet + FirstFragmentColumn() + c % 2;
  }

 private:
  __device__ int member(int r) const { return first_member_ + FragmentRow(r); }

  __device__ void Unpack(const Words (*pieces)[kOwned], Words (&chunks)[2][kOwned]) const {
    if constexpr (kStoredBytes == 2) {
#pragma unroll
      for (int i = 0; i < 2 * kOwned; ++i)
        chunks[i / kOwned][i % kOwned] = pieces[i / kOwned][i % kOwned];
    } else {
      WithStorage(pass_.job.data.storage, [&](auto as) {
        if constexpr (BytesOf(as.kValue) == 1) {
#pragma unroll
          for (int i = 0; i < 8 * kOwned; ++i) {
            chunks[i / 4 % 2][i / 8].at[i % 4] =
                AsFloat16(as, pieces[0][i / 8].at[i % 8 / 2], i % 2);
          }
        } else {
          __builtin_unreachable();
        }
      });
    }
  }

  __device__ void AddSquares(const Words (&chunk)[kOwned]) {
    using T = Products::Element;
#pragma unroll
    for (int i = 0; i < 4 * kOwned; ++i) {
      const uint32_t pair = chunk[i / 4].at[i % 4];
      const float first = WidenFromPair<T>(pair, 0), second = WidenFromPair<T>(pair, 1);
      squares_[i / 4] = fmaf(first, first, fmaf(second, second, squares_[i / 4]));
      bits_[i / 4] |= pair;
    }
  }

  const Streaming& pass_;
  const int first_member_;
  Products products_ = {};
  float squares_[kOwned] = {};
  uint32_t bits_[kOwned] = {};
  uint32_t mask_bytes_[kOwned];  // Testing them any earlier would wait for their loads.
};

// Consecutive blocks take different tiles of queries and the same rows, which they share in L2. A
// narrow tile that does not fit shared memory is read from the cache.
template <class Products, int kStoredBytes, bool kAligned>
__global__ void __launch_bounds__(Products::kWarps* kWarp, 1)
    BoundKernel(const __grid_constant__ Streaming pass, int tiles, bool fits_shared) {
  using Tile = WarpTile<Products, kStoredBytes>;
  constexpr int kWidth = Products::kWidth, kWarps = Products::kWarps;
  __shared__ Bounds::QueryTerms query_terms[kWidth];
  const int first_query = blockIdx.x % tiles * kWidth, count = pass.job.queries.count;
  const int words = kWidth * pass.plan.depth / 8;
  AwaitPreviousKernel();
  const Words* queries =
      static_cast<const Words*>(pass.query_elements) + int64_t{words} * (blockIdx.x % tiles);
  if (kWidth > 32 || fits_shared) {
    for (int i = threadIdx.x; i < words; i += blockDim.x) {
      CopyAsync(SharedAddress(AlignedShared<Words>() + i), queries + i);
    }
    CommitCopies(), AwaitCopies<0>();
    queries = AlignedShared<Words>();
  }
  if (threadIdx.x < kWidth) query_terms[threadIdx.x] = pass.query_terms[first_query + threadIdx.x];
  Products::PublishQueries();
  // The warps of a team multiply together, so the last ones may repeat a group.
  const int groups = pass.plan.groups, stride = gridDim.x / tiles * kWarps;
  const int warp = Uniform<int>(threadIdx.x / kWarp), rank = warp % Products::kTeam;
  const auto group_at = [&](int first) { return Min(first + rank, groups - 1); };
  const int start = blockIdx.x / tiles * kWarps + warp - rank, bytes = pass.job.data.row_bytes();
  // The stream is one read ahead, also from one tile to the next.
  RowStream<Tile::kOwned, kAligned> stream(pass);
  Words ahead[Tile::kLines][2][Tile::kOwned];
  const auto read = [&] {
#pragma unroll
    for (auto& line : ahead) stream.Read(line);
  };
  stream.Open(group_at(start), 0), read();
  for (int first = start; first < groups; first += stride) {
    const int group = group_at(first);
    TwoLowest kept[Tile::kKept];
    float* const norms = first_query == 0 && first + rank < groups
                             ? pass.norms + group * pass.plan.group_rows
                             : nullptr;
#pragma unroll
    for (TwoLowest& two : kept) two = {Bounds::kExcluded, Bounds::kExcluded};
#pragma unroll 1
    for (int member = 0; member < pass.plan.group_rows; member += Tile::kRows) {
      const bool continues = member + Tile::kRows < pass.plan.group_rows;
      const int next_group = continues ? group : group_at(first + stride);
      const int next_member = continues ? member + Tile::kRows : 0;
      Tile tile(pass, group, member);
      const Words* columns = queries;
      int left = bytes;
#pragma unroll 1
      for (; left > Tile::kLines * kLineBytes; left -= Tile::kLines * kLineBytes) {
        columns = tile.template Add<false>(ahead, left, columns, read);
      }
      stream.Open(next_group, next_member);
      tile.template Add<true>(ahead, left, columns, read);
      tile.Bound(query_terms, kept, norms);
    }
#pragma unroll
    for (int i = 0; i < Tile::kKept; ++i) {
      const int64_t query = first_query + Tile::KeptQuery(i);
      if (query >= count || first + rank >= groups) continue;
      pass.lowest[query * groups + group] = kept[i].first;
      pass.second[int64_t{group} * count + query] = kept[i].second;
    }
  }
}

struct BoundLaunch {
  void (*kernel)(Streaming, int, bool);
  int warps;
};

template <template <class, int> class Products, int kWidth, bool kAligned = true>
BoundLaunch LaunchFor(Storage storage) {
  return {storage == Storage::kBFloat16  ? BoundKernel<Products<Bf16, kWidth>, 2, kAligned>
          : storage == Storage::kFloat16 ? BoundKernel<Products<Fp16, kWidth>, 2, kAligned>
                                         : BoundKernel<Products<Fp16, kWidth>, 1, kAligned>,
          Products<Fp16, kWidth>::kWarps};
}

// For tiles of 64 or 128 queries on sm_90a.
BoundLaunch HopperLaunchFor(Storage storage, int width);

}  // namespace jaxops::knn::streaming
