#include "ops/distances/mapped.h"

#include "ops/distances/products/forward.h"
#include "ops/distances/row_loops.h"

namespace jaxops::distances {
namespace {

template <class T>
struct MapRow {
  MappedMetric metric;
  int64_t dims;
  const T* rows;
  double* mapped;

  template <class Group>
  JAXOPS_HD void operator()(int64_t row, Group group) const {
    const T* x = rows + row * dims;
    double* out = mapped + row * dims;
    if (metric == MappedMetric::kHellinger) {
      for (int64_t j = group.rank(); j < dims; j += Group::kSize) out[j] = std::sqrt(double{x[j]});
      return;
    }
    // Measured from its first value, a constant row becomes exactly zero.
    const double first = x[0], share = 1.0 / dims;
    const double mean = SumOver(group, dims, [&](int64_t j) { return (x[j] - first) * share; });
    for (int64_t j = group.rank(); j < dims; j += Group::kSize) out[j] = (x[j] - first) - mean;
  }
};

template <class T>
void MapToSphere(const Device& device, int64_t count, const T* angles, double* points) {
  ForEach(device, count, [=] JAXOPS_HD(int64_t row) {
    const double latitude = angles[2 * row], longitude = angles[2 * row + 1];
    const double radius = std::cos(latitude);
    points[3 * row] = radius * std::cos(longitude);
    points[3 * row + 1] = radius * std::sin(longitude);
    points[3 * row + 2] = std::sin(latitude);
  });
}

// Copies a block of base distances to its rows of `matrices`, (batch, queries, rows).
template <class T>
void FinishBlock(const Device& device, MappedMetric metric, const DistanceBlock<double>& block,
                 T* matrices) {
  const int64_t size = block.range.count * block.data.count;
  const int64_t stride = block.queries.count * block.data.count;
  T* const first = matrices + block.range.first * block.data.count;
  const double* const base = block.out;
  ForEach(device, block.batch * size, [=] JAXOPS_HD(int64_t i) {
    first[i / size * stride + i % size] = FromBase(metric, base[i]);
  });
}

struct PairwiseScratch {
  Array x, y;
  double *x_scales, *y_scales;

  PairwiseScratch(Arena& scratch, const MappedPairwise& op)
      : x(TakeMapped(scratch, op.metric, op.x)),
        y(TakeMapped(scratch, op.metric, op.y)),
        x_scales(TakeScales(scratch, x, NormalizesRows(BaseOf(op.metric)))),
        y_scales(TakeScales(scratch, y, NormalizesRows(BaseOf(op.metric)))) {}
};

}  // namespace

void MapRows(const Device& device, MappedMetric metric, const Array& rows, const Array& mapped) {
  if (!rows.present || rows.total() == 0) return;
  const int64_t count = rows.batch * rows.dim(0), dims = rows.dim(1);
  WithReal(rows.dtype, [&]<class T>(T) {
    if (metric == MappedMetric::kHaversine) {
      return MapToSphere<T>(device, count, rows.as<T>(), mapped.as<double>());
    }
    ForEachRow(device, count, dims, MapRow<T>{metric, dims, rows.as<T>(), mapped.as<double>()});
  });
}

int64_t MappedPairwise::ScratchBytes(const Device&) const {
  constexpr int64_t kMaxElements = 1 << 24;
  Arena counter;
  PairwiseScratch(counter, *this);
  const int64_t row_elements = distances.batch * y.dim(0), rows = counter.used();
  counter.take<double>(Clamp(kMaxElements / row_elements, 1, x.dim(0)) * row_elements);
  return Max(counter.used(),
             rows + ProductBytes(Device::kPlatform, BaseOf(metric), x.dim(1), distances));
}

void MappedPairwise::Run(const Device& device, Arena scratch) const {
  const PairwiseScratch mapped(scratch, *this);
  MapRows(device, metric, x, mapped.x);
  MapRows(device, metric, y, mapped.y);
  const auto left = ScaledPoints<double>(device, mapped.x, mapped.x_scales);
  const auto right = ScaledPoints<double>(device, mapped.y, mapped.y_scales);
  if (metric != MappedMetric::kHaversine &&
      UsesProducts(Device::kPlatform, BaseOf(metric), x.dim(1), distances)) {
    const Rounding rounding{BaseOf(metric), metric == MappedMetric::kHellinger};
    const bool is_symmetric = x.data == y.data && x.batch == y.batch && x.shape == y.shape;
    return ComputeByProducts(
        device, ProductMatrix(rounding, left, is_symmetric ? left : right, distances, scratch));
  }
  const int64_t row_elements = distances.batch * y.dim(0);
  const int64_t rows = Min<int64_t>(x.dim(0), scratch.left() / sizeof(double) / row_elements);
  DistanceBlock<double> block{BaseOf(metric),  left,   right,
                              distances.batch, {0, 0}, scratch.take<double>(rows * row_elements)};
  for (QueryRange& range = block.range; range.first < x.dim(0); range.first += rows) {
    range.count = Min(rows, x.dim(0) - range.first);
    ComputeDistances(device, block);
    WithReal(distances.dtype,
             [&]<class T>(T) { FinishBlock<T>(device, metric, block, distances.as<T>()); });
  }
}

}  // namespace jaxops::distances
