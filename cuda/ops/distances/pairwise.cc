#include "ops/distances/pairwise.h"

#include "common/driver.h"
#include "ops/distances/products/forward.h"

namespace jaxops::distances {
namespace {

// Copies a block to its rows of `matrices`, (batch, queries, rows).
void RoundBlock(const Device& device, const DistanceBlock<double>& block, float* matrices) {
  const int64_t size = block.range.count * block.data.count;
  const int64_t stride = block.queries.count * block.data.count;
  float* const first = matrices + block.range.first * block.data.count;
  const double* const unrounded = block.out;
  ForEach(device, block.batch * size,
          [=] JAXOPS_HD(int64_t i) { first[i / size * stride + i % size] = unrounded[i]; });
}

template <class T>
DistanceBlock<T> WholeMatrix(const Device& device, const PairwiseDistances& op, Arena& scratch) {
  const auto points = [&](const Array& array) {
    return ScaledPoints<T>(device, array, TakeScales(scratch, array, NormalizesRows(op.metric)));
  };
  return {op.metric,          points(op.x),     points(op.y),
          op.distances.batch, {0, op.x.dim(0)}, static_cast<T*>(op.distances.data)};
}

}  // namespace

int64_t PairwiseDistances::ScratchBytes(const Device&) const {
  Arena counter;
  for (const Array* array : {&x, &y}) TakeScales(counter, *array, NormalizesRows(metric));
  const int64_t products = ProductBytes(Device::kPlatform, metric, x.dim(1), distances);
  // A call on part of the batch may do without products, or round more rows at a time.
  const int64_t scales = counter.used();
  counter.take<double>(distances.batch * RowsToRound() * y.dim(0));
  return Max(counter.used(), scales + products);
}

void PairwiseDistances::Run(const Device& device, Arena scratch) const {
  if (UsesProducts(Device::kPlatform, metric, x.dim(1), distances)) {
    return WithReal(x.dtype, [&]<class T>(T) {
      const DistanceBlock<T> whole = WholeMatrix<T>(device, *this, scratch);
      ComputeByProducts(device, ProductMatrix<T>({metric, TakesSqrt(metric)}, whole.queries,
                                                 whole.data, distances, scratch));
    });
  }
  if (RowsToRound() == 0) {
    return WithReal(x.dtype, [&]<class T>(T) {
      ComputeDistances(device, WholeMatrix<T>(device, *this, scratch));
    });
  }
  DistanceBlock<double> block = WholeMatrix<double>(device, *this, scratch);
  const int64_t row_elements = block.batch * y.dim(0);
  const int64_t rows = Min<int64_t>(RowsToRound(), scratch.left() / sizeof(double) / row_elements);
  block.out = scratch.take<double>(rows * row_elements);
  for (QueryRange& range = block.range; range.first < x.dim(0); range.first += rows) {
    range.count = Min(rows, x.dim(0) - range.first);
    ComputeDistances(device, block);
    RoundBlock(device, block, distances.as<float>());
  }
}

}  // namespace jaxops::distances
