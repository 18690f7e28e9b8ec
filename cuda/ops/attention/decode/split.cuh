// The first phase of split-KV decoding: a warp attends one query tile to one split of a row's keys
// and values. plan.cuh defines the terms.
#pragma once

#include "ops/attention/decode/byte_products.cuh"
#include "ops/attention/decode/split_task.cuh"

namespace jaxops::attention {

// T is the dtype of the query, and Stored is that of the keys and values. If they are bytes, T is
// as in ByteProducts. With kIsWide, the whole block runs one task: see WideBlock.
template <class T, class Stored, int kDims, bool kIsWide = false>
class SplitAttention : SplitTask {
 public:
  static constexpr bool kHasBytes = kIsSame<Stored, Byte>;
  static constexpr int kStep = Decoding::kStepKeys;

  JAXOPS_HD static constexpr int SharedBytes(WideBlock block = OneWarp()) {
    return block.slices * (block.tiles * kWarpBytes + block.stages * kStageBytes);
  }

  __device__ SplitAttention(const Decoding& job, unsigned task, char* shared)
      : SplitTask(job, task, kIsWide ? job.block.tiles : 1,
                  kIsWide ? Uniform<int>(threadIdx.x / kWarp / job.block.slices) : 0),
        block_(kIsWide ? job.block : OneWarp()),
        slice_(kIsWide ? Uniform<int>(threadIdx.x / kWarp % block_.slices) : 0),
        member_(kIsWide ? query_tile_ % block_.tiles : 0),
        queries_{shared + (member_ * block_.slices + slice_) * kWarpBytes},
        ring_(shared + block_.slices * block_.tiles * kWarpBytes +
              slice_ * block_.stages * kStageBytes) {}

  __device__ void Run() {
    if (!Locate(query_tile_ - member_)) return;
    const auto [begin, end] = keys_;
    const RowCoords coords = Coords();
    OnlineSoftmax<T> softmax;
    Fragment<kDims> sums = {};
    const Source source = SourceOfLane();
    StoredHead next = HeadAt(source, begin + Lane() % kStep, end);
    const int lead = block_.stages * kStep;
    // The first iterations only fill the ring buffer.
    for (int origin = begin - lead, stage = 0; origin < end; origin += kStep) {
      const Tile keys{ring_ + stage * kStageBytes};
      if (origin >= begin) {
        AwaitOldestStage();
        Sync();
        Fragment<kStep> scores = Score(keys);
        ApplyScoreModAndMask<T>(scores, coords, origin);
        softmax.Update(scores, job_.scoring.softmax_scale_log2);
        softmax.Rescale(sums);
        if (!kIsWide || DimsLeft(problem_.value) > 0) AddValues(sums, scores, keys);
        Sync();
      }
      if (const int ahead = origin + lead; ahead < end) {
        FetchStep(keys, next, source.stride);
        // Computing the address one step early hides the latency of the page table.
        next = HeadAt(source, ahead + kStep + Lane() % kStep, end);
      }
      // Loads that wait come after all that do not.
      if (origin + (kHasBytes ? kStep : lead) == begin) FetchQueries();
      CommitCopies();
      stage = stage + 1 < block_.stages ? stage + 1 : 0;
    }
    Store(sums, softmax, coords);
  }

 private:
  // A stage has a step's keys, then its values, and then the scales of both.
  using Tile = Rows<Stored, kDims>;
  static constexpr int kLaneGroups = kWarp / kFetchLanes;
  static constexpr int kStageBytes = 2 * kStep * (Tile::kBytes + kHasBytes * sizeof(float));
  // A warp has its queries, and then its part of the scores.
  static constexpr int kQueryBytes = kFragmentRows * Rows<T, kDims>::kBytes;
  static constexpr int kWarpBytes = kQueryBytes + kIsWide * kFragmentRows * kStep * sizeof(float);
  JAXOPS_HD static constexpr WideBlock OneWarp() {
    return {1, 1, kHasBytes ? kDecodeByteStages : kDecodeStages};
  }

  __device__ static void Sync() { kIsWide ? __syncthreads() : __syncwarp(); }

  __device__ void AwaitOldestStage() const {
    static_assert(WideBlock::kMaxStages == 4);
    block_.stages == 1   ? AwaitCopies<0>()
    : block_.stages == 2 ? AwaitCopies<1>()
    : block_.stages == 3 ? AwaitCopies<2>()
                         : AwaitCopies<3>();
  }

  // The dimensions from this warp's slice on, and the address of that slice in a head.
  __device__ int DimsLeft(const Heads& array) const { return array.dims - slice_ * kDims; }
  __device__ const char* SliceAt(const Heads& array, int64_t slot, int head) const {
    return array.At(slot, head) + slice_ * kDims * array.element_bytes();
  }

  __device__ float* ScalesIn(Tile keys) const {
    return problem_.key.scales ? reinterpret_cast<float*>(keys.From(2 * kStep).memory) : nullptr;
  }

  __device__ Fragment<kStep> Score(Tile keys) const {
    Fragment<kStep> scores = {};
    if constexpr (kHasBytes) {
      bytes_.Score(scores, queries_, keys, problem_.key.byte_type, DimsLeft(problem_.key),
                   ScalesIn(keys));
    } else {
      AddDotProducts(scores, queries_, keys);
    }
    if constexpr (kIsWide) SumOverSlices(scores);
    return scores;
  }

  // Every slice adds in the same order, so they all get the same weights.
  __device__ void SumOverSlices(Fragment<kStep>& scores) const {
    float4* const own = reinterpret_cast<float4*>(queries_.memory + kQueryBytes) + Lane();
    const float* at = scores.at;
    own[0] = {at[0], at[1], at[2], at[3]}, own[kWarp] = {at[4], at[5], at[6], at[7]};
    __syncthreads();
    scores = {};
#pragma unroll
    for (int i = 0; i < 2 * WideBlock::kMaxSlices; ++i) {
      if (i / 2 >= block_.slices) break;
      const float4 part = own[(i / 2 - slice_) * (kWarpBytes / 16) + i % 2 * kWarp];
      float* to = scores.at + i % 2 * 4;
      to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
    }
  }

  __device__ void AddValues(Fragment<kDims>& sums, Fragment<kStep>& weights, Tile keys) {
    if constexpr (kHasBytes) {
      const float* scales = ScalesIn(keys);
      bytes_.AddValues(sums, weights, keys.From(kStep), problem_.key.byte_type,
                       DimsLeft(problem_.value), scales ? scales + kStep : nullptr);
    } else {
      AddWeightedRows<T>(sums, weights, keys.From(kStep));
    }
  }

  // Lane i holds the address of row i, or null for a row of zeros. The rows of `first` come before
  // those of `second`. This warp takes one in `sharers` of the rounds.
  template <int kCount, class To>
  __device__ void FetchHeads(To to, const char* lane_head, const Heads& first, const Heads& second,
                             bool is_aligned, int rank = 0, int sharers = 1) const {
    const auto fetch = [&](int base, auto move) {
      const int i = base + Lane() / kFetchLanes;
      const char* head = AddressInLane(lane_head, i);
      move(i, head, head ? Max(DimsLeft(base < kStep ? first : second), 0) : 0);
    };
    const auto copy = [&](int i, const char* head, int count) {
      to.template Copy<true>(i, head, count);
    };
    if (is_aligned && sharers == 1) {
#pragma unroll
      for (int base = 0; base < kCount; base += kLaneGroups) fetch(base, copy);
      return;
    }
#pragma unroll 1
    for (int base = rank * kLaneGroups; base < kCount; base += sharers * kLaneGroups) {
      fetch(base, [&](int i, const char* head, int count) {
        kIsWide&& is_aligned ? copy(i, head, count) : to.Convert(i, head, count, first.type);
      });
    }
  }

  // Most steps are consecutive slots, whose addresses need not be passed on one by one. Returns
  // whether this is one.
  __device__ bool FetchConsecutive(Tile keys, const char* lane_head, int64_t lane_stride) const {
    const char* first = lane_head - Lane() % kStep * lane_stride;
    const char* const firsts[] = {AddressInLane(first, 0), AddressInLane(first, kStep)};
    if (!__all_sync(kAllLanes, lane_head && first == (Lane() < kStep ? firsts[0] : firsts[1])))
      return false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Heads& array = i == 0 ? problem_.key : problem_.value;
      const int64_t stride = array.slot_bytes();
      const char* from = firsts[i] + Lane() / kFetchLanes * stride;
#pragma unroll
      for (int base = 0; base < kStep; base += kLaneGroups, from += kLaneGroups * stride)
        keys.template Copy<true>(i * kStep + base + Lane() / kFetchLanes, from, array.dims);
    }
    return true;
  }

  __device__ void FetchStep(Tile keys, StoredHead head, int64_t stride) const {
    if (!(kHasBytes && !kIsWide && job_.kv_is_aligned &&
          FetchConsecutive(keys, head.elements, stride)))
      FetchHeads<2 * kStep>(keys, head.elements, problem_.key, problem_.value, job_.kv_is_aligned,
                            member_, block_.tiles);
    if (kHasBytes && ScalesIn(keys) && member_ == 0)
      CopyWordAsyncOrZero(SharedAddress(ScalesIn(keys) + Lane()), head.scale, head.elements);
  }

  __device__ void FetchQueries() {
    const Heads& query = problem_.query;
    const int token = Token(Lane());
    const char* head = token < band_.outer_end
                           ? SliceAt(query, problem_.TokenSlot(query, row_, token), Head(Lane()))
                           : nullptr;
    if constexpr (kHasBytes) {
      bytes_.FetchQueries(queries_, head, query.type, DimsLeft(query));
    } else {
      FetchHeads<kFragmentRows>(queries_, head, query, query, query.is_aligned());
    }
  }

  // The first 16 lanes compute the addresses of a step's keys, and the others those of its values.
  struct Source {
    // This head in the first slot of the row or pool, and in the first new token.
    StoredHead stored, new_tokens;
    int64_t stride;
    const int32_t* pages;
    int rotation;
  };

  __device__ Source SourceOfLane() const {
    const Heads& stored = Lane() < kStep ? problem_.key : problem_.value;
    const Heads& new_tokens = Lane() < kStep ? problem_.new_key : problem_.new_value;
    const auto head = [&](const Heads& array, int64_t slot) {
      return StoredHead{SliceAt(array, slot, key_head_),
                        array.scales + array.Index(slot, key_head_)};
    };
    const bool is_paged = problem_.pages.table.present();
    return {head(stored, stored.Slot(is_paged ? problem_.FirstPage(stored, row_) : row_, 0)),
            problem_.appends() ? head(new_tokens, problem_.TokenSlot(new_tokens, row_, 0))
                               : StoredHead{},
            stored.slot_bytes(), is_paged ? problem_.pages.table.Row(row_) : nullptr,
            problem_.Rotation(row_)};
  }

  __device__ StoredHead HeadAt(const Source& source, int position, int end) const {
    const auto advance = [&](StoredHead first, int64_t slots) {
      return StoredHead{first.elements + slots * source.stride,
                        first.scale + slots * problem_.key.heads};
    };
    if (position >= end) return {};
    // band_.high is the position of the first query, which is the first new token.
    if (source.new_tokens.elements && position >= band_.high)
      return advance(source.new_tokens, position - band_.high);
    const int index = problem_.Rotated(position, source.rotation);
    const int64_t slot = source.pages ? problem_.pages.SlotInPool(source.pages, index) : index;
    return slot < 0 ? StoredHead{} : advance(source.stored, slot);
  }

  __device__ void Store(const Fragment<kDims>& sums, const OnlineSoftmax<T>& softmax,
                        const RowCoords& coords) const {
    const int first_dim = slice_ * kDims;
#pragma unroll
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      float* const to = StoreStats(softmax.stats(thread_row), coords, thread_row, slice_ == 0);
      if constexpr (kHasBytes) {
        bytes_.Store(sums, thread_row, to + first_dim, to ? job_.sum_dims - first_dim : 0);
      } else {
        StoreSums(sums, thread_row, to, first_dim);
      }
    }
  }

  const WideBlock block_;
  int slice_, member_;
  Rows<T, kDims> queries_;
  char* ring_;
  ByteProducts<T, kDims> bytes_;
};

}  // namespace jaxops::attention
