// A thread handles one vertex, and advances through its edges and its draws together.
#include "ops/umap/edge_sampling.h"

#include "common/driver.h"

namespace jaxops::umap {
namespace {

template <class T>
void SampleEdges(const Device& device, Graph<T> graph, const uint32_t* seed, int draws,
                 int32_t* positives) {
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    int32_t neighbor = v;
    int64_t edge = graph.offsets[v];
    const int64_t end = graph.offsets[v + 1];
    T total = 0, cumulative = 0;
    for (int64_t e = edge; e < end; ++e) total += graph.weights[e];
    const T interval = total / draws, offset = (Scramble(v ^ *seed) >> 16) * T(0x1p-16);
    for (int draw = 0; draw < draws; ++draw) {
      const T threshold = (draw + offset) * interval;
      for (; cumulative <= threshold && edge < end; ++edge) {
        cumulative += graph.weights[edge];
        if (graph.weights[edge] > 0) neighbor = graph.neighbors[edge];
      }
      positives[draw * graph.vertices + v] = neighbor;
    }
  });
}

}  // namespace

void EdgeSampling::Run(const Device& device, Arena) const {
  WithReal(graph.weights.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < positives.batch; ++element) {
      SampleEdges(device, graph.view<T>(element), seed.batched<const uint32_t>()[element],
                  positives.size(0, 2), positives.batched<int32_t>()[element]);
    }
  });
}

}  // namespace jaxops::umap
