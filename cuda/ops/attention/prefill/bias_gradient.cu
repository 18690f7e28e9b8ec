// The gradient of the bias: dS summed over the bias's broadcast axes, in a fixed order.
//
// A block computes one 64 x 64 tile of the gradient. Its terms are the tiles of scores to which
// that tile of the bias was added. The block recomputes them one by one and accumulates in
// registers. If that gives too few blocks, the terms are split among several. A second kernel then
// adds up the splits, and the rows or columns of a tile that belong to one broadcast element.
#include "common/divider.h"
#include "ops/attention/prefill/gradients.cuh"
#include "ops/attention/prefill/portable_pipeline.cuh"

namespace jaxops::attention {
namespace {

constexpr int kTile = kMaskBlock;
static_assert(kTile == kPortableWarps * kFragmentRows);

class BiasPlan {
 public:
  struct Term {
    int row, head, first_query, first_key;
  };

  BiasPlan(const PairwiseArray& d_bias, const Problem& problem, const Arena& scratch)
      : d_bias_(d_bias),
        extents_{Divider(CeilDiv(problem.keys, kTile)),
                 Divider(CeilDiv(problem.query.tokens, kTile)), Divider(problem.query.heads),
                 Divider(problem.rows_per_element)},
        is_stored_{d_bias.keys > 1, d_bias.queries > 1, d_bias.heads > 1, d_bias.rows > 1},
        height_(d_bias.queries > 1 ? d_bias.queries : kTile),
        width_(d_bias.keys > 1 ? d_bias.keys : kTile),
        tiles_(d_bias.elements) {
    for (int axis = 0; axis < kAxes; ++axis)
      (is_stored_[axis] ? tiles_ : terms_) *= extents_[axis].divisor();
    constexpr int64_t kEnoughBlocks = 1024;
    // A shard of a batch must fit in the scratch memory that was sized for the whole batch.
    const int64_t affordable = Max<int64_t>(scratch.left() / sizeof(float) / split_size(), 1);
    splits_ = Min(Min(CeilDiv(kEnoughBlocks, tiles_), terms_), affordable);
  }

  int64_t blocks() const { return tiles_ * splits_; }
  bool is_direct() const { return splits_ == 1 && is_stored_[0] && is_stored_[1]; }
  int64_t partial_size() const { return is_direct() ? 0 : splits_ * split_size(); }

  template <class Visit>
  __device__ void ForEachTerm(unsigned block, Visit visit) const {
    for (int64_t term = block / tiles_; term < terms_; term += splits_)
      visit(Locate(block % tiles_, term));
  }

  __device__ void Store(unsigned block, Fragment<kTile>& sum, float* partial) const {
    const Term first = Locate(block % tiles_, 0);
    float* matrix = partial + block / tiles_ * split_size() +
                    d_bias_.Matrix(first.row, extents_[3].divisor(), first.head) * height_ * width_;
    sum.ForEach([&](float x, int thread_row, int column) {
      const int query =
          first.first_query + threadIdx.x / kWarp * kFragmentRows + FragmentRow(thread_row);
      const int key = first.first_key + FirstFragmentColumn() + column;
      if (query < height_ && key < width_) matrix[int64_t{query} * width_ + key] = x;
    });
  }

  // A thread group adds up all partial sums of one element.
  __device__ float SumOf(int64_t element, const float* partial, GpuThreadGroup group) const {
    const int rows = height_ / d_bias_.queries, columns = width_ / d_bias_.keys;
    const int64_t line = element / d_bias_.keys;
    const float* first = partial + line * rows * width_ + element % d_bias_.keys;
    double total = 0;
    for (int i = group.rank(); i < splits_ * rows; i += group.kSize) {
      for (int j = 0; j < columns; ++j)
        total += first[i / rows * split_size() + int64_t{i % rows} * width_ + j];
    }
    return group.Sum(total);
  }

 private:
  static constexpr int kAxes = 4;

  JAXOPS_HD int64_t split_size() const { return d_bias_.matrices() * height_ * width_; }

  __device__ Term Locate(int64_t tile, int64_t term) const {
    int at[kAxes];
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const auto [rest, index] = extents_[axis].Divide(is_stored_[axis] ? tile : term);
      at[axis] = index;
      if (is_stored_[axis]) {
        tile = rest;
      } else {
        term = rest;
      }
    }
    return {static_cast<int>(tile * extents_[3].divisor()) + at[3], at[2], at[1] * kTile,
            at[0] * kTile};
  }

  PairwiseArray d_bias_;
  Divider extents_[kAxes];  // Key tiles, query tiles, heads, and rows per vmapped element.
  bool is_stored_[kAxes];
  int height_, width_;  // The shape of a matrix of partial sums.
  int64_t tiles_, terms_ = 1, splits_;
};

// Four of these buffers take heads of any size, one slab of dimensions at a time.
template <class T>
using Slab = Rows<T, 256 / sizeof(T)>;

template <class T>
__global__ void __launch_bounds__(kPortableThreads, 3)
    BiasGradientKernel(const __grid_constant__ AttentionPass pass,
                       const __grid_constant__ Gradients gradients,
                       const __grid_constant__ BiasPlan plan, float* partial) {
  const Problem& problem = pass.problem;
  const int warp_index = threadIdx.x / kWarp, max_dims = MaxHeadDims(problem);
  const auto slab = [](int i) { return Slab<T>{AlignedShared()}.From(i * kTile); };

  Fragment<kTile> sum = {};
  plan.ForEachTerm(blockIdx.x, [&](const BiasPlan::Term& term) {
    const WorkTile work{term.row,
                        term.head,
                        {term.first_query, term.first_query + kTile},
                        problem.BandOf(term.row)};
    const Range seen = work.band.SeenByAny(work.outer),
                tile{term.first_key, term.first_key + kTile};
    const Range keys = Overlap(seen, tile);
    const Range queries{work.outer.begin, Min(work.outer.end, work.band.outer_end)};
    const uint8_t flags =
        keys.empty() ? 0 : pass.block_mask.FlagsOf(problem, work.row, work.head, queries, keys);
    if (!(flags & kSomeVisible)) return;

    QueryGradients<T> warp(pass, work, warp_index, gradients);
    warp.LoadStats();
    Fragment<kTile> scores = {}, d_scores = {};
    for (int dim = 0; dim < max_dims; dim += Slab<T>::kBytes / sizeof(T)) {
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const Heads &outer = i ? gradients.d_out : problem.query,
                    &inner = i ? problem.value : problem.key;
        FetchTile(slab(i), kTile, outer, outer.Slot(work.row, 0), work.head, queries.begin, queries,
                  dim);
        FetchTile(slab(2 + i), kTile, inner, inner.Slot(work.row, 0), work.head / problem.group(),
                  tile.begin, keys, dim);
      }
      CommitCopies();
      AwaitCopies<0>();
      __syncthreads();
      AddDotProducts(scores, slab(0).From(warp_index * kFragmentRows), slab(2));
      AddDotProducts(d_scores, slab(1).From(warp_index * kFragmentRows), slab(3));
    }
    const bool needs_mask = flags & kSomeHidden || !work.band.AllSeeAll(work.outer, tile);
    warp.template Differentiate<true>(scores, d_scores,
                                      {work.head, tile.begin, tile.begin, needs_mask});
#pragma unroll
    for (int i = 0; i < sum.kSize; ++i) sum.at[i] += d_scores.at[i];
  });
  plan.Store(blockIdx.x, sum, partial);
}

void AddPartialSums(const Gpu& gpu, BiasPlan plan, const float* partial, float* d_bias,
                    int64_t size) {
  ForEachWithGroup(gpu, size, [=] __device__(int64_t i, GpuThreadGroup group) {
    const float total = plan.SumOf(i, partial, group);
    if (group.rank() == 0) d_bias[i] = total;
  });
}

}  // namespace

int64_t BiasGradientScratchBytes(const PairwiseArray& d_bias, const Problem& problem) {
  return BiasPlan(d_bias, problem, Arena()).partial_size() * sizeof(float);
}

void BiasGradient(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                  const PairwiseArray& d_bias, Arena scratch) {
  const BiasPlan plan(d_bias, pass.problem, scratch);
  float* result = reinterpret_cast<float*>(d_bias.data);
  float* partial = plan.is_direct() ? result : scratch.take<float>(plan.partial_size());
  WithFloat(pass.problem.query.type, [&]<class T>(T) {
    Launch(gpu, {plan.blocks(), kPortableThreads, 4 * kTile * Slab<T>::kBytes},
           BiasGradientKernel<T>, pass, gradients, plan, partial);
  });
  if (!plan.is_direct())
    AddPartialSums(gpu, plan, partial, result, d_bias.matrices() * d_bias.matrix_size());
}

}  // namespace jaxops::attention
