// Selects the GPU kernels for a problem, and runs the preprocessing that they need.
#include "common/divider.h"
#include "common/gpu/architecture.cuh"
#include "ops/attention/attention.h"
#include "ops/attention/cached.h"
#include "ops/attention/decode/decode.h"
#include "ops/attention/prefill/passes.cuh"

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

template <class T>
__device__ float PartialDot(const Heads& a, const char* x, const Heads& b, const char* y,
                            GpuThreadGroup group) {
  constexpr int kCount = 16 / sizeof(T);
  using Packed = Vector<T, kCount>;
  float sum = 0;
  if (a.is_aligned() && b.is_aligned()) {
#pragma unroll 2
    for (int i = group.rank(); i < a.dims / kCount; i += group.kSize) {
      const Packed u = reinterpret_cast<const Packed*>(x)[i],
                   v = reinterpret_cast<const Packed*>(y)[i];
#pragma unroll
      for (int j = 0; j < kCount; ++j) sum += Widen(u.at[j]) * Widen(v.at[j]);
    }
    return sum;
  }
  for (int i = group.rank(); i < a.dims; i += group.kSize) {
    sum += Widen(reinterpret_cast<const T*>(x)[i]) * Widen(reinterpret_cast<const T*>(y)[i]);
  }
  return sum;
}

// What the steps before and after the backward kernels read of one query.
struct BackwardQueries {
  Problem problem;
  Scoring scoring;
  Gradients gradients;
  Heads d_log_sum_exp;
  Divider heads, tokens;

  struct Query {
    int row, token, head;

    template <class T = char>
    __device__ T* In(const Heads& array) const {
      return reinterpret_cast<T*>(array.At(array.Slot(row, token), head));
    }
  };

  __device__ Query At(int64_t index) const {
    const auto [slot, head] = heads.Divide(index);
    const auto [row, token] = tokens.Divide(slot);
    return {static_cast<int>(row), static_cast<int>(token), static_cast<int>(head)};
  }

  __device__ bool SeesAKey(Query query) const {
    return query.In<float>(gradients.normalizers)[1] != Infinity();
  }

  __device__ float ResidualCotangent(Query query) const {
    return d_log_sum_exp.data ? *query.In<float>(d_log_sum_exp) : 0;
  }

  // The query must see a key.
  __device__ float SinkWeight(Query query) const {
    if (!problem.sinks.data) return 0;
    const float* normalizers = query.In<float>(gradients.normalizers);
    const float sink = SinkOf(problem, query.row, query.head);
    return Exp2(SinkExponent(sink, normalizers[0], scoring) - normalizers[1]);
  }
};

// A sink has no value, so its dP is 0. This runs once the deltas are corrected.
struct ComputeSinkGradients : BackwardQueries {
  float* d_sinks;

  __device__ void operator()(int64_t index) const {
    const Query query = At(index);
    const bool has_sink = query.token < problem.QueryCount(query.row) &&
                          SinkOf(problem, query.row, query.head) != -Infinity();
    d_sinks[index] =
        !has_sink ? 0
        : SeesAKey(query)
            ? -SinkWeight(query) * gradients.Stats(query.row, query.head, query.token).delta
            : ResidualCotangent(query);
  }
};

// The preprocessing of the backward pass, which computes each query's BackwardStats.
template <class T>
struct ComputeBackwardStats : BackwardQueries {
  Heads out, d_out;

  __device__ void operator()(int64_t index, GpuThreadGroup group) const {
    const Query query = At(index);
    const auto in = [&](const Heads& array) { return query.In(array); };
    const float* normalizers = query.In<float>(gradients.normalizers);
    const float out_dot_d_out = group.Sum(PartialDot<T>(out, in(out), d_out, in(d_out), group));
    // A query that sees no key may have any cotangent. For example, the gradient of the norm of its
    // zero output is NaN.
    const bool sees_a_key = SeesAKey(query);
    BackwardStats stats{.exponent = {0, Infinity()}, .delta = 0, .d_score_sum = 0};
    if (sees_a_key) {
      const float d_lse = ResidualCotangent(query), delta = out_dot_d_out - d_lse;
      stats = {Exponent::From<T>(normalizers[0], scoring.softmax_scale_log2), delta,
               d_lse + ScaleOrClear(delta, SinkWeight(query))};
      stats.exponent.offset += normalizers[1];
    }
    if (gradients.d_out.data != d_out.data) {
      const auto copy = [&]<class Unit>(Unit) {
        for (int i = group.rank(); i < d_out.head_bytes() / sizeof(Unit); i += group.kSize) {
          reinterpret_cast<Unit*>(in(gradients.d_out))[i] =
              sees_a_key ? reinterpret_cast<const Unit*>(in(d_out))[i] : Unit{};
        }
      };
      d_out.is_aligned() ? copy(uint4{}) : copy(T{});
    }
    if (group.rank() == 0) gradients.Stats(query.row, query.head, query.token) = stats;
  }
};

// Whether a query that is within its row's length might see no key.
bool QueryMaySeeNothing(const Problem& problem) {
  return problem.bias.present() || problem.mask.present() || problem.query_segments.present() ||
         problem.key_lengths.present() || problem.query_offset.present() ||
         problem.window.present() || problem.left < problem.query.tokens - problem.keys;
}

// Lays out the scratch memory. Given an empty arena, it only measures the size.
struct BackwardPlan {
  AttentionPass pass;
  Gradients gradients;

  BackwardPlan(const AttentionBackward& op, Arena& scratch)
      : pass(op.inputs.Describe(op.d_query.batch), true, scratch),
        gradients{HeadsOf(op.normalizers),
                  HeadsOf(op.d_out),
                  HeadsOf(op.d_query),
                  HeadsOf(op.d_key),
                  HeadsOf(op.d_value),
                  scratch.take<BackwardStats>(op.d_query.batch * op.d_query.size(0, 3))} {
    if (!QueryMaySeeNothing(pass.problem)) return;
    // The kernels read a copy of d_out that has zeros for the queries that see no key.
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
  const BackwardQueries queries{problem,
                                plan.pass.scoring,
                                plan.gradients,
                                HeadsOf(d_log_sum_exp),
                                Divider(problem.query.heads),
                                Divider(problem.query.tokens)};
  const int64_t count = d_query.total() / problem.query.dims;
  WithFloat(problem.query.type, [&]<class T>(T) {
    ForEachWithGroup(gpu, count, ComputeBackwardStats<T>{queries, HeadsOf(out), HeadsOf(d_out)});
  });
  // The query gradient runs first, because it corrects the deltas that the other kernels read.
  if (UsesHopperKernels(gpu, problem) && plan.gradients.d_out.is_aligned()) {
    HopperQueryGradient(gpu, plan.pass, plan.gradients);
    HopperKeyValueGradient(gpu, plan.pass, plan.gradients);
  } else {
    PortableQueryGradient(gpu, plan.pass, plan.gradients);
    PortableKeyValueGradient(gpu, plan.pass, plan.gradients);
  }
  if (d_sinks.present) ForEach(gpu, count, ComputeSinkGradients{queries, d_sinks.as<float>()});
  if (d_bias.present)
    BiasGradient(gpu, plan.pass, plan.gradients, PairwiseArrayOf(d_bias), scratch);
}

}  // namespace jaxops::attention
