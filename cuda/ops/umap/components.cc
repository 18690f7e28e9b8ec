// A lock-free union-find in which a thread owns a vertex's edges. A root only ever hangs under a
// lower one, so the labels do not depend on the order of the unions.
#include "ops/umap/components.h"

#include "common/atomics.h"
#include "common/driver.h"

namespace jaxops {
namespace {

JAXOPS_HD int32_t Root(int32_t* parents, int32_t vertex) {
  for (int32_t parent; (parent = AtomicLoad(parents[vertex])) != vertex; vertex = parent) {
    // Any ancestor will do as a parent, so shortening the path can race.
    const int32_t grandparent = AtomicLoad(parents[parent]);
    if (grandparent != parent) AtomicStore(parents[vertex], grandparent);
  }
  return vertex;
}

JAXOPS_HD void Unite(int32_t* parents, int32_t a, int32_t b) {
  do {
    a = Root(parents, a);
    b = Root(parents, b);
  } while (a != b && !AtomicReplace(parents[Max(a, b)], Max(a, b), Min(a, b)));
}

template <class T>
void Label(const Device& device, Graph<T> graph, int32_t* parents, int32_t* labels) {
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) { parents[v] = v; });
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) {
    for (int32_t edge = graph.offsets[v]; edge < graph.offsets[v + 1]; ++edge) {
      if (graph.tails[edge] < v && graph.weights[edge] > 0) Unite(parents, v, graph.tails[edge]);
    }
  });
  ForEach(device, graph.vertices, [=] JAXOPS_HD(int64_t v) { labels[v] = Root(parents, v); });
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

}  // namespace jaxops
