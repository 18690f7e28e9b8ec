#include "ops/knn/farthest/farthest_points.h"

#include "common/driver.h"
#include "ops/knn/farthest/by_tree.h"
#include "ops/knn/farthest/choice.h"
#include "ops/knn/farthest/resident.h"
#include "ops/knn/farthest/scan.h"
#include "ops/knn/tree/build.h"

namespace jaxops::knn {
namespace {

SamplingShape ShapeOf(const FarthestPoints& op) {
  const int64_t rows = op.data.dim(0);
  return {op.indices.batch, rows, op.data.dim(1), Min(op.indices.dim(0), rows)};
}

double* TakeScores(Arena& scratch, const SamplingShape& shape) {
  return scratch.take<double>(shape.batch * RoundUp(shape.rows, kFanOut));
}

RowCodes TakeCodes(Arena& scratch, const FarthestPoints& op, const SamplingShape& shape) {
  return RowCodes::PayFor(shape.dims, shape.steps) ? RowCodes::Take(scratch, op.data) : RowCodes{};
}

ScanChunks TakeChunks(Arena& scratch, const SamplingShape& shape) {
  const int32_t count = ScanChunks::Most(shape.rows, shape.dims);
  const bool is_lazy = Device::kPlatform == Platform::kCpu && shape.dims > kNarrowDims;
  return {count, scratch.take<Scored>(shape.batch * 2 * count),
          is_lazy ? scratch.take<int32_t>(shape.batch * shape.rows) : nullptr};
}

template <class T>
struct TreeScratch {
  char* records;
  TreeStorage<T> storage;

  TreeScratch(Arena scratch, const SamplingShape& shape)
      : records(
            scratch.take<char>(shape.batch * RecordBytes(Tree<T>::Shaped(shape.rows, shape.dims)))),
        storage(Device{}, scratch, shape.batch, shape.rows, shape.dims) {}
};

// The scratch of the tree beyond the scores, or 0 if the scan is to be used.
template <class T>
int64_t TreeBytes(const FarthestPoints& op, const SamplingShape& shape) {
  if (!shape.tree_supports()) return 0;
  const bool is_faster = shape.tree_time(Device::kPlatform) < shape.scan_time(Device::kPlatform);
  if (op.method ? op.method != SamplingMethod::kTree : !is_faster) return 0;
  return TreeScratch<T>({}, shape).storage.end;
}

// This depends on the GPU at hand, so the scratch is that of the other methods.
bool StaysResident(const Device& device, const FarthestPoints& op, const SamplingShape& shape) {
  const bool fits =
      op.data.dtype.bytes == sizeof(float) && FitsRegisters(device, shape.rows, shape.dims);
  if (!op.method) return fits && shape.resident_time() < shape.tree_time(Device::kPlatform);
  if (op.method != SamplingMethod::kResident) return false;
  if (!fits) throw std::invalid_argument("these rows do not fit this device's registers");
  return true;
}

template <class T>
void InitializeScores(const Device& device, Sampling<T> batch) {
  const int64_t rows = batch.data.count;
  ForEach(device, batch.batch * rows, [=] JAXOPS_HD(int64_t i) {
    const Sampling<T> sampling = batch.from(i / rows);
    const int64_t row = i % rows;
    const bool is_usable = sampling.mask[row] && PointCloud<T>{sampling.data}.is_finite(row);
    sampling.scores[row] = sampling.InitialScore(row, is_usable);
  });
}

template <class T>
void Sample(const Device& device, const FarthestPoints& op, Arena scratch) {
  const SamplingShape shape = ShapeOf(op);
  int32_t* indices = op.indices.as<int32_t>();
  ForEach(device, op.indices.total(), [=] JAXOPS_HD(int64_t i) { indices[i] = -1; });
  if (shape.rows == 0) return;
  const Sampling<T> sampling{.data = Points<T>::Of(op.data),
                             .mask = {op.where.batched<const uint8_t>()},
                             .start = op.start.batched<const int32_t>(),
                             .batch = shape.batch,
                             .count = op.indices.dim(0),
                             .scores = TakeScores(scratch, shape),
                             .indices = indices,
                             .codes = TakeCodes(scratch, op, shape)};
  if (StaysResident(device, op, shape)) {
    if constexpr (Device::kPlatform == Platform::kGpu && kIsSame<T, float>)
      SampleInRegisters(device, sampling);
    return;
  }
  // A shard of the batch may prefer a tree for which the whole batch has left no room.
  if (const int64_t bytes = TreeBytes<T>(op, shape); bytes > 0 && bytes <= scratch.left()) {
    const TreeScratch<T> parts(scratch, shape);
    BuildTree(device, sampling.data, sampling.mask, 0, shape.rows, parts.storage);
    SampleByTree(device, sampling, parts.storage.tree, parts.records);
  } else {
    InitializeScores(device, sampling);
    if (sampling.codes.present()) Encode(device, op.data, sampling.codes);
    SampleByScan(device, sampling, TakeChunks(scratch, shape));
  }
}

}  // namespace

int64_t FarthestPoints::ScratchBytes(const Device&) const {
  const SamplingShape shape = ShapeOf(*this);
  Arena common, chunks;
  TakeScores(common, shape);
  TakeCodes(common, *this, shape);
  TakeChunks(chunks, shape);
  return common.used() + Max(chunks.used(), WithReal(data.dtype, [&]<class T>(T) {
                               return TreeBytes<T>(*this, shape);
                             }));
}

void FarthestPoints::Run(const Device& device, Arena scratch) const {
  WithReal(data.dtype, [&]<class T>(T) { Sample<T>(device, *this, scratch); });
}

}  // namespace jaxops::knn
