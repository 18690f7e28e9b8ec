// The streaming screen's pass over the rows on the GPU: a GEMM of (rows, dims) and (queries, dims),
// whose epilogue keeps the two lowest bounds of each group.
//
// A block keeps a tile of queries in shared memory. Each warp works alone on 32 rows at a time,
// which go straight from memory to the registers that mma.sync reads. A sum does not depend on the
// order of the dimensions, so a lane takes 16 adjacent bytes, and the queries are arranged to
// match.
#include <cuda_fp16.h>

#include "common/gpu/mma.cuh"
#include "ops/distances/stored_rows.cuh"
#include "ops/knn/screen/streaming.h"

namespace jaxops::knn {
namespace {

using distances::Storage;
using Bounds = StreamingBounds;
using Words = Vector<uint32_t, 4>;

constexpr int kOwned = 4;  // The rows of a tile that a quad reads.
constexpr int kOctet = 8, kStepBytes = kQuad * sizeof(Words);

// Tiles of `width` queries are stored as (chunks of 32 dimensions, octets, lanes, 8 elements).
struct QueryLayout {
  int width, depth, stored_bytes;

  __device__ int64_t Offset(int64_t query, int dim) const {
    const int per_lane = sizeof(Words) / stored_bytes, step = dim / (kQuad * per_lane);
    const int chunk = step * (per_lane / 8) + dim % per_lane / 8, lane = dim / per_lane % kQuad;
    return query / width * width * depth + ((chunk * width + query % width) * kQuad + lane) * 8 +
           dim % 8;
  }
};

// A warp rounds a query. The padding queries are zeros.
__global__ void QueriesKernel(const __grid_constant__ Streaming pass, QueryLayout layout) {
  const int64_t query = GlobalThread() / kWarp;
  const bool is_real = query < pass.job.queries.count;
  const StoredRows& queries = pass.job.queries;
  const char* const row[] = {queries[is_real ? query : 0].bytes};
  const distances::QuartetReader<false> reader(queries);
  distances::Quartet values[1];
  double squares = 0, residual = 0;
  for (int j = 4 * Lane(); is_real && j < queries.dims; j += 4 * kWarp) {
    reader.Read(row, j, values);
    for (const double value : values[0].at) squares += value * value;
  }
  squares = GroupSum(squares, kWarp);
  const float scale = Bounds::QueryScale(squares);
  const bool is_bf16 = pass.job.data.storage == Storage::kBFloat16;
  for (int j = 4 * Lane(); j < layout.depth; j += 4 * kWarp) {
    reader.Read(row, j, values);
    Vector<uint16_t, 4> rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = scale == 0 ? 0 : values[0].at[i] * scale;
      const Bf16 wide = RoundTo<Bf16>(value);
      const Fp16 fine = RoundTo<Fp16>(value);
      const double change = value - (is_bf16 ? Widen(wide) : Widen(fine));
      rounded.at[i] = is_bf16 ? static_cast<uint16_t>(wide) : static_cast<uint16_t>(fine);
      residual += change * change;
    }
    static_cast<decltype(rounded)*>(pass.query_elements)[layout.Offset(query, j) / 4] = rounded;
  }
  residual = GroupSum(residual, kWarp);
  if (Lane() > 0) return;
  pass.query_terms[query] = pass.bounds.OfQuery(squares, residual);
  if (!is_real) return;
  pass.query_squares[query] = squares;
  pass.seed_keys[query] = pass.counts[query] = 0;
  pass.job.search.candidates[pass.job.search.first_output + query] = 0;
}

// The 16 bytes from `offset` on of each row. Beyond the end there are zeros.
class StepReader {
 public:
  __device__ explicit StepReader(const StoredRows& rows)
      : row_bytes_(rows.row_bytes()),
        alignment_(rows.is_aligned(16)  ? 16
                   : rows.is_aligned(4) ? 4
                                        : 1) {}

  __device__ void Read(const char* const (&rows)[kOwned], int offset, Words (&to)[kOwned]) const {
    const int left = row_bytes_ - offset;
#pragma unroll
    for (Words& words : to) words = {};
    if (alignment_ == 16) {
      if (left <= 0) return;
#pragma unroll
      for (int r = 0; r < kOwned; ++r) {
        // Prefetches 256 bytes into L2: they are needed soon, and DRAM is faster with long bursts.
        asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[r].at[0]), "=r"(to[r].at[1]), "=r"(to[r].at[2]), "=r"(to[r].at[3])
                     : "l"(rows[r] + offset));
      }
    } else if (alignment_ == 4) {
#pragma unroll
      for (int i = 0; i < 4 * kOwned; ++i) {
        const uint32_t* words = reinterpret_cast<const uint32_t*>(rows[i / 4] + offset);
        if (i % 4 * 4 < left) to[i / 4].at[i % 4] = __ldg(words + i % 4);
      }
    } else {
#pragma unroll 1
      for (int byte = 0; byte < 4; ++byte) {
#pragma unroll
        for (int i = 0; i < 4 * kOwned; ++i) {
          const uint8_t* bytes = reinterpret_cast<const uint8_t*>(rows[i / 4] + offset + byte);
          if (i % 4 * 4 + byte < left) to[i / 4].at[i % 4] |= __ldg(bytes + i % 4 * 4) << 8 * byte;
        }
      }
    }
  }

 private:
  int row_bytes_, alignment_;
};

// Bytes 2 i and 2 i + 1 of a word as float16, which holds them exactly.
template <Storage kStorage>
__device__ uint32_t AsFloat16(distances::StoredAs<kStorage> as, uint32_t word, int i) {
  const uint32_t to_low_bytes = i == 0 ? 0x4140 : 0x4342;
  const auto fma = [](uint32_t pair, float factor, float term) {
    return BitCast<uint32_t>(
        __hfma2(BitCast<__half2>(pair), __float2half2_rn(factor), __float2half2_rn(term)));
  };
  if constexpr (kStorage == Storage::kFloat8E5M2) {
    return __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
  } else if constexpr (kStorage == Storage::kFloat8E4M3) {
    return fma(as.E4M3AsFloat16(__byte_perm(word, 0, to_low_bytes)), 256, 0);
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

// A warp's products of 32 rows with kWidth queries. T is what the tensor cores multiply.
template <class T, int kStoredBytes, int kWidth>
class WarpTile {
 public:
  static constexpr int kOctets = kWidth / kOctet, kKept = kWidth / kWarp;

  __device__ WarpTile(const Streaming& pass, const Words* queries, int64_t group, int first_member)
      : pass_(pass), first_member_(first_member) {
    const StoredRows& data = pass.job.data;
    const char* rows[kOwned];
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const int32_t row = pass.row(group, member(r));
      is_active_[r] = pass.is_active(row);
      rows[r] = data[is_active_[r] ? row : 0].bytes;
    }
    // With few queries a step is short, so the loads run further ahead.
    constexpr int kAhead = kWidth < StreamingPlan::kMaxWidth ? 2 : 1;
    const StepReader reader(data);
    const int bytes = data.row_bytes(), lane_offset = Lane() % kQuad * sizeof(Words);
    Words ahead[kAhead][kOwned];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) reader.Read(rows, lane_offset + i * kStepBytes, ahead[i]);
    queries += Lane();
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += kAhead * kStepBytes) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (i > 0 && offset + i * kStepBytes >= bytes) break;
        Words chunks[2 / kStoredBytes][kOwned];
        Unpack(ahead[i], chunks);
        reader.Read(rows, lane_offset + offset + (i + kAhead) * kStepBytes, ahead[i]);
#pragma unroll
        for (const auto& chunk : chunks) Multiply(chunk, queries), queries += kOctets * kWarp;
      }
    }
  }

  // Adds the bounds to those that the lane keeps, which are of the queries KeptQuery(i).
  __device__ void Bound(const Bounds::QueryTerms* query_terms, TwoLowest (&kept)[kKept]) const {
    Bounds::RowTerms rows[kOwned];
#pragma unroll
    for (int r = 0; r < kOwned; ++r) {
      const uint32_t bits =
          GroupReduce(bits_[r], kQuad, [](uint32_t a, uint32_t b) { return a | b; });
      rows[r] =
          pass_.bounds.OfRow(GroupSum(squares_[r], kQuad), (bits & 0x7fff7fff) == 0, is_active_[r]);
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
          return Bounds::Low(products_[r / 2][octet][r % 2 * 2 + c % 2], rows[r], query, member(r));
        };
        columns[c] = {fminf(low(0), low(1)), fmaxf(low(0), low(1))};
        columns[c].Add(low(2)), columns[c].Add(low(3));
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

  __device__ void Unpack(const Words (&step)[kOwned],
                         Words (&chunks)[2 / kStoredBytes][kOwned]) const {
    if constexpr (kStoredBytes == 2) {
#pragma unroll
      for (int r = 0; r < kOwned; ++r) chunks[0][r] = step[r];
    } else {
      distances::WithStorage(pass_.job.data.storage, [&](auto as) {
        if constexpr (BytesOf(as.kValue) == 1) {
#pragma unroll
          for (int i = 0; i < 8 * kOwned; ++i) {
            chunks[i / 4 % 2][i / 8].at[i % 4] = AsFloat16(as, step[i / 8].at[i % 8 / 2], i % 2);
          }
        } else {
          __builtin_unreachable();
        }
      });
    }
  }

  __device__ void Multiply(const Words (&rows)[kOwned], const Words* queries) {
#pragma unroll
    for (int i = 0; i < 4 * kOwned; ++i) {
      const uint32_t pair = rows[i / 4].at[i % 4];
      const float first = WidenFromPair<T>(pair, 0), second = WidenFromPair<T>(pair, 1);
      squares_[i / 4] = fmaf(first, first, fmaf(second, second, squares_[i / 4]));
      bits_[i / 4] |= pair;
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Words columns = queries[octet * kWarp];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Words &upper = rows[i % 2 * 2], &lower = rows[i % 2 * 2 + 1];
        const int word = i / 2 * 2;
        const uint32_t fragment[] = {upper.at[word], lower.at[word], upper.at[word + 1],
                                     lower.at[word + 1]};
        MultiplyAdd<T>(products_[i % 2][octet], fragment, columns.at + word);
      }
    }
  }

  const Streaming& pass_;
  const int first_member_;
  float products_[2][kOctets][4] = {}, squares_[kOwned] = {};
  uint32_t bits_[kOwned] = {};
  bool is_active_[kOwned];
};

constexpr int BlockWarps(int width) { return width == 32 ? 12 : 8; }

// Consecutive blocks take different tiles of queries and the same rows, which they share in L2.
// Queries that do not fit shared memory are read from the cache.
template <class T, int kStoredBytes, int kWidth, int kWarps = BlockWarps(kWidth)>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    BoundKernel(const __grid_constant__ Streaming pass, int tiles, bool fits_shared) {
  using Tile = WarpTile<T, kStoredBytes, kWidth>;
  __shared__ Bounds::QueryTerms query_terms[kWidth];
  const int first_query = blockIdx.x % tiles * kWidth, count = pass.job.queries.count;
  const int words = kWidth * pass.plan.depth / 8;
  const Words* queries =
      static_cast<const Words*>(pass.query_elements) + int64_t{words} * (blockIdx.x % tiles);
  if (kWidth > 32 || fits_shared) {
    for (int i = threadIdx.x; i < words; i += blockDim.x) {
      CopyAsync(SharedAddress(DynamicShared<Words>() + i), queries + i);
    }
    CommitCopies(), AwaitCopies<0>();
    queries = DynamicShared<Words>();
  }
  if (threadIdx.x < kWidth) query_terms[threadIdx.x] = pass.query_terms[first_query + threadIdx.x];
  __syncthreads();
  const int groups = pass.plan.groups, stride = gridDim.x / tiles * kWarps;
  for (int group = blockIdx.x / tiles * kWarps + threadIdx.x / kWarp; group < groups;
       group += stride) {
    TwoLowest kept[Tile::kKept];
#pragma unroll
    for (TwoLowest& two : kept) two = {Bounds::kExcluded, Bounds::kExcluded};
#pragma unroll 1
    for (int member = 0; member < pass.plan.group_rows; member += StreamingPlan::kTileRows) {
      Tile(pass, queries, group, member).Bound(query_terms, kept);
    }
#pragma unroll
    for (int i = 0; i < Tile::kKept; ++i) {
      const int64_t query = first_query + Tile::KeptQuery(i);
      if (query >= count) continue;
      pass.lowest[query * groups + group] = kept[i].first;
      pass.second[int64_t{group} * count + query] = kept[i].second;
    }
  }
}

template <int kWidth>
auto KernelFor(Storage storage) {
  return storage == Storage::kBFloat16  ? BoundKernel<Bf16, 2, kWidth>
         : storage == Storage::kFloat16 ? BoundKernel<Fp16, 2, kWidth>
                                        : BoundKernel<Fp16, 1, kWidth>;
}

}  // namespace

void BoundGroups(const Gpu& gpu, const Streaming& pass) {
  const int count = pass.job.queries.count, depth = pass.plan.depth;
  const Storage storage = pass.job.data.storage;
  const auto fits = [&](int width) {
    return width * (2 * depth + sizeof(Bounds::QueryTerms)) + 1024 <=
           size_t(DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  };
  int width = StreamingPlan::kMaxWidth;
  while (width > 32 && (count <= width / 2 || !fits(width))) width /= 2;
  const int tiles = CeilDiv(count, width);
  Launch(gpu, {tiles * width / 4, 4 * kWarp}, QueriesKernel, pass,
         QueryLayout{width, depth, BytesOf(storage)});
  // The blocks of a wave last equally long, so the last wave should be nearly full.
  const int processors = Multiprocessors(), warps = BlockWarps(width);
  int waves = 1;
  while (waves < 8 && waves * processors % tiles * 16 > waves * processors) ++waves;
  const int64_t splits =
      Clamp<int64_t>(waves * processors / tiles, 1, CeilDiv(pass.plan.groups, warps));
  Launch(gpu, {tiles * splits, warps * kWarp, fits(width) ? width * depth * 2 : 0},
         (width == 32   ? KernelFor<32>
          : width == 64 ? KernelFor<64>
                        : KernelFor<128>)(storage),
         pass, tiles, fits(width));
}

}  // namespace jaxops::knn
