#include "ops/umap/interpolation.h"

#include <utility>

#include "common/slicer.h"
#include "ops/umap/constants.h"
#include "ops/umap/noise.h"

namespace jaxops::umap {
namespace {

// A thread group moves a few coordinates of one vertex.
struct Sweep {
  static constexpr int kChunk = 4;

  Graph<float> graph;
  int dims;
  const uint32_t* seed;
  float *from, *to;
  float jitter = 0;

  JAXOPS_HD int chunks() const { return CeilDiv(dims, kChunk); }

  template <class Group>
  JAXOPS_HD void operator()(int64_t item, Group group) const {
    const int64_t v = chunks() == 1 ? item : item / chunks(), end = graph.offsets[v + 1];
    const int first = (item - v * chunks()) * kChunk;
    float total = 0, sums[kChunk] = {};
    for (int64_t edge = graph.offsets[v] + group.rank(); edge < end; edge += Group::kSize) {
      const float weight = graph.weights[edge];
      const float* other = from + int64_t{graph.neighbors[edge]} * dims + first;
      total += weight;
      JAXOPS_UNROLL
      for (int j = 0; j < kChunk; ++j) {
        if (first + j < dims) sums[j] += weight * other[j];
      }
    }
    total = group.Sum(total);
    JAXOPS_UNROLL
    for (int j = 0; j < kChunk; ++j) {
      if (first + j >= dims) break;
      const float own = from[v * dims + first + j], sum = group.Sum(sums[j]);
      const float moved = total > 0 ? (own + sum / total) / 2 : own;
      if (group.rank() == 0) to[v * dims + first + j] = moved + jitter * Noise(*seed, v, first + j);
    }
  }
};

void Interpolate(const Device& device, const Interpolation& op, int64_t element, float* spare) {
  const int32_t* parents = op.parents.batched<const int32_t>()[element];
  const float* coarse = op.coarse.batched<const float>()[element];
  Sweep sweep{op.graph.view<float>(element), static_cast<int>(op.coarse.dim(1)),
              op.seed.batched<const uint32_t>()[element], op.positions.batched<float>()[element],
              spare};
  if (op.sweeps % 2) std::swap(sweep.from, sweep.to);
  ForEach(device, op.positions.size(), [=] JAXOPS_HD(int64_t i) {
    sweep.from[i] = coarse[int64_t{parents[i / sweep.dims]} * sweep.dims + i % sweep.dims];
  });
  for (int64_t done = 1; done <= op.sweeps; ++done, std::swap(sweep.from, sweep.to)) {
    if (done == op.sweeps) sweep.jitter = kJitter;
    ForEachWithGroup(device, sweep.graph.vertices * sweep.chunks(), sweep);
    Checkpoint(device, 1.0 * done / op.sweeps);
  }
}

}  // namespace

void Interpolation::Run(const Device& device, Arena scratch) const {
  float* spare = scratch.take<float>(positions.size());
  for (int64_t element = 0; element < positions.batch; ++element) {
    Interpolate(device, *this, element, spare);
  }
}

}  // namespace jaxops::umap
