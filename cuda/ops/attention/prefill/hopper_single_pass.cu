// The main kernel of the single backward pass (see single_pass.cuh). Each consumer warpgroup has 64
// keys, and accumulates their dK and dV.
//
// dQ = dS K needs the dS of both warpgroups, so they put it in shared memory. One step later, each
// computes half of dQ's dimensions from there. Their turns on the tensor cores also order these
// accesses. Writer warps then add those slices to the sums with TMA.
#include "ops/attention/prefill/hopper_backward.cuh"
#include "ops/attention/prefill/single_pass.cuh"

namespace jaxops::attention {
namespace {

constexpr int kQueries = QuerySums::kQueries, kKeys = QuerySums::kKeys,
              kSlices = QuerySums::kSlices;
// An addition and its signal take about as long as a step, so the writers take the slices in turn.
constexpr int kWriters = 3;

constexpr PipelineConfig SinglePassConfig(bool is_general) {
  return {.keys_outer = true,
          .is_general = is_general,
          .dims = QuerySums::kDims,
          .warpgroups = kSlices,
          .outer_tiles = 2,
          .step = kQueries,
          .outer_stages = 1,
          .first_stages = 3,
          .second_stages = 2,
          .writers = kWriters};
}

// A slice of dQ, and eight more columns that hold the two sums of dS in turn.
using SliceFragment = Fragment<QuerySums::kSliceDims + 8>;

template <class Pipeline>
struct Storage {
  typename Pipeline::Memory pipeline;
  Panels<kKeys, kQueries> d_scores[2];  // Transposed.
  Panels<16, kPanelColumns> signs;      // For any 16 keys. The even columns are all ones.
  QuerySums::Slice slices[kSlices];
  Barrier empty[kSlices], full[kWriters];

  __device__ static Storage& Get() { return *AlignedShared<Storage>(); }

  // The block must synchronize afterwards.
  template <class T>
  __device__ void Init() {
    constexpr int kNegativeKeys = 0b1001'1010'0110'0110;
    for (int i = threadIdx.x; i < sizeof signs / sizeof(T); i += blockDim.x) {
      const bool is_negative = i % 2 && kNegativeKeys >> i / kPanelColumns & 1;
      reinterpret_cast<T*>(signs.bytes)[i] = RoundTo<T>(is_negative ? -1.0f : 1.0f);
    }
    if (threadIdx.x < kSlices) empty[threadIdx.x].Init(1);
    if (threadIdx.x < kWriters) full[threadIdx.x].Init(kWarpgroupThreads);
    FenceProxyAsync();
  }
};

// Counts the slices that a block has computed, modulo the period of the barriers' phases.
struct SliceNumber {
  static constexpr uint32_t kPeriod = 2 * kSlices * kWriters;

  uint32_t value;

  __device__ void Advance(uint32_t count) {
    value += count - (value + count < kPeriod ? 0 : kPeriod);
  }
  __device__ int writer() const { return value % kWriters; }
  __device__ int full_parity() const { return value / kWriters % 2; }
  __device__ int empty_parity() const { return value / kSlices % 2 ^ 1; }
};

template <class Pipeline>
__device__ void WriteSlices(const AttentionPass& pass, const QuerySums& sums, int writer) {
  auto& storage = Storage<Pipeline>::Get();
  SliceNumber number{0};
  Pipeline::ForEachWorkTile([&](const WorkTile& work) {
    // A query that sees this tile of keys sees all tiles before it.
    const int earlier = work.outer.begin / kKeys;
    DescendingSteps<kQueries> steps(pass, work);
    for (Step step; steps.Next(step);) {
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice, number.Advance(1)) {
        if (number.writer() != writer) continue;
        const int64_t index = sums.FirstSlice(work.row, step.head, step.begin) + slice;
        if (earlier > 0) sums.AwaitTerms(index, earlier);
        FenceGlobalProxyAsync();
        storage.full[writer].Await(number.full_parity());
        const QuerySums::Slice& from = storage.slices[slice];
        earlier > 0 ? AddBulk(sums.slices + index, &from, sizeof from)
                    : StoreBulk(sums.slices + index, &from, sizeof from);
        AwaitBulkReads();
        storage.empty[slice].Arrive();
        AwaitBulkWrites();
        FenceGlobalProxyAsync();
        sums.SetTerms(index, earlier + 1);
      }
    }
  });
}

// A consumer warp's part in dQ. In each turn, it multiplies the previous step's dS, and stores that
// product and the current step's dS.
template <class T, class Pipeline>
class QueryTerms {
 public:
  static constexpr int kParts = 4;

  // Starts multiplying dS by this warpgroup's half of the keys, and by the panel of signs.
  __device__ void Start(SliceFragment& slice, const Pipeline& pipeline) const {
    using Keys = Panels<kKeys, QuerySums::kDims>;
    const uint32_t keys =
        SharedAddress(pipeline.outer(0).bytes) + pipeline.warpgroup() * Keys::kPanelBytes;
    slice.ForEach([](float& x, int, int) { asm volatile("" : "=f"(x)); });
    const auto in_scores = storage().d_scores[previous_].Describe();
    const typename Keys::Descriptors in_keys(keys, SharedAddress(storage().signs.bytes) - keys);
    FenceWgmma();
    IssueTransposed<T, false>(slice, in_scores(0, 0), in_keys(0, 0));
#pragma unroll
    for (int key = 16; key < kKeys; key += 16) {
      // The stride to the next panel shrinks, so that all keys share the same signs.
      const uint64_t nearer = key * kPanelRowBytes / 16 << 16;
      IssueTransposed<T, true>(slice, in_scores(key, 0), in_keys(key, 0) - nearer);
    }
    CommitWgmma();
  }

  __device__ void StoreScores(const Rounded<T, kQueries>& d_scores, int warp_index) const {
    storage().d_scores[previous_ ^ 1].Store(warp_index * kFragmentRows, d_scores);
  }

  __device__ void AwaitRoom(const Pipeline& pipeline) const {
    storage().empty[pipeline.warpgroup()].Await(number_.empty_parity());
  }

  __device__ void StorePart(const SliceFragment& slice, const Pipeline& pipeline, int part) const {
    QuerySums::Slice& to = storage().slices[pipeline.warpgroup()];
    const uint32_t thread = threadIdx.x % kWarpgroupThreads;
    const float* at = slice.at + 8 * part;
    to.d_query[2 * part][thread] = {at[0], at[1], at[2], at[3]};
    to.d_query[2 * part + 1][thread] = {at[4], at[5], at[6], at[7]};
    if (part == kParts - 1 && thread % kQuad == 0)
      to.d_score_sums[thread / kQuad] = {at[8], at[9], at[10], at[11]};
  }

  // Makes the stores visible to wgmma and TMA, and hands the slice to a writer if it is one.
  __device__ void EndTurn(const Pipeline& pipeline, bool has_slice) {
    previous_ ^= 1;
    FenceProxyAsync();
    if (has_slice) {
      storage().full[SliceNumber{number_.value + pipeline.warpgroup()}.writer()].Arrive();
      number_.Advance(kSlices);
    }
    pipeline.EndTurn();
  }

 private:
  __device__ static auto& storage() { return Storage<Pipeline>::Get(); }

  SliceNumber number_{0};  // Of the first warpgroup's next slice.
  int previous_ = 0;       // The buffer of the previous step's dS.
};

template <class Warp>
__device__ void NoteDominantKeys(Fragment<kQueries>& weights, const Warp& warp,
                                 const QuerySums& sums, int row, const Step& step) {
  if (!HasDominantWeight(weights)) return;
  DominantTerm* first = sums.DominantTerms(row, step.head) + step.origin + FirstFragmentColumn();
  const int keys[] = {warp.position(0), warp.position(1)};
  weights.ForEach([&](float weight, int thread_row, int column) {
    // As two words, because pairs of registers would spill.
    asm volatile(
        "{ .reg .pred dominates; setp.gt.f32 dominates, %2, %3;\n"
        "@dominates st.global.s32 [%0], %1; @dominates st.global.f32 [%0 + 4], %2; }" ::"l"(first +
                                                                                            column),
        "r"(keys[thread_row]), "f"(weight), "f"(kDominantWeight));
  });
}

template <class T, class Pipeline>
__device__ void Consume(const AttentionPass& pass, const Gradients& gradients,
                        const QuerySums& sums, QueryTerms<T, Pipeline>& query_terms,
                        Pipeline& pipeline, const WorkTile& work, int warp_index) {
  const KeyValueGradients<T, Pipeline::kIsGeneral> warp(pass, work, warp_index);
  Fragment<QuerySums::kDims> d_key = {}, d_value = {};
  if (!pipeline.is_empty()) {
    // Past the row's length, keys and values may hold NaN, which would reach dQ.
    if (const int keys = work.band.outer_end - work.outer.begin; Uniform(keys < kKeys))
      pipeline.ClearFrom(keys, pipeline.outer(0)), pipeline.ClearFrom(keys, pipeline.outer(1));
    Fragment<kQueries> scores, d_scores;
    SliceFragment slice;
    ColumnStats<typename Pipeline::Memory::Info> stats;
    bool needs_mask, is_last;
    const auto finish_matmuls = [&](const auto& state) {
      needs_mask = Uniform(state.info().step.needs_mask), is_last = Uniform(state.info().is_last);
      stats.Load(state.info());
      AwaitMatmuls<0>(scores, d_scores);
    };
    auto state = pipeline.NextState();
    state.AwaitFirst(), state.AwaitSecond();
    // In the other order, ptxas does not give `slice` the registers of `scores`, and runs out.
    pipeline.StartDotProducts(T{}, d_scores, 1, state.second());
    pipeline.StartDotProducts(T{}, scores, 0, state.first());
    finish_matmuls(state);
    for (bool is_first = true;; is_first = false) {
      const Step& published = state.info().step;
      warp.Differentiate(
          scores, d_scores, {published.head, published.begin, published.origin, needs_mask}, stats,
          [&](auto& weights) { NoteDominantKeys(weights, warp, sums, work.row, published); });
      const auto weights = PinRounded<T>(scores), rounded_d_scores = PinRounded<T>(d_scores);
      // A wait within the turn would queue behind its stores, and leave the tensor cores idle.
      if (!is_last) state.Next().AwaitFirst();
      pipeline.AwaitTurn();
      // The first step multiplies stale scores, since a branch would serialize the wgmmas.
      query_terms.Start(slice, pipeline);
      StartAccumulating(d_value, weights, state.second(), 0, [&](int i) {
        if (i == 1) query_terms.StoreScores(rounded_d_scores, warp_index);
      });
      query_terms.AwaitRoom(pipeline);
      AwaitMatmuls<1>(slice);
      StartAccumulating(d_key, rounded_d_scores, state.first(), 0,
                        [&](int part) { query_terms.StorePart(slice, pipeline, part); });
      // This branch also keeps ptxas from starting the next scores before `slice` is free.
      if (is_last) {
        query_terms.EndTurn(pipeline, !is_first);
        AwaitMatmuls<0>(d_key, d_value);
        break;
      }
      const auto next = pipeline.NextState();
      pipeline.StartDotProducts(T{}, scores, 0, next.first());
      AwaitMatmuls<1>(d_key, d_value);
      state.ReleaseSecond(), state.ReleaseFirst();
      next.AwaitSecond();
      pipeline.StartDotProducts(T{}, d_scores, 1, next.second());
      query_terms.EndTurn(pipeline, !is_first);
      finish_matmuls(next);
      state = next;
    }
    state.ReleaseSecond(), state.ReleaseFirst();
    pipeline.AwaitTurn();
    query_terms.Start(slice, pipeline);
    AwaitMatmuls<0>(slice);
    pipeline.ReleaseOuter();
    query_terms.AwaitRoom(pipeline);
#pragma unroll
    for (int part = 0; part < query_terms.kParts; ++part)
      query_terms.StorePart(slice, pipeline, part);
    query_terms.EndTurn(pipeline, true);
  }
  warp.Finish(d_key, d_value, gradients, 0);
}

template <class T, class Pipeline>
__global__ __launch_bounds__(Pipeline::kThreads, 1) void HopperSinglePassKernel(
    const __grid_constant__ AttentionPass pass, const __grid_constant__ TileScheduler scheduler,
    const __grid_constant__ TmaSources sources, const __grid_constant__ Gradients gradients,
    const __grid_constant__ QuerySums sums) {
  Storage<Pipeline>::Get().template Init<T>();
  ReleaseNextKernel();
  QueryTerms<T, Pipeline> query_terms;
  Pipeline::template Run<T>(
      pass, scheduler, sources, &gradients,
      [&](Pipeline& pipeline, const WorkTile& work, int warp) {
        Consume<T>(pass, gradients, sums, query_terms, pipeline, work, warp);
      },
      [&](int writer) { WriteSlices<Pipeline>(pass, sums, writer); });
}

}  // namespace

void HopperSinglePass(const Gpu& gpu, const AttentionPass& pass, const Gradients& gradients,
                      const QuerySums& sums) {
  const Problem& problem = pass.problem;
  WithHalf(problem.query.type, [&]<class T>(T) {
    WithGenerality(pass, [&]<bool kIsGeneral>() {
      using Pipeline = HopperPipeline<SinglePassConfig(kIsGeneral)>;
      Pipeline::template Start<Storage<Pipeline>>(
          gpu, HopperSinglePassKernel<T, Pipeline>, pass, {problem.key, problem.value},
          {problem.query, gradients.d_out}, gradients, sums);
    });
  });
}

}  // namespace jaxops::attention
