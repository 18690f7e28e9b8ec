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
  static constexpr int kStep = kHasBytes && !kIsWide ? kDecodeByteStepKeys : Decoding::kStepKeys;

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
              slice_ * block_.stages * kStageBytes),
        bytes_(problem_.key.scales) {}

  __device__ void Run() {
    if (!Locate(query_tile_ - member_)) return;
    const auto [begin, end] = keys_;
    const RowCoords coords = Coords();
    OnlineSoftmax<T> softmax;
    Fragment<kDims> sums = {};
    const Source source = SourceOfRow();
    int next_slot = CachedSlot(source, begin + Lane() % kStep);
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
        if (!kIsWide || DimsLeft(problem_.value) > 0) AddValues(sums, scores, softmax, keys);
        Sync();
      }
      if (const int ahead = origin + lead; ahead < end) {
        FetchStep(keys, source, ahead, next_slot);
        // Looking up the slot one step early hides the latency of the page table.
        next_slot = CachedSlot(source, ahead + kStep + Lane() % kStep);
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
  JAXOPS_HD static constexpr WideBlock OneWarp() { return {1, 1, kDecodeStages}; }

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
  __device__ StoredHead Sliced(const Heads& array, StoredHead head) const {
    if (head.elements) head.elements += slice_ * kDims * array.element_bytes();
    return head;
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

  __device__ void AddValues(Fragment<kDims>& sums, Fragment<kStep>& weights,
                            const OnlineSoftmax<T>& softmax, Tile keys) {
    if constexpr (kHasBytes) {
      const float* scales = ScalesIn(keys);
      bytes_.AddValues(sums, weights, softmax, keys.From(kStep), problem_.key.byte_type,
                       DimsLeft(problem_.value), scales ? scales + kStep : nullptr);
    } else {
      softmax.Rescale(sums);
      AddWeightedRows<T>(sums, weights, keys.From(kStep));
    }
  }

  // This lane's part of this head, in the first slot of the row or of its pool.
  struct Source {
    StoredHead key, value;
    const int32_t* pages;
    int rotation;
    int end;  // Of the positions that may be read relative to these.
  };

  __device__ Source SourceOfRow() const {
    const bool is_paged = problem_.pages.table.present();
    const auto first = [&](const Heads& array) {
      const int64_t slot = array.Slot(is_paged ? problem_.FirstPage(array, row_) : row_, 0);
      const StoredHead head = Sliced(array, StoredHead::At({&array, slot}, key_head_));
      return StoredHead{head.elements + Tile::LaneByte(), head.scale};
    };
    const int end = problem_.appends() ? Min(keys_.end, band_.high) : keys_.end;
    const bool is_usable =
        job_.kv_is_aligned && (problem_.key.slot_bytes() | problem_.value.slot_bytes()) >> 31 == 0;
    return {first(problem_.key), first(problem_.value),
            is_paged ? problem_.pages.table.Row(row_) : nullptr, problem_.Rotation(row_),
            is_usable ? end : 0};
  }

  // The slot of a position relative to the source, or -1 if it needs HeadAt.
  __device__ int CachedSlot(const Source& source, int position) const {
    if (position >= source.end) return -1;
    const int index = problem_.Rotated(position, source.rotation);
    const int64_t slot = source.pages ? problem_.pages.SlotInPool(source.pages, index) : index;
    return slot >> 31 == 0 ? slot : -1;
  }

  // Calls fetch(a, b) for this lane's rows a + b of a step, where a is the same in all lanes. The
  // tiles of a wide block share them out.
  template <class Fetch>
  __device__ void ForEachRow(Fetch fetch) const {
#pragma unroll(kIsWide ? 1 : kStep / kLaneGroups)
    for (int base = member_ * kLaneGroups; base < kStep; base += block_.tiles * kLaneGroups)
      fetch(base, Lane() / kFetchLanes);
  }

  __device__ void FetchScale(Tile keys, bool is_value, const float* scale, bool exists) const {
    if (kHasBytes && problem_.key.scales && member_ == 0 && Lane() < kStep)
      CopyWordAsyncOrZero(SharedAddress(ScalesIn(keys) + is_value * kStep + Lane()), scale, exists);
  }

  // A 32-bit multiplication, where the compiler would multiply 64 bits.
  __device__ static const char* Advance(const char* address, uint32_t count, uint32_t stride) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
    return address;
  }

  __device__ void FetchStep(Tile keys, const Source& source, int origin, int lane_slot) const {
    if (__any_sync(kAllLanes, lane_slot < 0)) return FetchAnyStep(keys, origin);
    ForEachRow([&](int base, int lane_group) {
      const uint32_t slot = __shfl_sync(kAllLanes, lane_slot, base + lane_group);
      // Rows that are 8 apart share their swizzle, so an unrolled loop needs few addresses.
      const int octets = kIsWide ? 0 : base / 8, row = base - 8 * octets + lane_group;
      const auto copy = [&](const Heads& array, const char* first, int more_octets) {
        keys.template CopyLanePart<true>(row, Advance(first, slot, array.slot_bytes()),
                                         Max(DimsLeft(array), 0), octets + more_octets);
      };
      copy(problem_.key, source.key.elements, 0);
      copy(problem_.value, source.value.elements, kStep / 8);
    });
    const int64_t index = int64_t{lane_slot} * problem_.key.heads;
    FetchScale(keys, false, source.key.scale + index, true);
    FetchScale(keys, true, source.value.scale + index, true);
  }

  // For a step with new or missing tokens, or with heads that are not aligned.
  __device__ void FetchAnyStep(Tile keys, int origin) const {
#pragma unroll 1
    for (int is_value = 0; is_value < 2; ++is_value) {
      const Heads& array = is_value ? problem_.value : problem_.key;
      const StoredHead head = Sliced(array, HeadAt(is_value, origin + Lane() % kStep));
      ForEachRow([&](int base, int lane_group) {
        FetchHead(keys.From(is_value * kStep), base + lane_group, head.elements, array,
                  job_.kv_is_aligned);
      });
      FetchScale(keys, is_value, head.scale, head.elements);
    }
  }

  // Lane i holds the address of row i, or null for a row of zeros.
  template <class To>
  __device__ void FetchHead(To to, int row, const char* lane_head, const Heads& array,
                            bool is_aligned) const {
    const char* head = AddressInLane(lane_head, row);
    const int count = head ? Max(DimsLeft(array), 0) : 0;
    is_aligned ? to.template Copy<true>(row, head, count)
               : to.Convert(row, head, count, array.type);
  }

  __device__ void FetchQueries() {
    const Heads& query = problem_.query;
    const int token = Token(Lane());
    const int64_t slot = token < band_.outer_end ? problem_.TokenSlot(query, row_, token) : -1;
    const char* head = Sliced(query, StoredHead::At({&query, slot}, Head(Lane()))).elements;
    if constexpr (kHasBytes) {
      bytes_.FetchQueries(queries_, head, query.type, DimsLeft(query));
    } else {
#pragma unroll
      for (int base = 0; base < kFragmentRows; base += kLaneGroups)
        FetchHead(queries_, base + Lane() / kFetchLanes, head, query, query.is_aligned());
    }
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
  ByteProducts<T, kDims, kStep> bytes_;
};

}  // namespace jaxops::attention
