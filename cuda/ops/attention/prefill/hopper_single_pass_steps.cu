// The kernels around the main one of the single backward pass (see single_pass.cuh). The first
// computes the backward statistics. The last two round dQ, and remove the error of delta from the
// terms of the dominant keys.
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
  if (GlobalThread() == 0) *pass.counter = 0;
}

// This starts on the SMs that the main kernel has left, so it waits for its own sums alone. It
// replaces the weight of each dominant key by the change of its dS.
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
  float2 d_score_sums = {};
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
  DominantKey* const all_dominant = sums.DominantKeys(work.row, work.head);
  const DominantKey dominant[] = {all_dominant[token(0)], all_dominant[token(1)]};
  BackwardStats* const stats[] = {&gradients.Stats(work.row, work.head, token(0)),
                                  &gradients.Stats(work.row, work.head, token(1))};
  const BackwardStats old[] = {*stats[0], *stats[1]};
  const float errors[] = {d_score_sums.x - old[0].d_score_sum, d_score_sums.y - old[1].d_score_sum};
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
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    StoreRow<T>(d_query, i, out,
                token(i) < out.tokens ? out.At(out.Slot(work.row, token(i)), work.head) : nullptr);
    if (token(i) >= work.band.outer_end || Lane() % kQuad > 0) continue;
    // A smaller sum may be nothing but what float16 has lost of each dS to underflow.
    if (!kIsFp16<T> || fabsf(errors[i]) > seen.size() * 0x1p-25f)
      stats[i]->delta = old[i].delta + errors[i];
    if (dominant[i].weight == 0) continue;
    all_dominant[token(i)].weight = dominant[i].exists() ? -errors[i] * dominant[i].weight : 0;
    sums.HasDominantKey(problem, work.row, work.head / problem.group(), dominant[i].key) = true;
  }
  // The next kernel needs dK, and must not start before the main kernel has ended.
  if (blockIdx.x == gridDim.x - 1) AwaitPreviousKernel();
}

// Adds the changes of dS times their queries to a tile of dK. The block lists the queries whose
// dominant key it has, and multiplies them in batches. One block has them all if they share a
// key, as they do in the heads of language models that attend to the first token.
template <class T>
class KeyCorrection {
 public:
  static constexpr int kWarps = kKeys / kFragmentRows, kThreads = kWarps * kWarp;
  // The queries that a thread scans at a time, those of one matmul, and the matmuls of a batch.
  static constexpr int kScanned = 8, kDepth = 64, kMatmuls = 4;

  struct Memory {
    Panels<kDepth, kDims> queries[kMatmuls];
    alignas(16) DominantKey changes[kScanned * kThreads + kDepth];
    const char* heads[kScanned * kThreads];
    int warp_counts[kWarps];
  };

  __device__ KeyCorrection(const AttentionPass& pass, const QuerySums& sums, int row, int head,
                           int first_key)
      : pass_(pass), sums_(sums), row_(row), head_(head), first_key_(first_key) {}

  __device__ void Run(const Heads& d_key) {
    for (int first = 0; first < group_queries(); first += kScanned * kThreads) {
      const int count = Uniform(List(first + threadIdx.x * kScanned));
      for (int i = 0; i < count; i += kMatmuls * kDepth)
        AddBatch(i, Min(count - i, kMatmuls * kDepth));
    }
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      if (key(thread_row) < d_key.tokens) AddTo(d_key, thread_row);
    }
  }

 private:
  __device__ int padded_tokens() const { return sums_.query_tiles * kQueries; }
  __device__ int group_queries() const { return pass_.problem.group() * padded_tokens(); }
  __device__ int key(int thread_row) const {
    return first_key_ + threadIdx.x / kWarp * kFragmentRows + FragmentRow(thread_row);
  }

  // The queries of the GQA group are numbered head by head. Returns the length of the list, which
  // is padded with changes of zero.
  __device__ int List(int first) const {
    using Scanned = Vector<DominantKey, kScanned>;
    const int first_head = head_ * pass_.problem.group();
    const DominantKey* from = sums_.DominantKeys(row_, first_head) + first;
    const Scanned own =
        first < group_queries() ? *reinterpret_cast<const Scanned*>(from) : Scanned{};
    const auto is_listed = [&](DominantKey change) {
      return change.weight != 0 && unsigned(change.key - first_key_) < kKeys;
    };
    int count = 0, total = 0;
    for (const DominantKey change : own.at) count += is_listed(change);
    int at = WarpPrefixSum(count) - count;
    if (Lane() == kWarp - 1) memory_.warp_counts[threadIdx.x / kWarp] = at + count;
    __syncthreads();
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == threadIdx.x / kWarp) at += total;
      total += memory_.warp_counts[warp];
    }
    const Heads& query = pass_.problem.query;
    const char* head =
        query.At(query.Slot(row_, first % padded_tokens()), first_head + first / padded_tokens());
#pragma unroll
    for (int i = 0; i < kScanned; ++i, head += query.slot_bytes()) {
      if (!is_listed(own.at[i])) continue;
      memory_.changes[at] = own.at[i], memory_.heads[at++] = head;
      PrefetchToL2(head), PrefetchToL2(head + query.head_bytes() - 1);
    }
    if (threadIdx.x < kDepth) memory_.changes[total + threadIdx.x] = {};
    __syncthreads();
    return total;
  }

  __device__ void AddBatch(int first, int count) {
    const int matmuls = (count + kDepth - 1) / kDepth, dims = pass_.problem.query.dims;
    for (int i = threadIdx.x / kFetchLanes; i < matmuls * kDepth; i += kThreads / kFetchLanes) {
      const char* head = memory_.heads[first + Min(i, count - 1)];
      auto& tile = memory_.queries[i / kDepth];
#pragma unroll
      for (int dim = 0; dim < kDims; dim += kPanelColumns) {
        Rows<T, kPanelColumns>{tile.bytes + tile.Offset(0, dim)}.Copy(
            i % kDepth, head + dim * sizeof(T), i < count ? Max(dims - dim, 0) : 0);
      }
    }
    CommitCopies(), AwaitCopies<0>(), FenceProxyAsync();
    __syncthreads();
    for (int i = 0; i < matmuls; ++i) {
      const auto* pairs =
          reinterpret_cast<const Vector<DominantKey, 2>*>(memory_.changes + first + i * kDepth);
      Fragment<kDepth> factors;
      factors.ForEach([&](float& factor, int thread_row, int column) {
        const DominantKey change = pairs[Lane() % kQuad + column / 2].at[column % 2];
        factor = change.key == key(thread_row) ? change.weight : 0;
      });
      StartAccumulating(changes_, PinRounded<T>(factors), memory_.queries[i]);
      AwaitMatmuls<0>(changes_);
    }
    __syncthreads();
  }

  __device__ void AddTo(const Heads& d_key, int thread_row) const {
    char* head = d_key.At(d_key.Slot(row_, key(thread_row)), head_);
    uint32_t *to = reinterpret_cast<uint32_t*>(head) + Lane() % kQuad, pairs[kDims / 8];
#pragma unroll
    for (int dim = 0; dim < kDims; dim += 8) pairs[dim / 8] = dim < d_key.dims ? to[dim / 2] : 0;
#pragma unroll
    for (int dim = 0; dim < kDims; dim += 8) {
      const auto sum = [&](int i) {
        return fmaf(changes_.at[dim / 2 + 2 * thread_row + i], pass_.scoring.scale,
                    WidenFromPair<T>(pairs[dim / 8], i));
      };
      if (dim < d_key.dims) to[dim / 2] = RoundToPair<T>(sum(0), sum(1));
    }
  }

  const AttentionPass& pass_;
  const QuerySums& sums_;
  Memory& memory_ = *AlignedShared<Memory>();
  int row_, head_, first_key_;
  Fragment<kDims> changes_ = {};
};

template <class T>
__global__ __launch_bounds__(KeyCorrection<T>::kThreads,
                             2) void CorrectKeysKernel(const __grid_constant__ AttentionPass pass,
                                                       const __grid_constant__ Gradients gradients,
                                                       const __grid_constant__ QuerySums sums) {
  // The first keys dominate most often, so their blocks start first.
  const int key_heads = pass.problem.key.heads, all_heads = pass.problem.rows * key_heads;
  const int row = blockIdx.x % all_heads / key_heads, head = blockIdx.x % key_heads,
            first_key = blockIdx.x / all_heads * kKeys;
  if (sums.HasDominantKey(pass.problem, row, head, first_key))
    KeyCorrection<T>(pass, sums, row, head, first_key).Run(gradients.d_key);
}

}  // namespace

void SinglePassBackward(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                        const QuerySums& sums) {
  const Problem& problem = pass.problem;
  const int64_t rows = problem.rows, query_tiles = rows * sums.heads * sums.query_tiles;
  const int64_t queries = problem.result_slots() * sums.heads;
  Clear(gpu, sums.terms, sums.zeroed_bytes);
  WithHalf(problem.query.type, [&]<class T>(T) {
    using Correction = KeyCorrection<T>;
    Launch(gpu, {CeilDiv(queries, kQueries), kQueries * kQuad}, StatsKernel<T>, pass, gradients,
           QueryNumbering(problem), queries);
    HopperSinglePass(gpu, pass, gradients, sums);
    Launch(gpu, {query_tiles, QuerySums::kThreads, 0, true}, FinishQueriesKernel<T>, pass,
           gradients, sums);
    Launch(gpu,
           {rows * problem.key.heads * sums.key_tiles, Correction::kThreads,
            sizeof(typename Correction::Memory)},
           CorrectKeysKernel<T>, pass, gradients, sums);
  });
}

}  // namespace jaxops::attention
