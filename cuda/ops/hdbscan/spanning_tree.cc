// Finds each row's nearest rows, runs Boruvka's rounds with one of the two searches, and sorts the
// edges.
#include "ops/hdbscan/spanning_tree.h"

#include "common/slicer.h"
#include "common/transfer.h"
#include "ops/hdbscan/boruvka.h"
#include "ops/hdbscan/scan_search.h"
#include "ops/hdbscan/sort.h"
#include "ops/hdbscan/tree_search.h"
#include "ops/knn/knn.h"
#include "ops/knn/tree/build.h"
#include "ops/knn/tree/choice.h"
#include "ops/knn/tree/traversal.h"

namespace jaxops::hdbscan {
namespace {

using distances::Points;

constexpr double kListFraction = 0.4;  // Of the op's progress.

// Longer lists settle more rows. They pay where a search compares a row with all others.
constexpr int64_t kSpareInTree = 2, kSpareInScan = 22;

bool TreeSupports(const SpanningTree& op) {
  knn::SearchShape shape{};
  shape.metric = op.metric, shape.real_bytes = op.data.dtype.bytes, shape.batch = 1;
  shape.rows = op.data.dim(0), shape.dims = op.data.dim(1), shape.k = op.min_samples + kSpareInTree;
  return knn::TreeSupports(shape);
}

// Whether the data decides between the two methods. The tree prunes well only if the rows' own
// dimension is low, but with millions of rows it wins regardless, and needs far less scratch.
bool ScanMayBeatTree(const SpanningTree& op) {
  const int64_t capacity = op.data.dim(0);
  return TraitsOf(op.metric).filter && op.data.dim(1) > 10 && capacity >= 1 << 12 &&
         capacity <= 1 << 21;
}

template <class T>
void WriteCores(const Device& device, Boruvka<T> b, int64_t capacity, int64_t min_samples,
                double alpha, T* cores) {
  ForEach(device, capacity, [=] JAXOPS_HD(int64_t row) {
    const bool exists = row < b.forest.rows;
    cores[row] = exists ? std::abs(b.distances[row * b.k + min_samples - 1]) : kInfinity<T>;
    if (exists) b.forest.cores[row] = cores[row] * alpha;
  });
}

template <class T>
void WriteEdges(const Device& device, const Edge<T>* edges, int64_t rows, int64_t capacity,
                double alpha, T* weights, int32_t* ends) {
  ForEach(device, capacity, [=] JAXOPS_HD(int64_t i) {
    const Edge<T> edge = i < rows ? edges[i] : Edge<T>::None();
    weights[i] = edge.weight / alpha, ends[2 * i] = edge.low(), ends[2 * i + 1] = edge.high();
  });
}

// The scratch that both methods need, and the steps around their searches.
template <class T>
struct Builder {
  const SpanningTree& op;
  int64_t capacity;
  Boruvka<T> boruvka;
  Edge<T>* spare_edges;
  int32_t* diagnostics;  // knn's
  double* scales;

  Builder(Arena& scratch, const SpanningTree& op, int64_t rows, int64_t spare)
      : op(op),
        capacity(op.data.dim(0)),
        boruvka(Boruvka<T>::Take(scratch, rows, Min(op.min_samples + spare, kLargest<int32_t>),
                                 capacity)),
        spare_edges(scratch.take<Edge<T>>(rows)),
        diagnostics(scratch.take<int32_t>(capacity + 1)),
        scales(distances::TakeScales(scratch, op.data, NormalizesRows(op.metric))) {}

  Array Matrix(void* data, DType dtype, std::vector<int64_t> shape) const {
    return {data, dtype, 1, std::move(shape), true};
  }
  Array neighbors() const {
    return Matrix(boruvka.neighbors, {Kind::kSigned, 4}, {capacity, boruvka.k});
  }

  Points<T> ScaledPoints(const Device& device) const {
    Points<T> points = distances::ScaledPoints<T>(device, op.data, scales);
    points.count = op.rows;
    return points;
  }

  void Begin(const Device& device) const {
    WriteCores(device, boruvka, capacity, op.min_samples, op.alpha, op.cores.as<T>());
    boruvka.Begin(device, !IsPrecomputed(op.metric));
  }

  void Finish(const Device& device, const auto& search) const {
    // Each round at least halves the components that have an exit.
    const Device rounds = PartOf(device, kListFraction, 1);
    double done = 0;
    for (int64_t missing = op.rows - 1, merges = 1; missing > 0 && merges > 0; missing -= merges) {
      const double next = done + (1 - done) / 4;
      boruvka.ReadLists(device);
      search.Run(PartOf(rounds, done, next));
      merges = boruvka.Merge(device);
      Checkpoint(rounds, done = next);
    }
    WriteEdges(device, SortEdges(device, boruvka.edges, spare_edges, op.rows), op.rows, capacity,
               op.alpha, op.weights.as<T>(), op.ends.as<int32_t>());
  }
};

// One tree serves the lists and the rounds.
template <class T, class C>
struct ByTree {
  Builder<T> builder;
  int64_t members;
  T* cores;
  int32_t* components;
  knn::TreeStorage<C> storage;

  ByTree(Arena scratch, const SpanningTree& op, int64_t rows)
      : builder(scratch, op, rows, kSpareInTree),
        members(TreeSearch<T, C>::Members(knn::Tree<C>::Shaped(rows, 0))),
        cores(scratch.take<T>(members)),
        components(scratch.take<int32_t>(members)),
        storage(Device{}, scratch, 1, rows, op.data.dim(1) + NormalizesRows(op.metric)) {}

  int64_t Bytes() const { return storage.end; }

  // Returns false if it leaves the rows to the scan.
  bool Run(const Device& device) const {
    const Boruvka<T>& boruvka = builder.boruvka;
    const Points<T> points = builder.ScaledPoints(device);
    const knn::Tree<C>& tree = storage.tree;
    knn::BuildTree(device, points, {}, 0, points.count, storage);
    const knn::Search<T> lists{.metric = builder.op.metric,
                               .self = knn::Self::kCompetes,
                               .batch = 1,
                               .k = boruvka.k,
                               .queries = points,
                               .data = points,
                               .query_mask = {},
                               .data_mask = {},
                               .first_output = 0,
                               .distances = boruvka.distances,
                               .indices = Indices(builder.neighbors()),
                               .candidates = builder.diagnostics};
    const auto find_lists = [&](int32_t first, int32_t count) {
      knn::TraverseTree(
          device, knn::Traversal<T, C>{lists, tree, true, false, true, nullptr, first, count});
    };
    if (ScanMayBeatTree(builder.op) && OpensManyLeaves(device, lists)) return false;
    Slicer(300.0 * boruvka.k * tree.dims)
        .Run(PartOf(device, 0, kListFraction), tree.positions, find_lists);
    builder.Begin(device);
    builder.Finish(device, TreeSearch<T, C>{boruvka.forest, lists.metric, tree, cores, components});
    return true;
  }

  // Searches for a few runs of rows, whose diagnostics count the leaves that they open.
  bool OpensManyLeaves(const Device& device, const knn::Search<T>& lists) const {
    constexpr int kRuns = 8, kRunRows = 16;
    // How many rows the scan compares in the time that the tree takes for a leaf.
    constexpr int kRowsPerLeaf = Device::kPlatform == Platform::kGpu ? 1000 : 400;
    int64_t leaves = 0;
    for (int run = 0; run < kRuns; ++run) {
      const int32_t first = builder.op.rows * run / kRuns;
      const int32_t count = Min<int64_t>(kRunRows, builder.op.rows - first);
      knn::TraverseTree(device, knn::Traversal<T, C>{lists, storage.tree, false, false, true,
                                                     nullptr, first, count});
      int32_t found[kRunRows];
      CopyToHost(device, found, lists.candidates + first, count * sizeof(int32_t));
      for (int i = 0; i < count; ++i) leaves += knn::kTreeSearched - found[i];
    }
    return leaves * kRowsPerLeaf > builder.op.rows * kRuns * kRunRows;
  }
};

template <class T>
struct ByScan {
  Builder<T> builder;
  Arena rest;  // knn's, and then the scan's.

  ByScan(Arena scratch, const SpanningTree& op, int64_t rows)
      : builder(scratch, op, rows, kSpareInScan), rest(scratch) {}

  knn::Knn Lists() const {
    const SpanningTree& op = builder.op;
    knn::Knn lists{};
    lists.data = op.data, lists.metric = op.metric, lists.self = knn::Self::kCompetes;
    lists.request = {1, 0};
    if (!IsPrecomputed(op.metric)) lists.data_rows = op.rows;
    lists.indices = builder.neighbors();
    lists.distances = builder.Matrix(builder.boruvka.distances, op.data.dtype, lists.indices.shape);
    lists.candidates = builder.Matrix(builder.diagnostics, {Kind::kSigned, 4}, {builder.capacity});
    int32_t* last = builder.diagnostics ? builder.diagnostics + builder.capacity : nullptr;
    lists.pruned = builder.Matrix(last, {Kind::kFloat, 4}, {});
    return lists;
  }

  int64_t Bytes() const {
    Arena counter = rest;
    ScanSearch<T, Device::kPlatform>(counter, builder.boruvka.forest, builder.op.metric,
                                     Points<T>::Of(builder.op.data));
    return Max(counter.used(), rest.used() + Lists().ScratchBytes(Device{}));
  }

  void Run(const Device& device) const {
    Lists().Run(PartOf(device, 0, kListFraction), rest);
    builder.Begin(device);
    Arena scratch = rest;
    const ScanSearch<T, Device::kPlatform> search(scratch, builder.boruvka.forest,
                                                  builder.op.metric, builder.ScaledPoints(device));
    search.Prepare(device);
    builder.Finish(device, search);
  }
};

// Calls `f` with the tree's method, laid out for `rows`. Unit vectors need float64 coordinates.
template <class T, class F>
auto WithTree(const SpanningTree& op, Arena scratch, int64_t rows, F f) {
  if (NormalizesRows(op.metric)) return f(ByTree<T, double>(scratch, op, rows));
  return f(ByTree<T, T>(scratch, op, rows));
}

}  // namespace

int64_t SpanningTree::ScratchBytes(const Device&) const {
  if (cores.batch != 1 || data.dim(0) > knn::kMaxTreePositions) {
    throw std::invalid_argument("the spanning tree takes one problem of at most 2^30 rows");
  }
  return WithReal(data.dtype, [&]<class T>(T) {
    const auto scan_bytes = [&] { return ByScan<T>({}, *this, data.dim(0)).Bytes(); };
    if (!TreeSupports(*this)) return scan_bytes();
    const int64_t bytes =
        WithTree<T>(*this, {}, data.dim(0), [](auto tree) { return tree.Bytes(); });
    return ScanMayBeatTree(*this) ? Max(bytes, scan_bytes()) : bytes;
  });
}

void SpanningTree::Run(const Device& device, Arena scratch) const {
  const int64_t fewest = IsPrecomputed(metric) ? data.dim(1) : 1;
  if (rows < fewest || rows > data.dim(0) || min_samples < 1 || SumsProducts(metric)) {
    throw std::invalid_argument("the rows, min_samples or the metric are out of range");
  }
  WithReal(data.dtype, [&]<class T>(T) {
    const auto run = [&](auto tree) { return tree.Run(device); };
    if (TreeSupports(*this) && WithTree<T>(*this, scratch, rows, run)) return;
    ByScan<T>(scratch, *this, rows).Run(device);
  });
}

}  // namespace jaxops::hdbscan
