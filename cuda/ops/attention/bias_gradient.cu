// The gradient of the bias, summed over the axes along which it is broadcast, in a fixed order.
//
// A block owns a cell of the gradient. Its terms are the cells of scores that the bias's cell was
// added to, which it computes one by one and adds up in registers. Where that leaves too few
// blocks, each takes only a share of the terms. The shares, and the rows or columns of a cell that
// all stand for one element, are then added by a second kernel.
#include "ops/attention/gradients.cuh"
#include "ops/attention/portable.cuh"

namespace jaxops {
namespace {

static_assert(kCell == kPortableWarps * kFragmentRows);

class BiasPlan {
 public:
  struct Term {
    int row, head, first_query, first_key;
  };

  BiasPlan(const Pairs& d_bias, const Problem& problem)
      : d_bias_(d_bias),
        extents_{CeilDiv(problem.keys, kCell), CeilDiv(problem.query.tokens, kCell),
                 problem.query.heads, problem.rows_per_element},
        is_stored_{d_bias.keys > 1, d_bias.queries > 1, d_bias.heads > 1, d_bias.rows > 1},
        height_(d_bias.queries > 1 ? d_bias.queries : kCell),
        width_(d_bias.keys > 1 ? d_bias.keys : kCell),
        cells_(d_bias.elements) {
    for (int axis = 0; axis < kAxes; ++axis) (is_stored_[axis] ? cells_ : terms_) *= extents_[axis];
    constexpr int64_t kEnoughBlocks = 1024;
    shares_ = Min(CeilDiv(kEnoughBlocks, cells_), terms_);
  }

  int64_t blocks() const { return cells_ * shares_; }
  bool is_direct() const { return shares_ == 1 && is_stored_[0] && is_stored_[1]; }
  int64_t partial_size() const { return is_direct() ? 0 : shares_ * share_size(); }

  template <class Visit>
  __device__ void ForEachTerm(int64_t block, Visit visit) const {
    for (int64_t term = block / cells_; term < terms_; term += shares_)
      visit(Locate(block % cells_, term));
  }

  __device__ void Store(int64_t block, Fragment<kCell>& sum, float* partial) const {
    const Term first = Locate(block % cells_, 0);
    float* matrix = partial + block / cells_ * share_size() +
                    d_bias_.Matrix(first.row, extents_[3], first.head) * height_ * width_;
    sum.ForEach([&](float x, int side, int column) {
      const int query = first.first_query + threadIdx.x / kWarp * kFragmentRows + FragmentRow(side);
      const int key = first.first_key + FirstFragmentColumn() + column;
      if (query < height_ && key < width_) matrix[int64_t{query} * width_ + key] = x;
    });
  }

  // A team adds up all that stands for one element.
  __device__ float Total(int64_t element, const float* partial, GpuTeam team) const {
    const int rows = height_ / d_bias_.queries, columns = width_ / d_bias_.keys;
    const int64_t line = element / d_bias_.keys;
    const float* first = partial + line * rows * width_ + element % d_bias_.keys;
    double total = 0;
    for (int i = team.rank(); i < shares_ * rows; i += team.kSize) {
      for (int j = 0; j < columns; ++j)
        total += first[i / rows * share_size() + int64_t{i % rows} * width_ + j];
    }
    return team.Sum(total);
  }

 private:
  static constexpr int kAxes = 4;

  JAXOPS_HD int64_t share_size() const { return d_bias_.matrices() * height_ * width_; }

  __device__ Term Locate(int64_t cell, int64_t term) const {
    int at[kAxes];
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t index = is_stored_[axis] ? cell : term, rest = index / extents_[axis];
      at[axis] = index - rest * extents_[axis];
      if (is_stored_[axis]) {
        cell = rest;
      } else {
        term = rest;
      }
    }
    return {static_cast<int>(cell * extents_[3]) + at[3], at[2], at[1] * kCell, at[0] * kCell};
  }

  Pairs d_bias_;
  int64_t extents_[kAxes];  // Cells of keys, cells of queries, heads, and rows of an element.
  bool is_stored_[kAxes];
  int height_, width_;  // Of a matrix of partial sums.
  int64_t cells_, terms_ = 1, shares_;
};

template <class T>
__global__ __launch_bounds__(kPortableThreads,
                             3) void BiasGradientKernel(const __grid_constant__ AttentionPass pass,
                                                        const __grid_constant__ Gradients gradients,
                                                        const __grid_constant__ BiasPlan plan,
                                                        float* partial) {
  // Heads of any size pass through these tiles, a slab at a time.
  constexpr int kSlab = 256 / sizeof(T);
  using Tile = Rows<T, kSlab>;
  __shared__ alignas(Tile::kLine) char memory[2 * kCell * Tile::kBytes];
  const Tile own{memory}, other = own.From(kCell);
  const Problem& problem = pass.problem;
  const int warp_index = threadIdx.x / kWarp;

  Fragment<kCell> sum = {};
  plan.ForEachTerm(blockIdx.x, [&](const BiasPlan::Term& term) {
    const Item item{term.row,
                    term.head,
                    {term.first_query, term.first_query + kCell},
                    problem.BandOf(term.row)};
    const Range seen = item.band.SeenByAny(item.own);
    const Range keys{Max(seen.begin, term.first_key), Min(seen.end, term.first_key + kCell)};
    const Range queries{item.own.begin, Min(item.own.end, item.band.own_end)};
    if (keys.empty() ||
        !(pass.coverage.FlagsOf(problem, item.row, item.head, queries, keys) & kSomeVisible))
      return;

    const auto multiply = [&](const Heads& of_queries, const Heads& of_keys) {
      Fragment<kCell> products = {};
      for (int dim = 0; dim < of_keys.dims; dim += kSlab) {
        __syncthreads();
        FetchTile(own, kCell, problem, of_queries, false, item.row, item.head, term.first_query,
                  queries, dim);
        FetchTile(other, kCell, problem, of_keys, true, item.row, item.head / problem.group(),
                  term.first_key, keys, dim);
        CommitCopies();
        AwaitCopies<0>();
        __syncthreads();
        AddDotProducts(products, own.From(warp_index * kFragmentRows), other);
      }
      return products;
    };
    Fragment<kCell> scores = multiply(problem.query, problem.key),
                    slopes = multiply(gradients.d_out, problem.value);
    QueryGradients<T> warp(pass, item, warp_index, gradients);
    const Step step{
        .head = item.head, .begin = term.first_key, .origin = term.first_key, .hides = true};
    warp.template Differentiate<true>(scores, slopes, step);
#pragma unroll
    for (int i = 0; i < sum.kSize; ++i) sum.at[i] += slopes.at[i];
  });
  plan.Store(blockIdx.x, sum, partial);
}

void AddPartialSums(const Gpu& gpu, BiasPlan plan, const float* partial, float* d_bias,
                    int64_t size) {
  ForEachWithTeam(gpu, size, [=] __device__(int64_t i, GpuTeam team) {
    const float total = plan.Total(i, partial, team);
    if (team.rank() == 0) d_bias[i] = total;
  });
}

}  // namespace

int64_t BiasGradientScratchBytes(const Pairs& d_bias, const Problem& problem) {
  return BiasPlan(d_bias, problem).partial_size() * sizeof(float);
}

void BiasGradient(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                  const Pairs& d_bias, Arena scratch) {
  const BiasPlan plan(d_bias, pass.problem);
  float* result = reinterpret_cast<float*>(d_bias.data);
  float* partial = plan.is_direct() ? result : scratch.take<float>(plan.partial_size());
  WithFloat(pass.problem.query.type, [&]<class T>(T) {
    Launch(gpu, {plan.blocks(), kPortableThreads}, BiasGradientKernel<T>, pass, gradients, plan,
           partial);
  });
  if (!plan.is_direct())
    AddPartialSums(gpu, plan, partial, result, d_bias.matrices() * d_bias.matrix_size());
}

}  // namespace jaxops
