// The producer warp of the Hopper kernels, and the ring buffers in shared memory that it fills. It
// takes work tiles from an atomic counter, iterates over their steps, and copies each tile with
// TMA.
//
// A step has two inner tiles. The `first` and `second` are keys and values, or queries and d_out
// when keys are the outer axis.
//
// TMA copies whole tiles, but the memory past a row's length may hold NaN, which a weight of 0
// would not cancel. The last step is therefore shifted back to end at the length, and the positions
// that it repeats are masked. A paged tile cannot be shifted. It takes several TMA boxes, and the
// consumers zero the end of the last tile.
//
// The tiles of an 8-bit cache, of a rolling one, and of small pages are gathered instead. Then all
// four warps of the producer's warpgroup iterate over the steps. The first, the leader, does
// everything else too.
#pragma once

#include "common/gpu/hopper.cuh"
#include "ops/attention/hopper_gather.cuh"
#include "ops/attention/prefill/backward_query.cuh"
#include "ops/attention/prefill/step_iterator.cuh"

namespace jaxops::attention {

struct PipelineConfig {
  bool keys_outer;
  bool is_general;  // See AttentionPass.
  int dims;
  int warpgroups;   // Consumer warpgroups.
  int outer_tiles;  // Operand tiles per work tile.
  int step;         // Inner positions per step.
  int outer_stages, first_stages, second_stages;
  // This many warpgroups share the same positions and split the accumulators' dimensions.
  int slices = 1;
  bool reads_pages = false;
  bool gathers = false;  // Whether the inner tiles are filled by TileGather instead of TMA.
  int max_second_dims = kMaxGpuHeadDims;
  // In the single backward pass, this many warps of the producer's warpgroup write results.
  int writers = 0;

  JAXOPS_HD constexpr int outer_rows() const { return warpgroups / slices * kWarpgroupRows; }
  JAXOPS_HD constexpr int second_dims() const { return Min(dims, max_second_dims); }
};

struct TmaSource {
  CUtensorMap map;
  int rows;
};

struct TmaSources {
  TmaSource outer[2], inner[2];
  int box_rows;  // The rows of one TMA copy. Only a paged tile takes several copies.
};

// The description of a step that the producer publishes with its first tile.
template <int kQueries, int kKeys>
struct StepInfo {
  Step step;
  bool is_last, has_large_max;
  // The statistics of the step's queries, if keys are the outer axis. One load reads two columns.
  alignas(8) float large_maxes[kQueries], offsets[kQueries], deltas[kQueries];
  alignas(8) float key_scales[kKeys];  // If the tiles are gathered.
};

template <PipelineConfig kConfig>
struct SharedStorage {
  using OuterTile = Panels<kConfig.outer_rows(), kConfig.dims>;
  using FirstTile = Panels<kConfig.step, kConfig.dims>;
  using SecondTile = Panels<kConfig.step, kConfig.second_dims()>;
  using Info = StepInfo<kConfig.keys_outer ? kConfig.step : 2, kConfig.gathers ? kConfig.step : 2>;

  // The description of a work tile that the producer publishes with its outer tiles.
  struct WorkInfo {
    WorkTile work;
    bool is_end, is_empty;
  };

  // One more than the outer tiles have, because those are released while their WorkInfo is still in
  // use.
  static constexpr int kWorkInfos = kConfig.outer_stages + 1;

  OuterTile outer[kConfig.outer_stages][kConfig.outer_tiles];
  FirstTile first[kConfig.first_stages];
  SecondTile second[kConfig.second_stages];
  Info step_infos[kConfig.first_stages];
  WorkInfo work_infos[kWorkInfos];
  Ring<kConfig.outer_stages> outer_ring;
  Ring<kConfig.first_stages> first_ring;
  Ring<kConfig.second_stages> second_ring;
  int next_index;  // Of a work tile, from the leader to the other producer warps.

  __device__ static SharedStorage& Get() { return *AlignedShared<SharedStorage>(); }
};

// The stages of the two ring buffers that hold one step.
template <PipelineConfig kConfig>
struct PipelineState {
  using Memory = SharedStorage<kConfig>;

  Cursor<kConfig.first_stages> in_first;
  Cursor<kConfig.second_stages> in_second;

  __device__ PipelineState Next() const { return {in_first.Next(), in_second.Next()}; }

  __device__ auto& info() const { return Memory::Get().step_infos[in_first.index]; }
  __device__ auto& first() const { return Memory::Get().first[in_first.index]; }
  __device__ auto& second() const { return Memory::Get().second[in_second.index]; }

  __device__ void AwaitFirst() const { Memory::Get().first_ring.AwaitFull(in_first); }
  __device__ void AwaitSecond() const { Memory::Get().second_ring.AwaitFull(in_second); }
  __device__ void ReleaseFirst() const { Memory::Get().first_ring.Release(in_first); }
  __device__ void ReleaseSecond() const { Memory::Get().second_ring.Release(in_second); }
};

template <class T, PipelineConfig kConfig>
class Producer {
 public:
  // `gradients` is null in the forward pass.
  __device__ Producer(const AttentionPass& pass, const TmaSources& sources,
                      const Gradients* gradients)
      : pass_(pass), sources_(sources), gradients_(gradients) {}

  __device__ void Run(const TileScheduler& scheduler) {
    Memory& memory = Memory::Get();
    Cursor<kConfig.outer_stages> outer;
    Cursor<Memory::kWorkInfos> work_cursor;
    const int work_tiles = scheduler.work_tiles();
    // Where a tile waits for earlier ones, only blocks that are running may hold those.
    for (int index = kIsOrdered ? Broadcast(NextWorkIndex(scheduler)) : blockIdx.x;;
         outer = outer.Next(), work_cursor = work_cursor.Next()) {
      const bool is_end = index >= work_tiles;
      const WorkTile work = is_end       ? WorkTile{}
                            : kIsOrdered ? scheduler.LocateStaggered(pass_.problem, index)
                                         : scheduler.Locate(pass_.problem, index);
      Steps steps(pass_, work);
      Step next;
      bool more = !is_end && steps.Next(next);
      if (kConfig.outer_tiles == 2 && !kConfig.keys_outer && !is_end) PrefetchQueries(work);
      if (kIsOrdered && more) {
        Prefetch<typename Memory::OuterTile>(sources_.outer, work.row, work.head, work.outer.begin);
        Prefetch<typename Memory::FirstTile>(sources_.inner, work.row, next.head, next.begin);
      }
      if (is_leader()) memory.outer_ring.AwaitEmpty(outer);
      if (is_leader() && ElectOne()) {
        const Problem& problem = pass_.problem;
        const bool is_packed = !kConfig.keys_outer && more && problem.is_packed();
        const int row = is_packed ? problem.ElementOf(work.row) : work.row;
        const int first = work.outer.begin + (is_packed ? *problem.query_starts.Row(work.row) : 0);
        memory.work_infos[work_cursor.index] = {work, is_end, !more};
        Barrier& full = memory.outer_ring.Fill(outer, more ? sizeof memory.outer[0] : 0);
        for (int i = 0; more && i < kConfig.outer_tiles; ++i) {
          Fetch(memory.outer[outer.index][i], sources_.outer[i], row, work.head, first, full);
        }
      }
      // A block with no work must not end before the counter is cleared, whose memory is then
      // reused.
      if (is_end) return AwaitPreviousKernel();
      const int key_head = work.head / pass_.problem.group();
      if (!more) index = NextWorkIndex(scheduler);
      while (more) {
        Step step = next;
        if (!is_paged() && !kConfig.gathers)
          step.origin = Min(step.begin, work.band.inner_end - kStep);
        more = steps.Next(next);
        if (!more) index = NextWorkIndex(scheduler);
        if (kIsOrdered && more)
          Prefetch<typename Memory::FirstTile>(sources_.inner, work.row, next.head, next.begin);
        if constexpr (kConfig.gathers) {
          GatherStep(work, key_head, step, !more, steps.seen());
        } else {
          LoadStep(work, kConfig.keys_outer ? step.head : key_head, step, !more);
        }
      }
      index = Broadcast(index);
    }
  }

 private:
  using Memory = SharedStorage<kConfig>;
  static constexpr int kStep = kConfig.step;
  static constexpr bool kIsOrdered = kConfig.writers > 0;
  using Steps = std::conditional_t<kIsOrdered, DescendingSteps<kStep>,
                                   StepIterator<kConfig.keys_outer, kStep>>;

  template <class Tile>
  __device__ static void Fetch(Tile& tile, const TmaSource& source, int row, int head, int first,
                               Barrier& full) {
    tile.Fetch(source.map, head, first, Wrap(row, source.rows), full);
  }

  template <class Tile>
  __device__ static void Prefetch(const TmaSource (&sources)[2], int row, int head, int first) {
    if (!ElectOne()) return;
    for (const TmaSource& source : sources)
      Tile::Prefetch(source.map, head, first, Wrap(row, source.rows));
  }

  __device__ static bool is_leader() {
    return !kConfig.gathers || Uniform(threadIdx.x % kWarpgroupThreads < kWarp);
  }

  // Gives the value of the leader's first lane to all producer threads.
  __device__ static int Broadcast(int index) {
    if (!kConfig.gathers) return Uniform(index);
    constexpr int kBarrier = 15;
    if (threadIdx.x % kWarpgroupThreads == 0) Memory::Get().next_index = index;
    SyncThreads<kBarrier, kWarpgroupThreads>();
    index = Memory::Get().next_index;
    SyncThreads<kBarrier, kWarpgroupThreads>();
    return Uniform(index);
  }

  __device__ bool is_paged() const {
    return kConfig.reads_pages && pass_.problem.pages.table.present();
  }

  // Returns the page of this lane's TMA box of a step, or -1, which TMA reads as zeros.
  __device__ int PageOfBox(const WorkTile& work, const Step& step) const {
    const Pages& pages = pass_.problem.pages;
    const int position = step.origin + Lane() * sources_.box_rows;
    if (position >= Min(step.origin + kStep, work.band.inner_end)) return -1;
    const int page = pages.table.Row(work.row)[position / pages.size];
    return pages.InPool(page) ? page : -1;
  }

  // Starts copying one tile of a step. The whole warp must call this.
  template <class Tile, int kStages>
  __device__ void FetchStep(Tile& tile, const TmaSource& source, int row, int head, int origin,
                            int page, Ring<kStages>& ring, Cursor<kStages> cursor) const {
    if (!is_paged()) {
      if (ElectOne()) Fetch(tile, source, row, head, origin, ring.Fill(cursor, sizeof tile));
      return;
    }
    if (ElectOne()) ring.Fill(cursor, sizeof tile);
    // A pool that vmap does not map serves all elements.
    const int pool = pass_.problem.pages.pool;
    if (page >= 0 && source.rows > pool) page += pass_.problem.ElementOf(row) * pool;
    const int in_page = (origin + Lane() * sources_.box_rows) % pass_.problem.pages.size;
    for (int lane = 0, to = 0; to < kStep; ++lane, to += sources_.box_rows) {
      const int first = __shfl_sync(kAllLanes, in_page, lane),
                from = __shfl_sync(kAllLanes, page, lane);
      if (ElectOne()) tile.Fetch(source.map, head, first, from, ring.full(cursor), to);
    }
  }

  // The consumers read the bias from global memory at a point where nothing hides the latency.
  __device__ void PrefetchBias(const WorkTile& work, const Step& step) const {
    const Problem& problem = pass_.problem;
    const PairwiseArray& bias = problem.bias;
    if (bias.queries <= 1) return;
    const Range inner{step.begin, step.begin + kStep};
    const Range queries = kConfig.keys_outer ? inner : work.outer,
                keys = kConfig.keys_outer ? work.outer : inner;
    const int bytes = BytesOf(problem.bias_type),
              width = Max(Min(keys.end, bias.keys) - keys.begin, 0) * bytes;
    const int64_t first =
        bias.Matrix(work.row, problem.rows_per_element, step.head) * bias.matrix_size() +
        keys.begin;
    for (int query = queries.begin + Lane(); query < Min(queries.end, bias.queries);
         query += kWarp) {
      const char* line = bias.data + (first + int64_t{query} * bias.keys) * bytes;
      for (int offset = 0; offset < width; offset += 128) PrefetchToL2(line + offset);
    }
  }

  __device__ void PrefetchQueries(const WorkTile& work) const {
#pragma unroll 1
    for (int token = work.outer.begin + Lane(); token < Min(work.outer.end, work.band.outer_end);
         token += kWarp)
      BackwardQuery{*gradients_, work.row, token, work.head}.Prefetch();
  }

  // Takes the next work tile from the counter. Only lane 0 gets a valid result.
  __device__ int NextWorkIndex(const TileScheduler& scheduler) const {
    if (kIsOrdered) return Lane() == 0 ? atomicAdd(pass_.counter, 1) : 0;
    if (scheduler.max_work_tiles() == gridDim.x || threadIdx.x % kWarpgroupThreads > 0)
      return gridDim.x;
    AwaitPreviousKernel();
    return gridDim.x + atomicAdd(pass_.counter, 1);
  }

  __device__ void LoadStep(const WorkTile& work, int head, const Step& step, bool is_last) {
    Memory& memory = Memory::Get();
    auto& info = state_.info();
    if (kConfig.is_general) PrefetchBias(work, step);
    const int row = work.row, page = is_paged() ? PageOfBox(work, step) : 0;
    constexpr int kStatsPerLane = kConfig.keys_outer ? kStep / kWarp : 0;
    BackwardStats stats[Max(kStatsPerLane, 1)];
    bool has_large_max = false;
#pragma unroll
    for (int i = 0; i < kStatsPerLane; ++i)
      stats[i] = gradients_->Stats(row, head, step.origin + i * kWarp + Lane());
    memory.first_ring.AwaitEmpty(state_.in_first);
#pragma unroll
    for (int i = 0; i < kStatsPerLane; ++i) {
      info.large_maxes[i * kWarp + Lane()] = stats[i].exponent.large_max;
      info.offsets[i * kWarp + Lane()] = stats[i].exponent.offset;
      info.deltas[i * kWarp + Lane()] = stats[i].delta;
      has_large_max |= stats[i].exponent.has_large_max();
    }
    has_large_max = Uniform(has_large_max);
    if (kConfig.keys_outer) memory.first_ring.full(state_.in_first).Arrive();
    if (ElectOne()) info.step = step, info.is_last = is_last, info.has_large_max = has_large_max;
    FetchStep(state_.first(), sources_.inner[0], row, head, step.origin, page, memory.first_ring,
              state_.in_first);
    memory.second_ring.AwaitEmpty(state_.in_second);
    FetchStep(state_.second(), sources_.inner[1], row, head, step.origin, page, memory.second_ring,
              state_.in_second);
    state_ = state_.Next();
  }

  __device__ void GatherStep(const WorkTile& work, int head, const Step& step, bool is_last,
                             Range seen) {
    Memory& memory = Memory::Get();
    const Problem& problem = pass_.problem;
    using Gather = TileGather<kStep, kConfig.dims>;
    const int position = step.origin + Gather::row();
    const auto await_empty = [&](bool is_value) {
      if (is_value) return memory.second_ring.AwaitEmpty(state_.in_second);
      memory.first_ring.AwaitEmpty(state_.in_first);
      if (threadIdx.x % kWarpgroupThreads == 0)
        state_.info().step = step, state_.info().is_last = is_last;
    };
    const auto tile = [&](bool is_value) -> auto& {
      return is_value ? state_.second() : state_.first();
    };
    const auto publish = [&](bool is_value) {
      FenceProxyAsync();
      (is_value ? memory.second_ring.full(state_.in_second)
                : memory.first_ring.full(state_.in_first))
          .Arrive();
    };
#pragma unroll 1
    for (int is_value = 0; is_value < 2; ++is_value) {
      const StoredHead stored =
          seen.begin <= position && position < seen.end
              ? StoredHead::At(problem.Locate(is_value, work.row, position), head)
              : StoredHead{};
      const Gather heads(stored, (is_value ? problem.value : problem.key).dims);
      if (problem.key.has_bytes()) {
        const float scale = stored.elements && problem.key.scales ? *stored.scale : 1;
        heads.template Widen<T>(tile(is_value), problem.key.byte_type, is_value ? scale : 1,
                                [&] { await_empty(is_value); });
        if (!is_value && Lane() < kStep / kWarpgroupWarps)
          state_.info().key_scales[Gather::row()] = scale;
        publish(is_value);
      } else {
        await_empty(is_value), heads.StartCopy(tile(is_value));
      }
    }
    if (!problem.key.has_bytes()) AwaitCopies<1>(), publish(false), AwaitCopies<0>(), publish(true);
    state_ = state_.Next();
  }

  const AttentionPass& pass_;
  const TmaSources& sources_;
  const Gradients* gradients_;
  PipelineState<kConfig> state_;
};

}  // namespace jaxops::attention
