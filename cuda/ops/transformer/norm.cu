// Launches norm.cuh. Forward, each team takes one row. Backward, as many blocks as the card holds
// take the rows by turns, and sum d_weight in shared memory. A last kernel adds their sums in a
// fixed order.
#include <bit>

#include "ops/transformer/launching.cuh"
#include "ops/transformer/norm.cuh"
#include "ops/transformer/norm.h"

namespace jaxops {
namespace transformer {
namespace {

constexpr int kMostThreads = 1024, kMostBackwardThreads = BTHREADS, kLeastThreads = 128;

// It depends on the width alone, so that a row's bits do not depend on the rows beside it.
int TeamSize(int64_t width, int held_elements, int most) {
  const int64_t threads = CeilDiv(width, held_elements);
  return threads < kWarp ? std::bit_ceil<unsigned>(threads)
                         : Min<int64_t>(RoundUp(threads, kWarp), most);
}

int BlockThreads(int team_size) { return team_size > kWarp ? team_size : kLeastThreads; }

template <class T, class S>
struct ForwardJob {
  Batched<const T> x;
  Batched<const S> residual;
  Parameters<T> weight;
  Batched<T> normed;
  Batched<S> sum;
  int64_t rows, width;
  float eps;
  int team_size, teams;
};

template <class T, class S, int kSize, bool kAdds>
__global__ __launch_bounds__(kMostThreads) void NormKernel(const ForwardJob<T, S> job) {
  __shared__ RowTeam::Memory shared;
  RowTeam team(job.team_size, shared);
  const int64_t wanted = int64_t{blockIdx.x} * job.teams + team.index();
  const int64_t row = Min(wanted, job.rows - 1);
  NormalizeRow<kSize, kAdds, T, S>(
      {job.x[row], job.residual[row], job.weight[row], row == wanted ? job.width : 0, job.eps,
       job.normed[row], job.sum[row]},
      team);
}

template <class T, class S, int kSize, bool kAdds>
void LaunchForward(const Gpu& gpu, const RmsNorm& op) {
  const int64_t rows = op.normed.batch, width = op.normed.size();
  const int team_size = TeamSize(width, kSize * HeldForward(kSize, kAdds) / Knob("FSHARE", 1),
                                 kMostThreads),
            threads = BlockThreads(team_size);
  const ForwardJob<T, S> job{op.x.batched<const T>(),
                             op.residual.batched<const S>(),
                             Parameters<T>(op.weight),
                             op.normed.batched<T>(),
                             op.sum.batched<S>(),
                             rows,
                             width,
                             static_cast<float>(op.eps),
                             team_size,
                             threads / team_size};
  Launch(gpu, {CeilDiv(rows, job.teams), threads}, NormKernel<T, S, kSize, kAdds>, job);
}

// How the rows of the backward pass are dealt to blocks.
struct Dealing {
  // Scratch is sized with no GPU to ask, so for the largest card.
  static constexpr int kMostMultiprocessors = 132, kMostSharedBytes = 88 << 10;

  int64_t problems, rows, width;
  bool whole_pieces;
  bool mixes_problems;  // Whether each team of a block has a problem of its own.
  int team_size, threads, teams;
  int64_t parts;  // The blocks of a problem.

  Dealing(const RmsNormBackward& op, bool aligned, int multiprocessors)
      : problems(op.d_x.batch), rows(op.rows()), width(op.width()) {
    const int whole = 16 / op.x.dtype.bytes;
    whole_pieces = aligned && width % whole == 0;
    const int piece = whole_pieces ? whole : 1;
    team_size = TeamSize(width, piece * HeldBackward(piece), kMostBackwardThreads);
    threads = BlockThreads(team_size), teams = threads / team_size;
    parts = CeilDiv(rows, teams);
    mixes_problems = rows == 1 && !op.d_weight.present;
    if (!op.d_weight.present) return;
    const int64_t resident = multiprocessors * (kMostBackwardThreads / threads);
    parts = Clamp<int64_t>(resident / problems, 1, parts);
  }

  int64_t blocks() const { return mixes_problems ? CeilDiv(problems, teams) : problems * parts; }

  struct Start {
    int64_t problem, first_row;  // Of the block.
    int own_row;                 // From the block's. It may be past the end.
  };

  __device__ Start Place(unsigned block, int team) const {
    if (!mixes_problems)
      return {block / unsigned(parts), int64_t{block % unsigned(parts)} * teams, team};
    const int64_t problem = int64_t{block} * teams + team;
    return {Min(problem, problems - 1), 0, problem >= problems};
  }

  int64_t scratch_floats() const { return parts > 1 ? problems * parts * width : 0; }
  JAXOPS_HD int64_t shared_bytes() const {
    const int64_t bytes = teams * width * sizeof(float);
    return bytes <= kMostSharedBytes ? bytes : 0;
  }
};

template <class T, class S>
struct BackwardJob {
  Batched<const S> x;
  Parameters<T> weight;
  Batched<const T> d_normed;
  Batched<const S> d_sum;
  Batched<S> d_x;
  float* sums;  // (problems, parts, width), or null.
  Dealing dealing;
  float eps;
  int prefetches;
};

template <class T, class S, int kSize>
__global__ __launch_bounds__(kMostBackwardThreads, 1) void NormBackwardKernel(
    const __grid_constant__ BackwardJob<T, S> job) {
  ReleaseNextKernel();
  __shared__ RowTeam::Memory shared;
  const Dealing& dealing = job.dealing;
  RowTeam team(dealing.team_size, shared);
  const int64_t width = dealing.width;
  // A row that is too wide for shared memory has a block to itself, which adds to its result.
  const auto block_sums = [&] { return job.sums + blockIdx.x * width; };
  const auto team_sums = [&](int index) {
    return dealing.shared_bytes() ? WarpShared<float>(0) + index * width : block_sums();
  };
  float* own_sums = job.sums ? team_sums(team.index()) : nullptr;
  if (own_sums) {
    for (int64_t i = team.rank(); i < width; i += team.size()) own_sums[i] = 0;
    __syncthreads();
  }
  const auto [problem, first, own] = dealing.Place(blockIdx.x, team.index());
  const int64_t step = dealing.parts * dealing.teams * width, end = dealing.rows * width;
  const int ahead = team.rank() * kSize * HeldBackward(kSize);
  for (int64_t start = first * width; start < end; start += step) {
    const int64_t offset = start + own * width;
    const NormGradientRow<T, S> row{
        job.x[problem] + offset,        job.weight[problem],
        job.d_normed[problem] + offset, job.d_sum.data ? job.d_sum[problem] + offset : nullptr,
        offset < end ? width : 0,       job.eps,
        job.d_x[problem] + offset,      own_sums};
    // The next row keeps the memory busy while this one is summed.
    if (job.prefetches && offset + step + ahead < end)
      PrefetchToL2(row.x + step + ahead), PrefetchToL2(row.d_normed + step + ahead);
    if (row.d_sum && offset + ahead < end) PrefetchToL2(row.d_sum + ahead);
    PullBackRow<kSize>(row, team);
  }
  if (!own_sums || !dealing.shared_bytes()) return;
  __syncthreads();
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float sum = 0;
    for (int index = 0; index < dealing.teams; ++index) sum += team_sums(index)[i];
    block_sums()[i] = sum;
  }
}

// A block has kWarp columns, and its warps take the parts by turns.
__global__ __launch_bounds__(kMostThreads) void AddPartsKernel(const float* sums, int parts,
                                                               int64_t width, float* d_weight) {
  __shared__ float shared[kWarp][kWarp + 1];
  const int64_t strips = CeilDiv(width, kWarp), problem = blockIdx.x / strips;
  const int64_t first = blockIdx.x % strips * kWarp;
  const int warp = threadIdx.x / kWarp;
  AwaitPreviousKernel();
  float sum = 0;
  if (first + Lane() < width) {
#pragma unroll 8
    for (int part = warp; part < parts; part += kWarp) {
      sum += sums[(problem * parts + part) * width + first + Lane()];
    }
  }
  shared[Lane()][warp] = sum;
  __syncthreads();
  sum = GroupSum(shared[warp][Lane()], kWarp);
  if (Lane() == 0 && first + warp < width) d_weight[problem * width + first + warp] = sum;
}

}  // namespace
}  // namespace transformer

using namespace transformer;

void RmsNorm::Run(const Gpu& gpu, Arena) const {
  const DType summed = residual.present ? residual.dtype : x.dtype;
  WithTypeAndWider(x.dtype, summed, [&]<class T, class S>(T, S) {
    const bool whole =
        x.size() % kWholePiece<S> == 0 && StartAligned(x, residual, weight, normed, sum);
    WithPieces<S>(whole, [&]<int kSize>() {
      if (residual.present) return LaunchForward<T, S, kSize, true>(gpu, *this);
      if constexpr (sizeof(S) == sizeof(T)) LaunchForward<T, S, kSize, false>(gpu, *this);
    });
  });
}

int64_t RmsNormBackward::ScratchBytes(const Gpu&) const {
  if (!d_weight.present) return 0;
  return Dealing(*this, true, Dealing::kMostMultiprocessors).scratch_floats() * sizeof(float);
}

void RmsNormBackward::Run(const Gpu& gpu, Arena scratch) const {
  const bool aligned = StartAligned(x, weight, d_normed, d_sum, d_x, d_weight);
  Dealing dealing(*this, aligned, Multiprocessors());
  float* sums = d_weight.as<float>();
  if (sums) {
    const int64_t part_bytes = dealing.problems * width() * sizeof(float);
    dealing.parts = Clamp<int64_t>(scratch.left() / part_bytes, 1, dealing.parts);
    if (dealing.parts > 1) sums = scratch.take<float>(dealing.scratch_floats());
  }
  const Grid grid{dealing.blocks(), dealing.threads, sums ? dealing.shared_bytes() : 0};
  WithTypeAndWider(d_normed.dtype, x.dtype, [&]<class T, class S>(T, S) {
    const BackwardJob<T, S> job{x.batched<const S>(),
                                Parameters<T>(weight),
                                d_normed.batched<const T>(),
                                d_sum.batched<const S>(),
                                d_x.batched<S>(),
                                sums,
                                dealing,

                                static_cast<float>(eps),
                                Knob("BPRE", 1)};
    WithPieces<S>(dealing.whole_pieces,
                  [&]<int kSize>() { Launch(gpu, grid, NormBackwardKernel<T, S, kSize>, job); });
  });
  if (!sums || dealing.parts == 1) return;
  const Grid adding{.blocks = dealing.problems * CeilDiv(width(), kWarp),
                    .threads = kMostThreads,
                    .starts_early = true};
  Launch(gpu, adding, AddPartsKernel, sums, static_cast<int>(dealing.parts), width(),
         d_weight.as<float>());
}

}  // namespace jaxops
