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
  const float* radius = op.radius.batched<const float>()[element];
  const float reach = op.reach, max_radii = op.max_radii;
  ForEach(device, op.anchors.dim(0), [=] JAXOPS_HD(int64_t vertex) {
    float* anchor = anchors + vertex * dims;
    float squared = 0;
    for (int64_t j = 0; j < dims; ++j) {
      const float position = positions[vertex * dims + j];
      float predicted = residuals[vertex * dims + j];
      for (int64_t c = 0; c < width; ++c)
        predicted += features[vertex * width + c] * slopes[c * dims + j];
      anchor[j] = Clamp(predicted, position - reach, position + reach);
      squared += anchor[j] * anchor[j];
    }
    const float shrink = max_radii * *radius / std::sqrt(squared);
    for (int64_t j = 0; shrink < 1 && j < dims; ++j) anchor[j] *= shrink;
  });
}

}  // namespace

void Anchors::Run(const Device& device, Arena) const {
  for (int64_t element = 0; element < anchors.batch; ++element) Predict(device, *this, element);
}

}  // namespace jaxops::umap
