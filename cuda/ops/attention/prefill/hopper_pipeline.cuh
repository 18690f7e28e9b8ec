// The skeleton of the Hopper kernels, which are persistent and warp-specialized as in
// FlashAttention-3. A block stays on its SM until the work tiles run out. One producer warp loads
// tiles with TMA. The consumer warpgroups have 64 outer positions each, and only compute.
#pragma once

#include <numeric>

#include "ops/attention/prefill/hopper_producer.cuh"

namespace jaxops::attention {

// Launches and runs the pipeline. An instance holds the state of one consumer warp.
template <PipelineConfig kConfig>
class HopperPipeline {
 public:
  static constexpr int kDims = kConfig.dims, kStep = kConfig.step,
                       kThreads = (kConfig.warpgroups + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConfig.gathers           ? 72
                                            : kConfig.warpgroups == 2 ? 40
                                                                      : 32;
  // What one thread of each warpgroup has at the launch, taken together.
  static constexpr int kAllRegisters =
      512 / (kConfig.warpgroups + 1) / 8 * 8 * (kConfig.warpgroups + 1);
  static constexpr int kRegisters =
      (kAllRegisters - kProducerRegisters) / kConfig.warpgroups / 8 * 8;
  static constexpr int kOuterRows = kConfig.outer_rows();
  // Accumulator dimensions per warpgroup.
  static constexpr int kSliceDims = kConfig.second_dims() / kConfig.slices;
  static constexpr bool kKeysOuter = kConfig.keys_outer, kIsGeneral = kConfig.is_general,
                        kGathers = kConfig.gathers;
  static constexpr bool kSecondHasOneStage = kConfig.second_stages == 1;

  using Memory = SharedStorage<kConfig>;
  using State = PipelineState<kConfig>;

  // A kernel that needs more shared memory gives a Storage that begins with Memory.
  template <class Storage = Memory, class Kernel, class... Extra>
  static void Start(const Gpu& gpu, Kernel kernel, const AttentionPass& pass,
                    std::initializer_list<Heads> outer, std::initializer_list<Heads> inner,
                    const Extra&... extra) {
    TmaSources sources{};
    const auto describe = [](std::initializer_list<Heads> arrays, int rows, TmaSource* source) {
      for (const Heads& x : arrays)
        *source++ = {MapPanels(x.data, {x.dims, x.heads, x.tokens, x.rows}, rows), x.rows};
    };
    describe(outer, kConfig.outer_rows(), sources.outer);
    sources.box_rows =
        pass.problem.pages.table.present() ? std::gcd(pass.problem.pages.size, kStep) : kStep;
    if (!kGathers) describe(inner, sources.box_rows, sources.inner);
    const int max_blocks = Multiprocessors();
    TileScheduler scheduler(gpu, pass.problem, pass.packed_tiles, kKeysOuter, kConfig.outer_rows(),
                            max_blocks);
    if (kConfig.writers > 0) scheduler.Stagger(StepsPerKeyTile(pass.problem, kStep), max_blocks);
    scheduler.RestrictTo(pass.only_heads, pass.problem);
    const bool clears_counter = !pass.counter_is_zero && scheduler.max_work_tiles() > max_blocks;
    if (clears_counter) ClearAhead(gpu, pass.counter, 1);
    static_assert(sizeof(Storage) <= 227 << 10);
    const Grid grid{Min(scheduler.max_work_tiles(), max_blocks), kThreads, sizeof(Storage),
                    clears_counter};
    Launch(gpu, grid, kernel, pass, scheduler, sources, extra...);
  }

  // For every work tile, each consumer warp calls consume(pipeline, work, its warp index within the
  // tile). One lane of each writer warp calls write(its index) once.
  template <class T, class Consume, class... Write>
  __device__ static void Run(const AttentionPass& pass, const TileScheduler& scheduler,
                             const TmaSources& sources, const Gradients* gradients, Consume consume,
                             Write... write) {
    constexpr int kConsumerWarps = kConfig.warpgroups * kWarpgroupWarps;
    constexpr int kOtherGatherers = kGathers ? kWarpgroupThreads - 1 : 0;
    Memory& memory = Memory::Get();
    if (threadIdx.x == 0) {
      memory.outer_ring.Init(kConsumerWarps * kWarp + kConfig.writers);
      memory.first_ring.Init(kConsumerWarps * kWarp, kKeysOuter ? kWarp : kOtherGatherers);
      memory.second_ring.Init(kConsumerWarps * kWarp, kOtherGatherers);
    }
    __syncthreads();
    const int warp = Uniform<int>(threadIdx.x / kWarp);
    if (warp >= kConsumerWarps) {
      GiveUpRegisters<kProducerRegisters>();
      if (kGathers || warp == kConsumerWarps) {
        Producer<T, kConfig>(pass, sources, gradients).Run(scheduler);
      } else if (warp <= kConsumerWarps + kConfig.writers && ElectOne()) {
        (write(warp - kConsumerWarps - 1), ...);
      }
    } else {
      TakeRegisters<kRegisters>();
      HopperPipeline pipeline(warp / kWarpgroupWarps);
      if (pipeline.warpgroup_ == kConfig.warpgroups - 1) pipeline.EndTurn();
      for (;; pipeline.NextWorkTile()) {
        memory.outer_ring.AwaitFull(pipeline.outer_cursor_);
        if (Uniform(pipeline.work_info().is_end)) break;
        if (pipeline.is_empty()) pipeline.ReleaseOuter();
        consume(pipeline, pipeline.work_info().work, warp % (kOuterRows / kFragmentRows));
      }
    }
  }

  // A writer calls visit(work) for every work tile of the block that has steps.
  template <class Visit>
  __device__ static void ForEachWorkTile(Visit visit) {
    for (HopperPipeline reader(0);; reader.NextWorkTile()) {
      Memory::Get().outer_ring.AwaitFull(reader.outer_cursor_);
      const auto [work, is_end, is_empty] = reader.work_info();
      if (is_end) return;
      reader.ReleaseOuter();
      if (!is_empty) visit(work);
    }
  }

  __device__ int warpgroup() const { return warpgroup_; }
  __device__ auto& outer(int i) const { return Memory::Get().outer[outer_cursor_.index][i]; }
  __device__ bool is_empty() const { return Uniform(work_info().is_empty); }
  __device__ void ReleaseOuter() const { Memory::Get().outer_ring.Release(outer_cursor_); }

  __device__ int first_slice_dim() const {
    return kConfig.slices == 1 ? 0 : warpgroup_ * kWarpgroupRows / kOuterRows * kSliceDims;
  }

  template <class Tile>
  __device__ void ClearFrom(int row, Tile& tile) const {
    tile.ClearFrom(row, 1 + kConfig.warpgroups + warpgroup_);
  }

  __device__ State NextState() {
    const State state = state_;
    state_ = state_.Next();
    return state;
  }

  // Ping-pong scheduling: the consumer warpgroups take turns to issue their matmuls. Otherwise they
  // fall into lockstep, and all compute exponentials while the tensor cores sit idle.
  __device__ void AwaitTurn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup_), "n"(2 * kWarpgroupThreads) : "memory");
  }

  __device__ void EndTurn() const {
    const int next = warpgroup_ + 1 < kConfig.warpgroups ? warpgroup_ + 1 : 0;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroupThreads) : "memory");
  }

  // Starts multiplying this warpgroup's rows of outer tile i by the transpose of `tile`.
  template <class T>
  __device__ void StartDotProducts(T, Fragment<kStep>& products, int i,
                                   const typename Memory::FirstTile& tile) const {
    StartMatmul<T>(products, outer(i), warpgroup_ * kWarpgroupRows % kOuterRows, tile);
  }

 private:
  __device__ explicit HopperPipeline(int warpgroup) : warpgroup_(warpgroup) {}

  __device__ const auto& work_info() const { return Memory::Get().work_infos[work_cursor_.index]; }

  __device__ void NextWorkTile() {
    outer_cursor_ = outer_cursor_.Next(), work_cursor_ = work_cursor_.Next();
  }

  int warpgroup_;
  Cursor<kConfig.outer_stages> outer_cursor_;
  Cursor<Memory::kWorkInfos> work_cursor_;
  State state_;
};

}  // namespace jaxops::attention
