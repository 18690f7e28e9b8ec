// The megakernel's decode attention over a KV cache, by split-KV (FlashDecoding). It takes two ops:
// a Split op attends to splits of the keys, and a Merge op combines the partial results.
//
// The query is (kRows, tokens, heads, kKeyDims). The cache holds kCapacity tokens for each row, in
// kKeyHeads heads.
//
// The ShortDecode pair is the fast path for the calls that short_decode.cuh supports, with one new
// half-precision token in each row. The Decode pair handles all other calls.
#pragma once

#include "fuse/mailbox.cuh"
#include "ops/attention/decode/merge.cuh"
#include "ops/attention/decode/short_decode.cuh"
#include "ops/attention/decode/split.cuh"
#include "ops/transformer/parameter.cuh"

namespace jaxops::fuse {

// A tile is one split of the keys, for one KV head of one row.
template <class Spec>
struct ShortDecodeSplit {
  using T = typename Spec::T;
  using Results = attention::PartialResults<Spec::kSplits, Spec::kDims>;
  using Attention = attention::ShortDecodeWarp<T, Spec::kDims, Spec::kIsMasked>;
  using WarpResults = attention::PartialResults<kWorkerWarps, Spec::kDims>;

  // The Python planner allocates memory from these sizes.
  static_assert(sizeof(Results) == Spec::kResultsBytes);
  static_assert(sizeof(WarpResults) == Spec::kWarpResultsBytes);

  static constexpr int kWarpsPerHead = kWorkerWarps * Spec::kSplits;
  // If all of a warp's keys and values fit in registers, it loads them while it waits for the
  // query. Otherwise it preloads none.
  static constexpr int kSteps = CeilDiv(Spec::kLeft + 1, kWarpsPerHead* Attention::Job::kStepKeys);
  static constexpr int kPreloadedSteps = kSteps * Spec::kDims <= 128 ? kSteps : 0;

  struct Prepared {
    Attention attention;
    typename Attention::Tokens preloaded[Max(kPreloadedSteps, 1)];
  };

  const T *query, *new_key, *new_value;
  T *keys, *values;
  const int32_t *lengths, *new_lengths;
  const float* score_overrides;
  Results* results;  // One for each query head of each row.

  // An earlier step may not have written the lengths yet. This then prefetches the wrong keys,
  // which is harmless.
  __device__ void PrefetchInputs() const {
    constexpr int kMaxKeys =
        kMaxPrefetchBytes / (Spec::kRows * (kKeySlot + kValueSlot) * sizeof(T));
    for (int row = 0; row < Spec::kRows; ++row) {
      const int end = Spec::kIsMasked
                          ? Spec::kCapacity
                          : Clamp(__ldcg(lengths + Spec::Lengths::Offset(row)), 0, Spec::kCapacity);
      const int begin = Max(end - Spec::kLeft - Spec::kIsMasked, 0),
                count = Min(end - begin, kMaxKeys);
      const int64_t slot = int64_t{row} * Spec::kCapacity + begin;
      PrefetchRange(keys + slot * kKeySlot, count * kKeySlot * sizeof(T));
      PrefetchRange(values + slot * kValueSlot, count * kValueSlot * sizeof(T));
    }
  }

  __device__ Prepared Prepare(const Tile& tile) const {
    const int head = tile.index / Spec::kSplits, row = head / Spec::kKeyHeads;
    // The job describes this row alone, because the rows may have any stride.
    const attention::ShortDecoding<T> job{
        .query = query + Spec::Query::Offset(row),
        .new_key = new_key + Spec::NewKey::Offset(row),
        .new_value = new_value + Spec::NewValue::Offset(row),
        .keys = keys + int64_t{row} * Spec::kCapacity * kKeySlot,
        .values = values + int64_t{row} * Spec::kCapacity * kValueSlot,
        .lengths = lengths + Spec::Lengths::Offset(row),
        .new_lengths = new_lengths ? new_lengths + Spec::NewLengths::Offset(row) : nullptr,
        .capacity = Spec::kCapacity,
        .key_heads = Spec::kKeyHeads,
        .group = Spec::kGroup,
        .key_dims = Spec::kKeyDims,
        .value_dims = Spec::kValueDims,
        .left = Spec::kLeft,
        .softmax_scale_log2 = Spec::kSoftmaxScaleLog2,
        .score_overrides =
            Spec::kIsMasked ? score_overrides + Spec::ScoreOverrides::Offset(row) : nullptr};
    Prepared prepared{{job, 0, head % Spec::kKeyHeads}};
    prepared.attention.template LoadAhead<kPreloadedSteps>(WarpInHead(tile), kWarpsPerHead,
                                                           prepared.preloaded);
    return prepared;
  }

  __device__ void Run(const Tile& tile, Prepared& prepared) const {
    const int split = tile.index % Spec::kSplits, head = tile.index / Spec::kSplits;
    auto* warp_results = reinterpret_cast<WarpResults*>(tile.shared);
    prepared.attention.template Run<kPreloadedSteps>(WarpInHead(tile), kWarpsPerHead, warp_results,
                                                     Warp(), prepared.preloaded);
    // This must precede the message, after which the new token's memory may be reused.
    if (kPreloadedSteps > 0 && split == 0 && Warp() == kWorkerWarps - 1)
      prepared.attention.StoreNew();
    SyncBlock();
    for (int i = threadIdx.x; i < Spec::kGroup * Spec::kDims; i += kWorkers) {
      const int query_in_group = i / Spec::kDims, dim = i % Spec::kDims;
      const auto merged = attention::MergedResult::Of<kWorkerWarps>(
          warp_results[query_in_group], 0, kWorkerWarps, dim, Spec::kSoftmaxScaleLog2);
      Results& to = results[head * Spec::kGroup + query_in_group];
      StoreOrPost<Spec::kSends>(&to.sums[split][dim], merged.sum);
      if (dim == 0) StoreOrPost<Spec::kSends>(&to.stats[split], merged.stats);
    }
  }

 private:
  // Any more would be evicted from the L2 cache before it is read.
  static constexpr int kMaxPrefetchBytes = 8 << 20;
  static constexpr int64_t kKeySlot = Spec::kKeyHeads * Spec::kKeyDims,
                           kValueSlot = Spec::kKeyHeads * Spec::kValueDims;

  __device__ static int WarpInHead(const Tile& tile) {
    return Warp() * Spec::kSplits + tile.index % Spec::kSplits;
  }
};

// Polls its mailbox directly, without a Receive op, because all splits would not fit in shared
// memory.
template <class Spec>
struct ShortDecodeMerge {
  using T = typename Spec::T;
  using Results = attention::PartialResults<Spec::kSplits, Spec::kDims>;
  static constexpr bool kPolls = Spec::kPolls;

  const Results* results;
  T* out;

  __device__ void PrefetchInputs() const {
    if (kPolls) PrefetchRange(results, Spec::kQueries * sizeof(Results));
  }

  __device__ void Run(const Tile& tile) const {
    tile.ForEachItem(Spec::kQueries * Spec::kValueDims / kSize, [&](unsigned i) {
      const ThreadResults partials =
          Load(results[i * kSize / Spec::kValueDims], i * kSize % Spec::kValueDims);
      StoreOrPost<Spec::kSends>(out + i * kSize, Pack<T, kSize>::Of([&](int j) {
                                  return attention::MergedResult::Of<Spec::kSplits>(
                                             partials, 0, Spec::kSplits, j, Spec::kSoftmaxScaleLog2)
                                      .result();
                                }));
    });
    __syncwarp();
  }

 private:
  static constexpr int kSize = Spec::kPack;
  using ThreadResults = attention::PartialResults<Spec::kSplits, kSize>;
  using Sums = Vector<float, kSize>;

  // Loads kSize dimensions of every split into registers, with vector loads.
  __device__ static ThreadResults Load(const Results& from, int dim) {
    PollResult<Sums> sums[Spec::kSplits];
    PollResult<attention::SoftmaxStats> stats[Spec::kSplits];
    for (bool is_waiting = kPolls; is_waiting;) {
      is_waiting = false;
      bool is_missing[Spec::kSplits];
#pragma unroll
      for (int i = 0; i < Spec::kSplits; ++i) {
        is_waiting |= is_missing[i] = !sums[i].has_arrived() | !stats[i].has_arrived();
      }
      if (!is_waiting) break;
#pragma unroll
      for (int i = 0; i < Spec::kSplits; ++i) {
        if (is_missing[i]) stats[i].Poll(from.stats + i), sums[i].Poll(from.sums[i] + dim);
      }
    }
    ThreadResults partials;
#pragma unroll
    for (int i = 0; i < Spec::kSplits; ++i) {
      const Sums loaded =
          kPolls ? sums[i].value() : *reinterpret_cast<const Sums*>(from.sums[i] + dim);
      partials.stats[i] = kPolls ? stats[i].value() : from.stats[i];
      for (int j = 0; j < kSize; ++j) partials.sums[i][j] = loaded.at[j];
    }
    return partials;
  }
};

// The operands of DecodeSplit and DecodeMerge, which are all contiguous.
template <class Spec>
struct DecodeOperands {
  char *query, *new_key, *new_value, *keys, *values;
  float *new_key_scales, *new_value_scales, *key_scales, *value_scales;
  const int32_t *lengths, *page_table, *new_lengths, *window;
  char* sinks;
  float* partials;

  static constexpr auto kByteType = static_cast<ByteType>(Spec::kByteType);
  static constexpr bool kHasBytes = kByteType != ByteType::kNone;

  __device__ attention::Decoding Job() const {
    const auto stored = [](char* data, float* scales, int rows, int tokens, int dims) {
      return attention::Heads{
          data,  kTypeOf<typename Spec::Stored>, rows, tokens, Spec::kKeyHeads, dims, kByteType,
          scales};
    };
    const auto integers = [](const int32_t* data, int width) {
      return attention::RowIntegers{data, data ? Spec::kRows : 0, width};
    };
    attention::Problem problem{};
    problem.rows = problem.rows_per_element = Spec::kRows;
    problem.query = {
        query, kTypeOf<typename Spec::T>, Spec::kRows, Spec::kTokens, Spec::kHeads, Spec::kKeyDims};
    problem.new_key = stored(new_key, new_key_scales, Spec::kRows, Spec::kTokens, Spec::kKeyDims);
    problem.new_value =
        stored(new_value, new_value_scales, Spec::kRows, Spec::kTokens, Spec::kValueDims);
    problem.key = stored(keys, key_scales, Spec::kPools, Spec::kPoolTokens, Spec::kKeyDims);
    problem.value = stored(values, value_scales, Spec::kPools, Spec::kPoolTokens, Spec::kValueDims);
    problem.sinks = {sinks, kTypeOf<typename Spec::Sink>, 1, 1, Spec::kHeads, 1};
    problem.window = {window, window != nullptr, 2};
    problem.capacity = Spec::kCapacity;
    problem.keys = Spec::kCapacity + Spec::kRolls * Spec::kTokens;
    problem.pages = {integers(page_table, Spec::kCapacity / Spec::kPoolTokens), Spec::kPoolTokens,
                     Spec::kPools};
    problem.query_lengths = integers(new_lengths, 1), problem.query_offset = integers(lengths, 1);
    problem.cache_use = Spec::kRolls ? attention::CacheUse::kRolls : attention::CacheUse::kAppends;
    problem.left = Spec::kLeft;
    problem.scale = Spec::kScale, problem.softcap = Spec::kSoftcap;
    // The Python planner sizes `partials` and counts the tasks with these.
    static_assert(sizeof(attention::SoftmaxStats) ==
                  attention::kSoftmaxStatsFloats * sizeof(float));
    static_assert(kFragmentRows == attention::kDecodeQueryTile);
    static_assert(Spec::kSumDims % attention::Decoding::kMergeDims == 0);
    constexpr int64_t kPartials = int64_t{Spec::kSplits} * Spec::kTokens * Spec::kHeads;
    return {
        .problem = problem,
        .scoring = attention::Scoring(problem),
        .kv_is_aligned = problem.has_aligned_keys(),
        .tokens = Spec::kTokens,
        .block = {},
        .tile_groups = CeilDiv(Spec::kTokens * Spec::kHeads / Spec::kKeyHeads, kFragmentRows),
        .row_block_splits = Spec::kSplits,
        .sum_dims = Spec::kSumDims,
        .merge_lanes = Min(8, Spec::kSumDims / attention::Decoding::kMergeDims),
        .stats = reinterpret_cast<attention::SoftmaxStats*>(partials + kPartials * Spec::kSumDims),
        .sums = partials};
  }
};

// Only the first Spec::kWarps warps work, because shared memory has no room for more.
template <class Spec>
struct DecodeSplit : DecodeOperands<Spec> {
  __device__ void Run(const Tile& tile) const {
    using T = typename Spec::T;
    using Attention = typename Conditional<
        DecodeOperands<Spec>::kHasBytes,
        attention::SplitAttention<attention::ByteOperand<T>, Byte, Spec::kDims>,
        attention::SplitAttention<T, typename Spec::Stored, Spec::kDims>>::Type;
    static_assert(Attention::SharedBytes() == Spec::kWarpBytes);
    const attention::Decoding job = this->Job();
    if (Warp() >= Spec::kWarps) return;
    for (int task = Warp() * tile.count + tile.index; task < job.split_tasks();
         task += Spec::kWarps * tile.count) {
      Attention(job, task, tile.shared + Warp() * Spec::kWarpBytes).Run();
      AwaitCopies<0>();
      __syncwarp();
    }
  }
};

template <class Spec>
struct DecodeMerge : DecodeOperands<Spec> {
  char* out;

  __device__ void Run(const Tile& tile) const {
    const attention::Decoding job = this->Job();
    const attention::Heads heads{
        out, kTypeOf<typename Spec::T>, Spec::kRows, Spec::kTokens, Spec::kHeads, Spec::kValueDims};
    tile.ForEachItem<kWarp>(job.merge_tasks(), [&](int task) {
      attention::SplitMerge<typename Spec::T>(job, task).Run({heads, nullptr, nullptr});
    });
  }
};

}  // namespace jaxops::fuse
