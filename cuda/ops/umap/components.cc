// As in the Afforest algorithm, each vertex's first few edges are processed first. They perform
// nearly all the unions, so the remaining edges seldom touch the contended roots.
#include "ops/umap/components.h"

#include "common/driver.h"
#include "ops/umap/constants.h"
#include "ops/umap/union_find.h"

namespace jaxops::umap {
namespace {

// A thread group joins one vertex with the neighbours that have a different label.
template <class T>
struct UnionRemainingEdges {
  Graph<T> graph;
  const int32_t* labels;
  int32_t* parents;

  template <class Group>
  JAXOPS_HD void operator()(int64_t v, Group group) const {
    const int64_t end = graph.offsets[v + 1];
    for (int64_t edge = graph.offsets[v] + group.rank(); edge < end; edge += Group::kSize) {
      const int32_t neighbor = graph.neighbors[edge];
      if (neighbor < v && graph.weights[edge] >= T(kMinEdgeWeight) && labels[neighbor] != labels[v])
        Union(parents, v, neighbor);
    }
  }
};

template <class T>
void Label(const Device& device, Graph<T> graph, int32_t* parents, int32_t* labels) {
  constexpr int kFirstEdges = 3;
  const auto find_roots = [=] JAXOPS_HD(int64_t v) { labels[v] = FindRoot(parents, v); };
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) { parents[v] = v; });
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    const int64_t begin = graph.offsets[v];
    const int64_t end = begin + Min(graph.offsets[v + 1] - begin, int{kFirstEdges});
    for (int64_t edge = begin; edge < end; ++edge) {
      if (graph.weights[edge] >= T(kMinEdgeWeight)) Union(parents, v, graph.neighbors[edge]);
    }
  });
  ForEach(device, graph.vertices, find_roots);
  ForEachWithGroup(device, graph.vertices, UnionRemainingEdges<T>{graph, labels, parents});
  ForEach(device, graph.vertices, find_roots);
}

}  // namespace

void Components::Run(const Device& device, Arena scratch) const {
  int32_t* parents = scratch.take<int32_t>(labels.size());
  WithReal(graph.weights.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < labels.batch; ++element) {
      Label(device, graph.view<T>(element), parents, labels.batched<int32_t>()[element]);
    }
  });
}

}  // namespace jaxops::umap
