// Selects the GPU kernels for a problem, and runs the preprocessing that they need.
#include <optional>

#include "common/gpu/architecture.cuh"
#include "ops/attention/attention.h"
#include "ops/attention/cached.h"
#include "ops/attention/decode/decode.h"
#include "ops/attention/prefill/backward_query.cuh"
#include "ops/attention/prefill/single_pass.cuh"

namespace jaxops::attention {
namespace {

// A persistent block runs its tiles one after another, which is slower when each has only a single
// short step.
bool IsManyAndShort(const Problem& problem) {
  constexpr int kManyTiles = 1024;
  const int64_t heads = int64_t{problem.rows} * problem.query.heads;
  return problem.keys <= kShortSequence &&
         heads * CeilDiv(problem.query.tokens, kShortSequence) >= kManyTiles;
}

bool UsesHopperKernels(const Gpu& gpu, const Problem& problem) {
  return UsesHopper(gpu) && !IsManyAndShort(problem) && BytesOf(problem.query.type) == 2 &&
         problem.query.is_aligned() && problem.has_aligned_keys();
}

// One warp lists the tiles of all rows in order.
__global__ void ListPackedTilesKernel(const __grid_constant__ Problem problem, PackedTiles list,
                                      int tile) {
  int total = 0;
  for (int row = Lane(); row - Lane() < problem.rows; row += kWarp) {
    const int tiles = row < problem.rows ? (problem.QueryCount(row) + tile - 1) / tile : 0;
    const int end = total + WarpPrefixSum(tiles);
    for (int i = 0; i < tiles; ++i) list.firsts[end - tiles + i] = {row, i * tile};
    total = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  if (Lane() == 0) *list.count = total;
}

// A sink has no value, so its dP is 0. This runs once the deltas are corrected.
struct ComputeSinkGradients {
  AttentionPass pass;
  Gradients gradients;
  QueryNumbering numbering;
  float* d_sinks;

  __device__ void operator()(int64_t index) const {
    const BackwardQuery query = numbering.At(gradients, index);
    const bool has_sink = query.token < pass.problem.QueryCount(query.row) &&
                          SinkOf(pass.problem, query.row, query.head) != -Infinity();
    d_sinks[index] = !has_sink            ? 0
                     : query.sees_a_key() ? -query.SinkWeight(pass) * query.stats().delta
                                          : query.d_log_sum_exp();
  }
};

// A query that sees no key may have any cotangent. For example, the gradient of the norm of its
// zero output is NaN. The kernels therefore read a copy of d_out that has zeros for such queries.
struct CopyCotangents {
  Gradients gradients;
  QueryNumbering numbering;
  Heads d_out;

  __device__ void operator()(int64_t index, GpuThreadGroup group) const {
    const BackwardQuery query = numbering.At(gradients, index);
    const auto copy = [&]<class Unit>(Unit) {
      for (int i = group.rank(); i < d_out.head_bytes() / sizeof(Unit); i += group.kSize)
        query.In<Unit>(gradients.d_out)[i] = query.sees_a_key() ? query.In<Unit>(d_out)[i] : Unit{};
    };
    d_out.is_aligned() ? copy(uint4{}) : copy(uint16_t{});
  }
};

// Whether a query that is within its row's length might see no key.
bool QueryMaySeeNothing(const Problem& problem) {
  return problem.bias.present() || problem.mask.present() || problem.query_segments.present() ||
         problem.key_lengths.present() || problem.query_offset.present() ||
         problem.window.present() || problem.left < problem.query.tokens - problem.keys;
}

// docs/internals/attention.md gives the reasons for these limits.
bool SuitsSinglePass(const Problem& problem) {
  constexpr int kMinQueries = 256, kMinKeys = 1024, kMinTiles = 192, kMinSteps = 16;
  const int dims = MaxHeadDims(problem);
  const bool has_kernel = BytesOf(problem.query.type) == 2 && QuerySums::kDims / 2 < dims &&
                          dims <= QuerySums::kDims && problem.softcap == 0;
  const bool sees_first_keys = problem.left == kNoWindow && !problem.window.present() &&
                               !problem.mask.present() && !problem.query_segments.present();
  const bool is_long = problem.query.tokens >= kMinQueries && problem.keys >= kMinKeys &&
                       StepsPerKeyTile(problem, QuerySums::kQueries) >= kMinSteps;
  const int64_t tiles =
      int64_t{problem.rows} * problem.key.heads * CeilDiv(problem.keys, QuerySums::kKeys);
  return has_kernel && sees_first_keys && is_long && tiles >= kMinTiles;
}

// Lays out the scratch memory. Given an empty arena, it only measures the size.
struct BackwardPlan {
  AttentionPass pass;
  Gradients gradients;
  std::optional<QuerySums> query_sums;  // For the single pass.

  BackwardPlan(const AttentionBackward& op, Arena& scratch)
      : pass(op.inputs.Describe(op.d_query.batch), true, scratch),
        gradients{HeadsOf(op.out),
                  HeadsOf(op.normalizers),
                  HeadsOf(op.d_log_sum_exp),
                  HeadsOf(op.d_out),
                  HeadsOf(op.d_query),
                  HeadsOf(op.d_key),
                  HeadsOf(op.d_value),
                  scratch.take<BackwardStats>(op.d_query.batch * op.d_query.size(0, 3))} {
    if (SuitsSinglePass(pass.problem)) query_sums.emplace(pass.problem, scratch);
    if (!QueryMaySeeNothing(pass.problem)) return;
    Heads& copy = gradients.d_out;
    copy.rows = pass.problem.rows;
    copy.data = scratch.take<char>(int64_t{copy.rows} * copy.tokens * copy.slot_bytes());
  }
};

}  // namespace

int MaxSharedBytes(const Gpu& gpu) {
  return gpu.acts_as_oldest ? 99 << 10 : DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

void PackedTiles::List(const Gpu& gpu, const Problem& problem, int tile) const {
  Launch(gpu, {1, kWarp}, ListPackedTilesKernel, problem, *this, tile);
}

int64_t ForwardScratchBytes(const Gpu&, const Problem& problem) {
  Arena scratch;
  const int64_t for_splits = UsesSplitKv(problem, scratch) ? SplitKvScratchBytes(problem) : 0;
  if (for_splits > 0 && !problem.is_packed()) return for_splits;
  AttentionPass(problem, false, scratch);
  return Max(scratch.used(), for_splits);
}

void Forward(const Gpu& gpu, const Problem& problem, const ForwardResults& results, Arena scratch) {
  if (problem.cache_use == CacheUse::kNone && UsesSplitKv(problem, scratch))
    return SplitKvDecode(gpu, problem, results, scratch);
  if (problem.query_counts.begin > problem.query.tokens) return;
  const AttentionPass pass(problem, false, scratch);
  pass.block_mask.Fill(gpu, problem);
  UsesHopperKernels(gpu, problem) && HasHopperForward(problem)
      ? HopperForward(gpu, pass, results)
      : PortableForward(gpu, pass, results);
}

void AttendToCache(const Gpu& gpu, const Problem& problem, const ForwardResults& results,
                   Arena scratch) {
  if (UsesShortDecode(gpu, problem, results)) return ShortDecode(gpu, problem, results.out);
  if (!UsesSplitKv(problem, scratch)) return Prefill(gpu, problem, results, scratch);
  if (problem.is_packed()) {
    // This must come first, since it clears the results of the rows that it leaves out.
    Problem long_rows = problem;
    long_rows.query_counts.begin = kMaxDecodeTokens + 1;
    Prefill(gpu, long_rows, results, scratch);
  }
  SplitKvDecode(gpu, problem, results, scratch);
}

int64_t AttentionBackward::ScratchBytes(const Gpu&) const {
  Arena scratch;
  const BackwardPlan plan(*this, scratch);
  return scratch.used() +
         (d_bias.present ? BiasGradientScratchBytes(PairwiseArrayOf(d_bias), plan.pass.problem)
                         : 0);
}

void AttentionBackward::Run(const Gpu& gpu, Arena scratch) const {
  const BackwardPlan plan(*this, scratch);
  const Problem& problem = plan.pass.problem;
  plan.pass.block_mask.Fill(gpu, problem);
  const QueryNumbering numbering(problem);
  const int64_t count = d_query.total() / problem.query.dims;
  if (QueryMaySeeNothing(problem))
    ForEachWithGroup(gpu, count, CopyCotangents{plan.gradients, numbering, HeadsOf(d_out)});
  const bool uses_hopper = UsesHopperKernels(gpu, problem) && plan.gradients.d_out.is_aligned();
  if (uses_hopper && plan.query_sums) {
    SinglePassBackward(gpu, plan.pass, plan.gradients, *plan.query_sums);
  } else if (uses_hopper) {
    // The query gradient runs first, because it computes the statistics that the others read.
    HopperQueryGradient(gpu, plan.pass, plan.gradients);
    HopperKeyValueGradient(gpu, plan.pass, plan.gradients);
  } else {
    PortableQueryGradient(gpu, plan.pass, plan.gradients);
    PortableKeyValueGradient(gpu, plan.pass, plan.gradients);
  }
  if (d_sinks.present)
    ForEach(gpu, count,
            ComputeSinkGradients{plan.pass, plan.gradients, numbering, d_sinks.as<float>()});
  if (d_bias.present)
    BiasGradient(gpu, plan.pass, plan.gradients, PairwiseArrayOf(d_bias), scratch);
}

}  // namespace jaxops::attention
