// Reads the box, wraps the rows and the queries into it, builds the tree, and lets the queries walk
// it.
#include "ops/knn/radius/radius_search.h"

#include "common/cpu/pages.h"
#include "common/slicer.h"
#include "ops/knn/radius/walk.h"
#include "ops/knn/tree/build.h"

namespace jaxops::knn {
namespace {

bool IsSkewed(const RadiusSearch& op) { return op.box.present && op.box.shape.size() == 2; }

Norm NormOf(const RadiusSearch& op) {
  const auto is = [&](distances::AnyMetric metric) { return op.metric == metric; };
  if (is(Metric::kEuclidean) || is(Metric::kSqEuclidean)) return Norm::kSquares;
  if (is(Metric::kManhattan) && !IsSkewed(op)) return Norm::kAbsolute;
  if (is(distances::DirectMetric::kChebyshev) && !IsSkewed(op)) return Norm::kMaximum;
  throw std::invalid_argument("the tree of a box does not support this metric");
}

// `count` elements for each of `batch`. A single part is shared by the whole batch.
template <class T>
Batched<T> TakeBatched(Arena& scratch, int64_t batch, int64_t count) {
  return {count > 0 ? scratch.take<T>(batch * count) : nullptr, batch > 1 ? count : 0};
}

template <class T>
Batched<const T> AsConst(Batched<T> array) {
  return {array.data, array.stride};
}

struct Space {
  int dims;
  Batched<double> periods;
  Batched<Lattice> lattices;  // Null unless the cell is skewed.

  Space(Arena& scratch, const RadiusSearch& op)
      : dims(op.data.dim(1)),
        periods(TakeBatched<double>(scratch, op.box.batch, dims)),
        lattices(TakeBatched<Lattice>(scratch, op.box.batch, IsSkewed(op))) {}
};

// Rows or queries, wrapped into the box.
struct Wrapped {
  int64_t batch, count;
  Batched<double> coordinates;
  Batched<Vector3> positions;  // Only in a skewed cell.

  Wrapped(Arena& scratch, const RadiusSearch& op, const Array& points)
      : batch(Max(points.batch, op.box.batch)),
        count(points.present ? points.dim(0) : 0),
        coordinates(TakeBatched<double>(scratch, batch, count * op.data.dim(1))),
        positions(TakeBatched<Vector3>(scratch, batch, IsSkewed(op) ? count : 0)) {}
};

template <class T>
Walk<T> SizesOf(const RadiusSearch& op) {
  Walk<T> walk{};
  walk.self = op.self;
  walk.rows = op.data.dim(0), walk.queries = op.distances.dim(0), walk.size = op.distances.dim(1);
  return walk;
}

template <class T>
struct SearchScratch {
  Space space;
  Wrapped rows, queries;
  char* lists;
  TreeStorage<double> storage;

  SearchScratch(const Device& device, Arena scratch, const RadiusSearch& op)
      : space(scratch, op),
        rows(scratch, op, op.data),
        queries(scratch, op, op.queries),
        lists(scratch.take<char>(ListBytes(device, SizesOf<T>(op)))),
        // Without rows, the tree is one leaf of padding.
        storage(device, scratch, Max(rows.batch, op.where.batch), Max<int64_t>(rows.count, 1),
                space.dims) {}
};

void CheckSizes(const RadiusSearch& op) {
  const int64_t trees = Max(Max(op.data.batch, op.box.batch), op.where.batch);
  const int64_t dims = op.data.dim(1), positions = trees * RoundUp(op.data.dim(0), kFanOut);
  if (dims < 1 || dims > (IsSkewed(op) ? Lattice::kMaxDims : kMaxBoxDims)) {
    throw std::invalid_argument("a box cannot have " + std::to_string(dims) + " dimensions");
  }
  if (Max(positions, op.distances.dim(0)) > kMaxTreePositions) {
    throw std::length_error("a batch may have at most 2^30 rows or queries; search it in parts");
  }
}

template <class T>
void ReadBoxes(const Device& device, const Array& array, Space space) {
  const Batched<const T> boxes = array.batched<const T>();
  ForEach(device, array.batch, [=] JAXOPS_HD(int64_t element) {
    const T* box = boxes[element];
    double* periods = space.periods[element];
    Lattice* lattice = space.lattices[element];
    bool is_valid = !lattice || lattice->Set(box, space.dims);
    const Vector3 skewed = lattice && is_valid ? lattice->Periods() : Vector3{};
    for (int j = 0; is_valid && j < space.dims; ++j) {
      periods[j] = lattice ? skewed.at[j] : box ? box[j] : kInfinity<double>;
      is_valid = periods[j] > 0;
    }
    for (int j = 0; !is_valid && j < space.dims; ++j) periods[j] = kNaN<double>;
  });
}

// The derivatives need the reduced basis to find the nearest images again.
template <class T>
void WriteLattices(const Device& device, Space space, const Array& result) {
  T* out = result.as<T>();
  const int dims = space.dims;
  ForEach(device, result.total(), [=] JAXOPS_HD(int64_t at) {
    const int64_t element = at / (3 * dims * dims);
    const int part = at / (dims * dims) % 3, i = at / dims % dims, j = at % dims;
    const Lattice& lattice = *space.lattices[element];
    const Vector3* rows = part == 0   ? lattice.basis
                          : part == 1 ? lattice.dual
                                      : lattice.coefficients;
    out[at] = space.periods[element][0] > 0 ? rows[i].at[j] : 0;
  });
}

// A point that is not finite, or is in an invalid box, gets a coordinate that is not finite.
template <class T>
void WrapPoints(const Device& device, const Array& array, Space space, Wrapped wrapped) {
  const Batched<const T> points = array.batched<const T>();
  const int dims = space.dims;
  ForEach(device, wrapped.batch * wrapped.count, [=] JAXOPS_HD(int64_t i) {
    const int64_t element = i < wrapped.count ? 0 : i / wrapped.count;
    const int64_t row = i - element * wrapped.count;
    const T* point = points[element] + row * dims;
    const double* periods = space.periods[element];
    double* coordinates = wrapped.coordinates[element] + row * dims;
    if (!space.lattices.data || !(periods[0] > 0)) {
      for (int j = 0; j < dims; ++j) coordinates[j] = Wrap(point[j], periods[j]);
      return;
    }
    const Lattice& lattice = *space.lattices[element];
    Vector3 position = Vector3::Load(point, dims);
    // A point that is more than 2^50 cells away takes several rounds.
    constexpr int kMaxRounds = 64;
    for (int round = 0; round < kMaxRounds; ++round) {
      const Vector3 before = position;
      position = lattice.Wrapped(position);
      if (!(before.Dot(before) > 0x1p40 * position.Dot(position))) break;
    }
    wrapped.positions[element][row] = position;
    for (int j = 0; j < dims; ++j) {
      coordinates[j] = Wrap(lattice.dual[j].Dot(position) * periods[j], periods[j]);
    }
  });
}

// Ordering the rows costs a CPU as much as scanning them for some dozens of queries. On a GPU, one
// warp's scan of many rows would take longer than that.
bool OrderingPays(int64_t rows, int64_t queries) {
  if (rows <= 2 * kFanOut) return false;
  return Device::kPlatform == Platform::kGpu || queries > 32;
}

template <class T>
void RunSearch(const Device& device, const RadiusSearch& op, Arena arena) {
  SearchScratch<T> scratch(device, arena, op);
  const Space& space = scratch.space;
  const Wrapped &rows = scratch.rows, &queries = op.queries.present ? scratch.queries : rows;
  ReadBoxes<T>(device, op.box, space);
  WriteLattices<T>(device, space, op.lattice);
  WrapPoints<T>(device, op.data, space, rows);
  WrapPoints<T>(device, op.queries, space, scratch.queries);

  const Mask where{op.where.batched<const uint8_t>()};
  const Points<double> cloud{rows.coordinates.data, rows.count, space.dims,
                             rows.batch > 1 ? rows.count : 0};
  scratch.storage.is_ordered = OrderingPays(rows.count, op.counts.total() / scratch.storage.batch);
  BuildTree(device, cloud, where, 0, rows.count, scratch.storage);

  Walk<T> walk = SizesOf<T>(op);
  walk.norm = NormOf(op);
  walk.takes_sqrt = op.metric == distances::AnyMetric{Metric::kEuclidean};
  walk.in_tree_order = !op.queries.present && scratch.storage.is_ordered;
  walk.shares_tree = scratch.storage.batch == 1;
  walk.trees = scratch.storage.tree;
  walk.periods = AsConst(space.periods);
  walk.lattices = AsConst(space.lattices);
  walk.query_coordinates = AsConst(queries.coordinates);
  walk.query_positions = AsConst(queries.positions);
  walk.row_positions = AsConst(rows.positions);
  walk.query_mask = op.queries.present ? Mask{} : where;
  walk.radii = op.radii.batched<const T>();
  walk.radius_stride = op.radii.shape.size();
  walk.distances = op.distances.as<T>();
  walk.indices = op.indices.as<int32_t>();
  walk.counts = op.counts.as<int32_t>();
  if constexpr (Device::kPlatform == Platform::kCpu) {
    for (const Array& lists : {op.distances, op.indices}) {
      PreferHugePages({static_cast<char*>(lists.data), static_cast<size_t>(lists.bytes())});
    }
  }
  // A walk visits some hundreds of rows and boxes for each neighbour.
  Slicer(300.0 * walk.size * space.dims)
      .Run(device, op.counts.batch * walk.items(), [&](int64_t first, int64_t count) {
        WalkTree(device, walk, first, count, scratch.lists);
      });
}

}  // namespace

int64_t RadiusSearch::ScratchBytes(const Device& device) const {
  CheckSizes(*this);
  return WithReal(data.dtype,
                  [&]<class T>(T) { return SearchScratch<T>(device, {}, *this).storage.end; });
}

void RadiusSearch::Run(const Device& device, Arena scratch) const {
  WithReal(data.dtype, [&]<class T>(T) { RunSearch<T>(device, *this, scratch); });
}

}  // namespace jaxops::knn
