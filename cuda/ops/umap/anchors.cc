#include "ops/umap/anchors.h"

#include "common/driver.h"

namespace jaxops::umap {
namespace {

void Predict(const Device& device, const Anchors& op, int64_t element) {
  const float* features = op.features.batched<const float>()[element];
  const float* slopes = op.slopes.batched<const float>()[element];
  const float* residuals = op.residuals.batched<const float>()[element];
  const float* positions = op.positions.batched<const float>()[element];
  float* anchors = op.anchors.batched<float>()[element];
  const int64_t width = op.slopes.dim(0), dims = op.slopes.dim(1);
  const float reach = op.reach;
  ForEach(device, op.anchors.size(), [=] JAXOPS_HD(int64_t i) {
    const int64_t vertex = i / dims, column = i % dims;
    float anchor = residuals[i];
    for (int64_t c = 0; c < width; ++c)
      anchor += features[vertex * width + c] * slopes[c * dims + column];
    anchors[i] = Clamp(anchor, positions[i] - reach, positions[i] + reach);
  });
}

}  // namespace

void Anchors::Run(const Device& device, Arena) const {
  for (int64_t element = 0; element < anchors.batch; ++element) Predict(device, *this, element);
}

}  // namespace jaxops::umap
