// Lays out the scratch of the screen for few rows, and prepares its centres and scales.
#include "ops/knn/screen/few_rows.h"

#include "common/driver.h"
#include "ops/knn/filter/centring.h"

namespace jaxops::knn {
namespace {

constexpr Platform kPlatform = Device::kPlatform;

struct FewRowsScratch {
  FewRows<kPlatform> screen;
  CentringScratch centring;
  double *data_scales = nullptr, *query_scales = nullptr;

  FewRowsScratch(Arena& scratch, const SearchShape& shape, const ScreenedSearch& job)
      : screen{.job = job,
               .plan = FewRowsPlan::Of(shape),
               .shuffle = Shuffle(RoundUp(shape.rows, kTileRows)),
               .scales = nullptr,
               .centres = nullptr,
               .model = ErrorModel::Of<float, kPlatform>(shape.metric, shape.dims),
               .depth = RoundUp(shape.dims, Format<kPlatform>::kDepthStep),
               .elements = nullptr,
               .low_biases = nullptr,
               .high_biases = nullptr,
               .row_indices = nullptr},
        centring(CentringScratch::Take(scratch, shape.dims, shape.batch)) {
    using Element = Format<kPlatform>::Element;
    screen.model.gamma *= 1.25;  // For the norms, which are summed in float32.
    const FewRowsPlan plan = screen.plan;
    const int64_t positions = shape.batch * plan.positions();
    const int64_t queries = shape.batch * shape.queries;
    if (NormalizesRows(shape.metric)) data_scales = scratch.take<double>(positions);
    if (NormalizesRows(shape.metric) || SumsProducts(shape.metric))
      query_scales = scratch.take<double>(queries);
    screen.centres = scratch.take<float>(shape.batch * screen.depth);
    screen.elements = scratch.take<Element>(positions * screen.depth);
    screen.low_biases = scratch.take<float>(positions);
    screen.high_biases = scratch.take<float>(positions);
    screen.row_indices = scratch.take<int32_t>(positions);
    if (kPlatform == Platform::kCpu) return;
    const int64_t threads =
        kTileRows * Min<int64_t>(shape.batch * plan.query_tiles, FewRowsPlan::kMaxBlocks);
    screen.query_elements = scratch.take<Element>(threads * screen.depth);
    screen.minima = scratch.take<Vector<float, 4>>(plan.k > 1 ? threads * plan.subsets() : 0);
    screen.passing = scratch.take<uint32_t>(queries * plan.positions() / 32);
    screen.first_tiles = scratch.take<int32_t>(plan.k > 1 ? 0 : queries);
  }
};

void Normalize(const Device& device, StoredRows& rows, int64_t batch, double* scales) {
  distances::ComputeInverseNorms(device, rows, rows.count + (batch - 1) * rows.batch_stride,
                                 scales);
  rows.scales = scales;
}

}  // namespace

int64_t FewRowsBytes(const Device&, const SearchShape& shape) {
  Arena counter;
  FewRowsScratch(counter, shape, ScreenedSearch::ForCounting());
  return counter.used();
}

void SearchFewRows(const Device& device, const SearchShape& shape, ScreenedSearch job,
                   Arena arena) {
  FewRowsScratch scratch(arena, shape, job);
  FewRows<kPlatform>& screen = scratch.screen;
  if (scratch.data_scales) Normalize(device, screen.job.data, shape.batch, scratch.data_scales);
  if (scratch.query_scales)
    Normalize(device, screen.job.queries, shape.batch, scratch.query_scales);
  const Centring centring =
      ChooseCentring(device, screen.job.data, job.search.data_mask, scratch.centring);
  screen.scales = centring.scale;
  float* const centres = screen.centres;
  const int64_t dims = shape.dims, depth = screen.depth;
  ForEach(device, shape.batch * depth, [=] JAXOPS_HD(int64_t i) {
    centres[i] = i % depth < dims ? centring.centre[i / depth * dims + i % depth] : 0;
  });
  ScreenFewRows(device, screen);
}

}  // namespace jaxops::knn
