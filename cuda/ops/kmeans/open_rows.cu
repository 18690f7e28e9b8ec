// Labels the rows that the GPU's products leave open, by their distances in float64.
#include <bit>

#include "ops/kmeans/screen.cuh"

namespace jaxops::kmeans {
namespace {

constexpr int kThreads = 1024;

template <class T>
struct Comparison {
  Screen screen;
  Rows<T> rows;
  Points<T> centres;
  Divider per_element;
  int lanes;  // They share a distance.

  __device__ Nearest Of(int64_t index, int32_t centre) const {
    const auto [element, row] = per_element.Divide(index);
    if (!screen.centres.of(element).lengths[centre].takes_part()) return {};
    const int lane = Lane() & lanes - 1;
    const T *x = rows.at(element, row), *y = centres.from(element)[centre].values;
    double part = 0;
#pragma unroll 8
    for (int64_t j = lane; j < centres.dims; j += lanes)
      part += distances::SquaredDifference{}(x[j], y[j]);
    return {GroupSum(part, lanes, LowBits(lanes) << Lane() - lane), centre};
  }
};

__device__ Nearest OfWarp(Nearest nearest) {
  for (int step = kWarp / 2; step > 0; step /= 2) {
    nearest.Offer({__shfl_xor_sync(kAllLanes, nearest.squares, step),
                   __shfl_xor_sync(kAllLanes, nearest.centre, step)});
  }
  return nearest;
}

// The nearest of all centres, in every lane of a warp. `threads` share them, and this is `thread`.
template <class T>
__device__ Nearest AmongAll(const Comparison<T>& job, int64_t index, int thread, int threads) {
  Nearest nearest;
  for (int centre = thread / job.lanes; centre < job.centres.count; centre += threads / job.lanes)
    nearest.Offer(job.Of(index, centre));
  return OfWarp(nearest);
}

// A group of lanes takes a row with marks. A warp takes one without, as long as all warps get one,
// and blocks share the last of them.
template <class T>
__global__ void __launch_bounds__(kThreads)
    OpenRowsKernel(const __grid_constant__ Comparison<T> job) {
  __shared__ double squares[kThreads / kWarp];
  __shared__ int32_t centres[kThreads / kWarp];
  const Screen& screen = job.screen;
  if (!screen.condition.holds()) return;
  const OpenRows& open = screen.open;
  const OpenRows::Counts counts = *open.counts;
  const uint64_t warps = GlobalThreads() / kWarp, for_warps = counts.unmarked / warps * warps;
  for (uint64_t i = GlobalThread() / kWarp; i < for_warps; i += warps) {
    const int64_t index = open.rows[open.capacity - 1 - i];
    const Nearest nearest = AmongAll(job, index, Lane(), kWarp);
    if (Lane() == 0) screen.labels[index] = nearest.centre;
  }
  for (uint64_t i = for_warps + gridDim.x - 1 - blockIdx.x; i < counts.unmarked; i += gridDim.x) {
    const int64_t index = open.rows[open.capacity - 1 - i];
    Nearest nearest = AmongAll(job, index, threadIdx.x, kThreads);
    if (Lane() == 0)
      squares[threadIdx.x / kWarp] = nearest.squares, centres[threadIdx.x / kWarp] = nearest.centre;
    __syncthreads();
    nearest = OfWarp({squares[Lane()], centres[Lane()]});
    if (threadIdx.x == 0) screen.labels[index] = nearest.centre;
    __syncthreads();
  }
  for (uint64_t i = GlobalThread() / job.lanes; i < counts.marked;
       i += GlobalThreads() / job.lanes) {
    const Marks* all = open.marks + i * OpenRows::kMarks;
    Nearest nearest;
    // All groups of a warp reach their distances together, whichever marks hold them.
    Marks marks = all[0];
    for (int m = 0;; marks.bits &= marks.bits - 1) {
      while (marks.bits == 0 && m + 1 < OpenRows::kMarks) marks = all[++m];
      if (marks.bits == 0) break;
      nearest.Offer(job.Of(open.rows[i], MarkedCentre(marks.tile, m / 2, LowestBit(marks.bits))));
    }
    if (Lane() % job.lanes == 0) screen.labels[open.rows[i]] = nearest.centre;
  }
}

}  // namespace

template <class T>
void Label(const Gpu& gpu, const Screen& screen, const Rows<T>& rows, Points<T> centres) {
  ScreenCentres(gpu, screen);
  const int lanes = std::bit_ceil(Min<uint64_t>(CeilDiv(centres.dims, 8), kWarp));
  Launch(gpu, {Multiprocessors(), kThreads}, OpenRowsKernel<T>,
         Comparison<T>{screen, rows, centres, Divider(screen.count), lanes});
}

template void Label(const Gpu&, const Screen&, const Rows<float>&, Points<float>);
template void Label(const Gpu&, const Screen&, const Rows<double>&, Points<double>);

}  // namespace jaxops::kmeans
