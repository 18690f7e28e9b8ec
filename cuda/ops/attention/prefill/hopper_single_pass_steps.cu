// The steps of the single backward pass (see single_pass.cuh), and the two kernels that go over
// the queries. The first computes their statistics. The second measures the error of delta, and
// corrects and rounds dQ.
#include "common/gpu/hopper.cuh"
#include "ops/attention/prefill/backward_query.cuh"
#include "ops/attention/prefill/single_pass.cuh"

namespace jaxops::attention {
namespace {

constexpr int kQueries = QuerySums::kQueries, kKeys = QuerySums::kKeys, kDims = QuerySums::kDims;

// The tile of queries of this block. The main kernel finishes the last heads and queries first.
__device__ WorkTile QueryTile(const Problem& problem, const QuerySums& sums) {
  const int from_end = gridDim.x - 1 - blockIdx.x, group = problem.group();
  const int tile = from_end / group, key_head = tile / sums.query_tiles;
  const int row = key_head / problem.key.heads, first = tile % sums.query_tiles * kQueries;
  const int head = key_head % problem.key.heads * group + from_end % group;
  return {row, head, {first, first + kQueries}, problem.BandOf(row)};
}

// A quad takes a query.
template <class T>
__global__ __launch_bounds__(kQueries* kQuad) void StatsKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ Gradients gradients,
    QueryNumbering numbering, int64_t count) {
  const int64_t index = GlobalThread() / kQuad;
  const BackwardQuery query = numbering.At(gradients, Min(index, count - 1));
  const BackwardStats stats = query.ComputeStats<T>(pass);
  if (index < count && Lane() % kQuad == 0) query.stats() = stats;
}

// An estimate of the sum of a query's squared weights, apart from that of its dominant key. The
// forward pass kept the largest score to within a factor of 2^kRescaleThreshold in the weight.
__device__ float OtherSquaredWeights(const AttentionPass& pass, const BackwardQuery& query,
                                     DominantKey dominant) {
  const float rest = fmaxf(1 - dominant.weight - query.SinkWeight(pass), 0);
  return rest * fminf(rest, Exp2(-query.log2_sum()));
}

// This starts on the SMs that the main kernel has left, so it waits for its own sums alone.
template <class T>
__global__ __launch_bounds__(QuerySums::kThreads) void FinishQueriesKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ Gradients gradients,
    const __grid_constant__ QuerySums sums) {
  const Problem& problem = pass.problem;
  const WorkTile work = QueryTile(problem, sums);
  const int64_t index = sums.FirstSlice(work.row, work.head, work.outer.begin);
  const Range seen = work.band.SeenByAny(work.outer);
  if (threadIdx.x < QuerySums::kSlices && !seen.empty())
    sums.AwaitTerms(index + threadIdx.x, (seen.end + kKeys - 1) / kKeys);
  __syncthreads();
  Fragment<kDims> d_query = {};
  float4 d_score_sums = {};
  if (!seen.empty()) {
#pragma unroll
    for (int i = 0; i < kDims / 8; ++i) {
      const float4 part = __ldcg(&sums.slices[index + i / 8].d_query[i % 8][threadIdx.x]);
      float* to = d_query.at + 4 * i;
      to[0] = part.x, to[1] = part.y, to[2] = part.z, to[3] = part.w;
    }
    d_score_sums = __ldcg(&sums.slices[index].d_score_sums[threadIdx.x / kQuad]);
  }
  // A row's last step is shifted back. The rows that it repeats store the zeros past the length.
  const int shift = seen.empty() ? 0 : Max(work.outer.end - work.band.outer_end, 0);
  const auto token = [&](int thread_row) {
    const int in_step = threadIdx.x / kWarp * kFragmentRows + FragmentRow(thread_row);
    return work.outer.begin + (in_step + kQueries - shift) % kQueries;
  };
  DominantTerm* const terms = sums.DominantTerms(work.row, work.head);
  const DominantKey dominant[] = {terms[token(0)].found, terms[token(1)].found};
  BackwardStats* const stats[] = {&gradients.Stats(work.row, work.head, token(0)),
                                  &gradients.Stats(work.row, work.head, token(1))};
  const BackwardStats old[] = {*stats[0], *stats[1]};
  const float errors[] = {d_score_sums.x - old[0].d_score_sum, d_score_sums.z - old[1].d_score_sum};
  const double signed_sums[] = {d_score_sums.y, d_score_sums.w};
  float other_weights[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const BackwardQuery query{gradients, work.row, token(i), work.head};
    if (token(i) < work.band.outer_end && query.sees_a_key())
      other_weights[i] = OtherSquaredWeights(pass, query, dominant[i]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (dominant[i].exists())
      AddKey<T>(d_query, i, problem, work, dominant[i].key, -errors[i] * dominant[i].weight);
  }
  __syncwarp();
  d_query.ForEach([&](float& x, int i, int) {
    x = ScaleOrClear(x, token(i) < work.band.outer_end ? pass.scoring.scale : 0);
  });
  const Heads& out = gradients.d_query;
  SquaredNorms norms = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    StoreRow<T>(d_query, i, out,
                token(i) < out.tokens ? out.At(out.Slot(work.row, token(i)), work.head) : nullptr);
    if (token(i) >= work.band.outer_end || Lane() % kQuad > 0) continue;
    // A smaller sum may be nothing but what float16 has lost of each dS to underflow.
    if (!kIsFp16<T> || fabsf(errors[i]) > seen.size() * 0x1p-25f)
      stats[i]->delta = old[i].delta + errors[i];
    norms.error += double{errors[i]} * errors[i] * other_weights[i];
    norms.d_scores += signed_sums[i] * signed_sums[i];
    if (dominant[i].weight == 0) continue;
    terms[token(i)].change = {dominant[i].key,
                              dominant[i].exists() ? -errors[i] * dominant[i].weight : 0};
    sums.HasDominantKey(problem, work.row, work.head / problem.group(), dominant[i].key) = true;
  }
  norms = {GroupSum(norms.error, kWarp), GroupSum(norms.d_scores, kWarp)};
  if (Lane() == 0) sums.Norms(work.row, work.head, work.outer.begin)[threadIdx.x / kWarp] = norms;
  // The next kernel needs dK, and must not start before the main kernel has ended.
  if (blockIdx.x == gridDim.x - 1) AwaitPreviousKernel();
}

}  // namespace

void SinglePassBackward(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                        const QuerySums& sums) {
  const Problem& problem = pass.problem;
  const int64_t rows = problem.rows, query_tiles = rows * sums.heads * sums.query_tiles;
  const int64_t queries = problem.result_slots() * sums.heads;
  Clear(gpu, sums.counters, sums.zeroed_bytes);
  const auto over = [&](HeadList heads, int kernel) {
    AttentionPass own = pass;
    own.only_heads = heads, own.counter = sums.counters + kernel, own.counter_is_zero = true;
    return own;
  };
  WithHalf(problem.query.type, [&]<class T>(T) {
    Launch(gpu, {CeilDiv(queries, kQueries), kQueries * kQuad}, StatsKernel<T>, pass, gradients,
           QueryNumbering(problem), queries);
    HopperSinglePass(gpu, over({}, 0), gradients, sums);
    Launch(gpu, {query_tiles, QuerySums::kThreads, 0, true}, FinishQueriesKernel<T>, pass,
           gradients, sums);
  });
  CorrectKeys(gpu, pass, gradients, sums);
  // In float16, underflow blurs the errors that were measured. This kernel measures them in
  // float32.
  if (problem.query.type == FloatType::kFloat16)
    HopperQueryGradient(gpu, over(sums.inaccurate_heads, 1), gradients);
  HopperKeyValueGradient(gpu, over(sums.inaccurate_heads, 2), gradients);
}

}  // namespace jaxops::attention
