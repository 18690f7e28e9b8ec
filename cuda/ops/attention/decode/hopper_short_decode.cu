// Runs short_decode.cuh in a single launch. Each KV head of each row gets a thread block cluster,
// with one block per split of the keys. Each block merges the results of its warps, and sends those
// for query i through distributed shared memory to block i % splits, which merges the splits.
#include <bit>

#include "common/divider.h"
#include "common/gpu/architecture.cuh"
#include "common/gpu/hopper.cuh"
#include "ops/attention/decode/decode.h"
#include "ops/attention/decode/short_decode.cuh"
#include "ops/attention/prefill/passes.cuh"

namespace jaxops::attention {
namespace {

using Limits = ShortDecoding<Bf16>;
constexpr int kMaxSplits = 8, kMaxBlocks = 128;

// As many warps as an SM has registers for.
JAXOPS_HD constexpr int Warps(int dims) { return 1024 / dims; }

template <class T, int kDims>
__global__ void __launch_bounds__(Warps(kDims) * kWarp, 1)
    ShortDecodeKernel(const __grid_constant__ ShortDecoding<T> job, T* out, int split_bits,
                      SmallDivider by_heads) {
  constexpr int kWarps = Warps(kDims), kQueriesAtOnce = kWarps * kWarp / kDims;
  static_assert(Limits::kMaxGroup == kMaxSplits);
  __shared__ PartialResults<kWarps, kDims> warp_results[Limits::kMaxGroup];
  // For the queries that this block merges.
  __shared__ PartialResults<kMaxSplits, kDims> split_results;
  __shared__ Barrier received;
  const int splits = 1 << split_bits, split = blockIdx.x & (splits - 1), warp = threadIdx.x / kWarp;
  const int head = blockIdx.x >> split_bits, row = by_heads.Quotient(head);
  const ShortDecodeWarp<T, kDims> attention(job, row, head - row * job.key_heads);
  // The last warp is the likeliest to have no keys.
  if (threadIdx.x == blockDim.x - 1) {
    const int queries = (job.group + splits - 1 - split) >> split_bits;
    received.Init(1);
    received.ArriveAndExpect(queries * splits * (kDims * sizeof(float) + sizeof(SoftmaxStats)));
  }
  ClusterArrive();
  attention.Run(warp * splits + split, kWarps * splits, warp_results, warp);
  __syncthreads();
  ClusterWait();

  const int dim = threadIdx.x % kDims;
  const auto finish = [&](int group_head, const MergedResult& merged) {
    if (dim >= job.value_dims) return;
    out[(head * job.group + group_head) * job.value_dims + dim] = RoundTo<T>(merged.result());
  };
  for (int group_head = threadIdx.x / kDims; group_head < job.group; group_head += kQueriesAtOnce) {
    const MergedResult merged =
        MergedResult::Of<kWarps>(warp_results[group_head], 0, kWarps, dim, job.softmax_scale_log2);
    if (splits == 1) {
      finish(group_head, merged);
      continue;
    }
    const int target_block = group_head & (splits - 1), index = group_head - target_block + split;
    SendTo(target_block, split_results.sums[index][dim], merged.sum, received);
    if (dim == 0)
      SendTo(target_block, split_results.stats[index].row_max, merged.stats.row_max, received);
    if (dim == 1) SendTo(target_block, split_results.stats[index].sum, merged.stats.sum, received);
  }
  if (splits == 1) return;
  for (int first = threadIdx.x / kDims * splits; first + split < job.group;
       first += kQueriesAtOnce * splits) {
    received.AwaitFromCluster(0);
    finish(first + split,
           MergedResult::Of<kMaxSplits>(split_results, first, splits, dim, job.softmax_scale_log2));
  }
}

int64_t KeyHeads(const Problem& problem) { return int64_t{problem.rows} * problem.key.heads; }
int SeenKeys(const Problem& problem) { return Min(problem.left + 1, problem.keys); }

// Returns a power of two: as many splits as run in one wave and still have keys for a quarter of
// their warps.
int Splits(const Problem& problem) {
  const unsigned room = Clamp<int64_t>(kMaxBlocks / KeyHeads(problem), 1, kMaxSplits);
  return Min(std::bit_floor(room),
             std::bit_ceil<unsigned>(CeilDiv(SeenKeys(problem), 4 * Limits::kStepKeys)));
}

bool IsSupported(const Heads& heads, int rows) {
  return heads.element_bytes() == 2 && heads.is_aligned() && heads.dims <= kMaxShortDecodeDims &&
         heads.rows == rows &&
         int64_t{rows} * heads.tokens * heads.slot_bytes() <= kLargest<int32_t>;
}

bool IsSupported(const RowIntegers& integers, int rows) {
  return !integers.present() || integers.rows == rows;
}

}  // namespace

// Larger problems go to split-KV, which keeps more loads in flight and balances a ragged batch.
bool UsesShortDecode(const Gpu& gpu, const Problem& problem, const ForwardResults& results) {
  constexpr int64_t kMaxElements = 16 << 20;
  const auto are_supported = [&](const auto&... operands) {
    return (IsSupported(operands, problem.rows) && ...);
  };
  const bool is_plain = problem.cache_use == CacheUse::kAppends && !problem.is_packed() &&
                        !problem.window.present() && !problem.new_mask.present() &&
                        !problem.sinks.data && !results.log_sum_exp;
  return is_plain && problem.query.tokens == 1 && problem.group() <= Limits::kMaxGroup &&
         !problem.pages.table.present() && !Scoring(problem).has_score_mod &&
         are_supported(problem.query, problem.key, problem.value, problem.new_key,
                       problem.new_value, problem.query_offset, problem.query_lengths) &&
         KeyHeads(problem) <= kMaxBlocks &&
         KeyHeads(problem) * SeenKeys(problem) * (problem.key.dims + problem.value.dims) <=
             kMaxElements &&
         UsesHopper(gpu);
}

void ShortDecode(const Gpu& gpu, const Problem& problem, const Heads& out) {
  const int splits = Splits(problem), dims = MaxHeadDims(problem) <= 64 ? 64 : kMaxShortDecodeDims;
  WithHalf(problem.query.type, [&]<class T>(T) {
    const auto data = [](const Heads& heads) { return reinterpret_cast<T*>(heads.data); };
    const ShortDecoding<T> job{.query = data(problem.query),
                               .new_key = data(problem.new_key),
                               .new_value = data(problem.new_value),
                               .keys = data(problem.key),
                               .values = data(problem.value),
                               .lengths = problem.query_offset.data,
                               .new_lengths = problem.query_lengths.data,
                               .capacity = problem.keys,
                               .key_heads = problem.key.heads,
                               .group = problem.group(),
                               .key_dims = problem.key.dims,
                               .value_dims = problem.value.dims,
                               .left = SeenKeys(problem) - 1,
                               .softmax_scale_log2 = Scoring(problem).softmax_scale_log2};
    const Grid grid{
        .blocks = KeyHeads(problem) * splits, .threads = Warps(dims) * kWarp, .cluster = splits};
    Launch(gpu, grid,
           dims == 64 ? ShortDecodeKernel<T, 64> : ShortDecodeKernel<T, kMaxShortDecodeDims>, job,
           data(out), std::countr_zero<unsigned>(splits), SmallDivider(problem.key.heads));
  });
}

}  // namespace jaxops::attention
