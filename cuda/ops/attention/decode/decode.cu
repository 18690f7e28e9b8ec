// Launches split-KV decoding (see plan.cuh). The first kernel has a block for each task.
// The merge kernel starts early, and appends the new tokens while it waits for the splits, or
// after that if the cache rolls.
#include <bit>

#include "common/gpu/architecture.cuh"
#include "ops/attention/decode/decode.h"
#include "ops/attention/decode/merge.cuh"
#include "ops/attention/decode/split.cuh"
#include "ops/attention/prefill/passes.cuh"

namespace jaxops::attention {
namespace {

constexpr int kMergeThreads = 128;

// This many warps per SM saturate the memory bandwidth, and those of 8-bit keys have longer steps.
constexpr int kWarps = 10, kByteWarps = 8;

template <class Attention, int kBlockWarps, int kBlocks>
__global__ __launch_bounds__(kBlockWarps* kWarp,
                             kBlocks) void DecodeSplitKernel(const __grid_constant__ Decoding job) {
  ReleaseNextKernel();
  Attention(job, blockIdx.x, AlignedShared()).Run();
}

template <class T>
__global__ __launch_bounds__(kMergeThreads) void DecodeMergeKernel(
    const __grid_constant__ Decoding job, const __grid_constant__ ForwardResults results) {
  const int64_t task = GlobalThread() / kWarp;
  if (task >= job.merge_tasks()) return;
  const SplitMerge<T> merge(job, task);
  AwaitPreviousKernel();
  merge.Run(results);
}

int Tokens(const Problem& problem) {
  return problem.is_packed() ? Min(problem.query.tokens, kMaxDecodeTokens) : problem.query.tokens;
}

int QueryTiles(const Problem& problem, int tokens) {
  return CeilDiv(int64_t{tokens} * problem.group(), kFragmentRows);
}

// Most packed rows that decode have one token.
int UsualQueryTiles(const Problem& problem) {
  return QueryTiles(problem, problem.is_packed() ? 1 : problem.query.tokens);
}

// Whether HopperWideSplits is the faster kernel, on a GPU that has it.
bool SuitsWgmma(const Problem& problem) {
  return HasWideHeads(problem) && problem.value.dims <= kMaxHopperValueDims &&
         BytesOf(problem.query.type) == 2 && !problem.key.has_bytes() &&
         UsualQueryTiles(problem) > 1;
}

// The largest block that is of use. The GPU's shared memory may allow only a smaller one.
WideBlock WantedBlock(const Problem& problem) {
  const int slices = CeilDiv(MaxHeadDims(problem), WideBlock::kSliceDims);
  const int tiles = UsualQueryTiles(problem);
  const int groups = slices == 1 ? tiles : CeilDiv(tiles, WideBlock::kMaxWarps / slices);
  return {slices, static_cast<int>(CeilDiv(tiles, groups)), WideBlock::kMaxStages};
}

int BlocksPerMultiprocessor(const Problem& problem) {
  const WideBlock block = WantedBlock(problem);
  if (SuitsWgmma(problem)) return 1;
  return Max((problem.key.has_bytes() ? kByteWarps : kWarps) / (block.slices * block.tiles), 1);
}

int SumDims(const Problem& problem) {
  const int dims = Max(problem.value.dims, Decoding::kMergeDims);
  return Min<int>(std::bit_ceil<unsigned>(dims), RoundUp(dims, WideBlock::kSliceDims));
}

// The scratch memory needed to give every row block one split.
int64_t SplitBytes(const Problem& problem) {
  const int64_t queries = CeilDiv(problem.rows, kWarp) * Tokens(problem) * problem.query.heads;
  return queries * (sizeof(SoftmaxStats) + SumDims(problem) * sizeof(float));
}

// A shard of a batch wants more splits per row, but it must fit in the scratch memory that was
// sized for the whole batch.
int64_t AffordableSplits(const Problem& problem, const Arena& scratch) {
  return scratch.left() / SplitBytes(problem);
}

int WantedSplits(const Problem& problem) {
  // Scratch memory is sized before the GPU is known, so this aims at one wave on the largest GPUs.
  constexpr int64_t kMultiprocessors = 128, kMaxRowSplits = 128, kLongRow = 512;
  const int rows = Min(problem.rows, kWarp);
  const int64_t keys = Min(problem.left + problem.right + Tokens(problem), problem.keys);
  const int64_t tile_groups =
      CeilDiv(UsualQueryTiles(problem), SuitsWgmma(problem) ? 4 : WantedBlock(problem).tiles);
  const int64_t tasks = CeilDiv(problem.rows, kWarp) * problem.key.heads * tile_groups;
  const int64_t full = kMultiprocessors * BlocksPerMultiprocessor(problem) / tasks;
  // Short splits cost more to start and to merge than they gain, once 64 KB per SM are in flight.
  constexpr int64_t kLongSplit = 512, kBytesInFlight = 64 << 10;
  const int64_t task_bytes = kDecodeStages * kDecodeStepKeys *
                             int64_t{problem.key.head_bytes() + problem.value.head_bytes()};
  const int64_t enough = kMultiprocessors * CeilDiv(kBytesInFlight, task_bytes) / tasks;
  const bool is_compute_bound =
      problem.key.has_bytes() || BytesOf(problem.query.type) > 2 || UsualQueryTiles(problem) > 1;
  const int64_t share = is_compute_bound ? full : Min(Max(rows * keys / kLongSplit, enough), full);
  const int64_t useful =
      rows * Min(CeilDiv(keys, Decoding::kMinSplitSteps * Decoding::kStepKeys), kMaxRowSplits);
  // Even a batch that fills the GPU needs spare splits, for a long row among short ones.
  return Max(Min(share, useful), keys > kLongRow ? 2 * rows : rows);
}

Decoding Plan(Problem problem, Arena scratch) {
  if (problem.is_packed()) problem.query_counts = {0, kMaxDecodeTokens + 1};
  const int row_block_splits =
                Min<int64_t>(WantedSplits(problem), AffordableSplits(problem, scratch)),
            sum_dims = SumDims(problem);
  // Use as few lanes per split as lets each lane load all its splits at once, but enough to read a
  // whole 32-byte sector.
  const int lane_groups = std::bit_ceil<unsigned>(
      CeilDiv(row_block_splits / Min(problem.rows, kWarp), Decoding::kMergeDepth));
  const int merge_lanes = Min(Max(kWarp / lane_groups, 2), sum_dims / Decoding::kMergeDims);
  Decoding job{problem,
               Scoring(problem),
               problem.has_aligned_keys(),
               Tokens(problem),
               WantedBlock(problem),
               QueryTiles(problem, Tokens(problem)),
               row_block_splits,
               sum_dims,
               merge_lanes,
               nullptr,
               nullptr};
  if (job.splits() * job.row_queries() * job.merge_slices() > kLargest<int32_t>) {
    throw std::length_error("too many queries");
  }
  const int64_t entries = job.splits() * job.row_queries();
  job.sums = reinterpret_cast<float*>(scratch.take<char>(row_block_splits * SplitBytes(problem)));
  job.stats = reinterpret_cast<SoftmaxStats*>(job.sums + entries * sum_dims);
  return job;
}

template <class T, class Stored>
void LaunchWide(const Gpu& gpu, Decoding job) {
  using Attention = SplitAttention<T, Stored, WideBlock::kSliceDims, true>;
  WideBlock& block = job.block;
  const auto exceeds = [&](int bytes) { return Attention::SharedBytes(block) > bytes; };
  const int max_bytes = MaxSharedBytes(gpu);
  while (block.stages > 2 && exceeds(max_bytes / BlocksPerMultiprocessor(job.problem)))
    --block.stages;
  while (block.tiles > 1 && exceeds(max_bytes)) --block.tiles;
  if (exceeds(max_bytes)) block.stages = 1;
  job.tile_groups = CeilDiv(job.tile_groups, block.tiles);
  Launch(gpu,
         {job.split_tasks(), block.slices * block.tiles * kWarp, Attention::SharedBytes(block)},
         DecodeSplitKernel<Attention, WideBlock::kMaxWarps, 1>, job);
}

template <class T, class Stored>
void LaunchSplits(const Gpu& gpu, const Decoding& job) {
  const auto launch = [&]<int kDims>() {
    using Attention = SplitAttention<T, Stored, kDims>;
    Launch(gpu, {job.split_tasks(), kWarp, Attention::SharedBytes()}, DecodeSplitKernel < Attention,
           1, Attention::kHasBytes ? kByteWarps : kWarps >, job);
  };
  if (job.block.slices > 1) return LaunchWide<T, Stored>(gpu, job);
  // A swizzled row has at least 128 bytes.
  if constexpr (sizeof(Stored) > 1) {
    if (MaxHeadDims(job.problem) <= 64) return launch.template operator()<64>();
  }
  launch.template operator()<WideBlock::kSliceDims>();
}

}  // namespace

// Split-KV reads the keys once for every 16 queries of a KV head. The tiled kernels read them once
// for up to 128 tokens, but cannot split a long row when there are too few heads to fill the GPU.
bool UsesSplitKv(const Problem& problem, const Arena& scratch) {
  if (problem.dropout.present() || AffordableSplits(problem, scratch) < Min(problem.rows, kWarp))
    return false;
  constexpr int kMaxTokensLongRow = 16, kEnoughHeads = 128, kLongRow = 32;
  const int tokens = Tokens(problem);
  const int64_t idle =
      Clamp<int64_t>(kEnoughHeads / (int64_t{problem.rows} * problem.query.heads), 1, 4);
  return tokens <= kMaxDecodeTokens ||
         (tokens <= idle * kMaxTokensLongRow && problem.keys >= kLongRow * tokens);
}

int64_t SplitKvScratchBytes(const Problem& problem) {
  return WantedSplits(problem) * SplitBytes(problem);
}

void SplitKvDecode(const Gpu& gpu, const Problem& problem, const ForwardResults& results,
                   Arena scratch) {
  const Decoding job = Plan(problem, scratch);
  WithFloat(problem.query.type, [&]<class T>(T) {
    if (UsesHopper(gpu) && SuitsWgmma(problem) && job.kv_is_aligned && problem.query.is_aligned()) {
      HopperWideSplits(gpu, job);
    } else if (problem.key.has_bytes()) {
      LaunchSplits<ByteOperand<T>, Byte>(gpu, job);
    } else if constexpr (kIsHalf<T>) {
      LaunchSplits<T, T>(gpu, job);
    } else {
      WithFloat(problem.key.type, [&]<class Stored>(Stored) { LaunchSplits<T, Stored>(gpu, job); });
    }
    const Grid grid{.blocks = CeilDiv(job.merge_tasks() * kWarp, kMergeThreads),
                    .threads = kMergeThreads,
                    .starts_early = true};
    Launch(gpu, grid, DecodeMergeKernel<T>, job, results);
  });
}

}  // namespace jaxops::attention
