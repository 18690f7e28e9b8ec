// The correction of dK after the single backward pass (see single_pass.cuh).
#include "common/gpu/hopper.cuh"
#include "ops/attention/prefill/single_pass.cuh"

namespace jaxops::attention {
namespace {

constexpr int kQueries = QuerySums::kQueries, kKeys = QuerySums::kKeys, kDims = QuerySums::kDims;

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
    alignas(16) KeyChange changes[kScanned * kThreads + kDepth];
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
    using Scanned = Vector<KeyChange, kScanned>;
    const int first_head = head_ * pass_.problem.group();
    const DominantTerm* from = sums_.DominantTerms(row_, first_head) + first;
    const Scanned own =
        first < group_queries() ? *reinterpret_cast<const Scanned*>(from) : Scanned{};
    const auto is_listed = [&](KeyChange change) {
      return change.d_score != 0 && unsigned(change.key - first_key_) < kKeys;
    };
    int count = 0, total = 0;
    for (const KeyChange change : own.at) count += is_listed(change);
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
          reinterpret_cast<const Vector<KeyChange, 2>*>(memory_.changes + first + i * kDepth);
      Fragment<kDepth> factors;
      factors.ForEach([&](float& factor, int thread_row, int column) {
        const KeyChange change = pairs[Lane() % kQuad + column / 2].at[column % 2];
        factor = change.key == key(thread_row) ? change.d_score : 0;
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

// Lists a KV head if the error that is left in its dS exceeds two roundings to T.
template <class T, int kWarps>
__device__ void ListIfInaccurate(const QuerySums& sums, int group, int row, int head) {
  constexpr double kTolerance = kIsFp16<T> ? 0x1p-10 : 0x1p-7;
  const SquaredNorms* norms = sums.Norms(row, head * group, 0);
  double excess = 0;
  for (int i = threadIdx.x; i < group * sums.query_tiles * QuerySums::kWarps; i += kWarps * kWarp)
    excess += norms[i].error - kTolerance * kTolerance * norms[i].d_scores;
  double* of_warps = AlignedShared<double>();
  excess = GroupSum(excess, kWarp);
  if (Lane() == 0) of_warps[threadIdx.x / kWarp] = excess;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) excess += of_warps[warp];
  const HeadList& list = sums.inaccurate_heads;
  if (excess > 0) list.heads[atomicAdd(list.count, 1)] = row * (sums.heads / group) + head;
}

// Each KV head has a block that checks it, and one for each tile of keys.
template <class T>
__global__ __launch_bounds__(KeyCorrection<T>::kThreads,
                             2) void CorrectKeysKernel(const __grid_constant__ AttentionPass pass,
                                                       const __grid_constant__ Gradients gradients,
                                                       const __grid_constant__ QuerySums sums) {
  // The first keys dominate most often, so their blocks start first.
  const int key_heads = pass.problem.key.heads, all_heads = pass.problem.rows * key_heads;
  const int row = blockIdx.x % all_heads / key_heads, head = blockIdx.x % key_heads,
            first_key = (int(blockIdx.x / all_heads) - 1) * kKeys;
  if (first_key < 0)
    ListIfInaccurate<T, KeyCorrection<T>::kWarps>(sums, pass.problem.group(), row, head);
  else if (sums.HasDominantKey(pass.problem, row, head, first_key))
    KeyCorrection<T>(pass, sums, row, head, first_key).Run(gradients.d_key);
}

}  // namespace

void CorrectKeys(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                 const QuerySums& sums) {
  const Problem& problem = pass.problem;
  WithHalf(problem.query.type, [&]<class T>(T) {
    using Correction = KeyCorrection<T>;
    const int64_t blocks = int64_t{problem.rows} * problem.key.heads * (sums.key_tiles + 1);
    Launch(gpu, {blocks, Correction::kThreads, sizeof(typename Correction::Memory)},
           CorrectKeysKernel<T>, pass, gradients, sums);
  });
}

}  // namespace jaxops::attention
