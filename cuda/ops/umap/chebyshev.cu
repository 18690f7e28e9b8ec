// The steps of chebyshev.h on the GPU: a CSR matrix times a block of vectors (planes, vertices,
// width).
//
// A warp handles a few consecutive vertices in one plane. Their edges are consecutive too, and are
// divided evenly among the lanes regardless of vertex. Each lane gathers its edges' terms into
// shared memory. A few lanes then add up each vertex's terms, in an order that depends only on that
// vertex's edges.
#include "ops/umap/chebyshev.h"
#include "ops/umap/rounds.cuh"

namespace jaxops::umap {
namespace {

// Bypasses L1, to leave that cache to the gathers.
template <class T>
__device__ Transition<T> LoadOnce(const Transition<T>* transition) {
  using Words = std::conditional_t<sizeof(T) == 4, int2, int4>;
  return BitCast<Transition<T>>(__ldcg(reinterpret_cast<const Words*>(transition)));
}

template <class T, int kWidth, int kRows>
struct WarpStep : ChebyshevStep<T> {
  using Values = Point<T, kWidth>;

  // With the usual neighbourhoods, one pass takes all of a warp's edges.
  static constexpr int kLoads = kRows, kStaged = kLoads * kWarp;
  static constexpr int kLanesPerRow = kWarp / kRows;
  static constexpr int kWarpBytes = kStaged * sizeof(Values);
  // The most that leave each thread the registers that it needs.
  static constexpr int kMaxWarps = kWarpBytes <= 1024 ? 32 : Min(24, (64 << 10) / kWarpBytes);

  struct Transitions {
    Transition<T> at[kLoads];
  };

  struct Fetched {
    int32_t vertex, plane;
    const Transition<T>* edges;  // The warp's edges.
    uint32_t count;              // How many they are.
    uint32_t begin, end;         // The vertex's edges among them.
    Transitions transitions;     // The first kStaged of the warp's.
  };

  __device__ Transitions FetchTransitions(const Transition<T>* edges, uint32_t first,
                                          uint32_t end) const {
    Transitions fetched;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t edge = first + i * kWarp + Lane();
      fetched.at[i] = edge < end ? LoadOnce(edges + edge) : Transition<T>{};
    }
    return fetched;
  }

  __device__ Fetched Fetch(int item) const {
    const int32_t vertices = this->matrix.vertices, tiles = (vertices + kRows - 1) / kRows;
    const int32_t plane = item < tiles ? 0 : item / tiles;
    const int32_t vertex = (item - plane * tiles) * kRows + Lane() / kLanesPerRow;
    const int64_t begin = this->matrix.offsets[Min(vertex, vertices)];
    const int64_t first = __shfl_sync(kAllLanes, begin, 0);
    const uint32_t end = this->matrix.offsets[Min(vertex + 1, vertices)] - first;
    const uint32_t count = __shfl_sync(kAllLanes, end, kWarp - 1);
    const Transition<T>* edges = this->matrix.transitions + first;
    return {vertex,
            plane,
            edges,
            count,
            static_cast<uint32_t>(begin - first),
            end,
            FetchTransitions(edges, 0, count)};
  }

  __device__ void Gather(const T* plane, const Transitions& transitions, Values* terms) const {
    Values others[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) others[i] = Values::Load(plane, transitions.at[i].neighbor);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) others[i].at[j] *= transitions.at[i].probability;
      terms[i * kWarp + Lane()] = others[i];
    }
  }

  __device__ void Work(int, Fetched tile) const {
    const int64_t plane_start = int64_t{tile.plane} * this->matrix.vertices;
    const int64_t index = plane_start + tile.vertex;
    const bool finishes = tile.vertex < this->matrix.vertices && Lane() % kLanesPerRow == 0;
    typename ChebyshevStep<T>::template Iterates<Values> iterates = {};
    if (finishes) iterates = this->template LoadIterates<Values>(index);
    Values* const terms = WarpShared<Values>(kStaged);
    Values neighbor_mean = {};
    uint32_t edge = tile.begin + Lane() % kLanesPerRow;
    for (uint32_t first = 0; first < tile.count; first += kStaged) {
      Gather(this->current + plane_start * kWidth, tile.transitions, terms);
      const uint32_t next = first + kStaged;
      if (next < tile.count) tile.transitions = FetchTransitions(tile.edges, next, tile.count);
      __syncwarp();
#pragma unroll 4
      for (; edge < Min(tile.end, next); edge += kLanesPerRow) {
        const Values term = terms[edge - first];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) neighbor_mean.at[j] += term.at[j];
      }
      __syncwarp();
    }
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      neighbor_mean.at[j] = GroupSum(neighbor_mean.at[j], kLanesPerRow);
    if (finishes) this->Finish(index, iterates, neighbor_mean);
  }
};

template <class T, int kRows>
void RunWarpSteps(const Gpu& gpu, const ChebyshevStep<T>& first, int count) {
  const int items = first.planes.count * CeilDiv(first.matrix.vertices, kRows);
  if (first.planes.width == 2) {
    RunRounds(gpu, WarpStep<T, 2, kRows>{first}, count, items);
  } else {
    RunRounds(gpu, WarpStep<T, 4, kRows>{first}, count, items);
  }
}

}  // namespace

template <class T>
void RunSteps(const Gpu& gpu, ChebyshevStep<T> first, int count) {
  // The edges of a larger graph do not fit in the cache, so it needs more loads in flight.
  constexpr int kMaxCachedVertices = 1 << 17;
  const bool cached = first.matrix.vertices <= kMaxCachedVertices;
  (cached ? RunWarpSteps<T, 4> : RunWarpSteps<T, 8>)(gpu, first, count);
}

template void RunSteps(const Gpu&, ChebyshevStep<float>, int);
template void RunSteps(const Gpu&, ChebyshevStep<double>, int);

}  // namespace jaxops::umap
