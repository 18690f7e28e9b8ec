// Pads the points, runs the epochs with double buffering, and removes the padding.
#include "ops/umap/layout.h"

#include "common/slicer.h"

namespace jaxops::umap {
namespace {

// Copies rows to rows of another width. The forces never change a zero padding coordinate.
template <class T>
void Resize(const Device& device, int64_t rows, const T* from, int64_t from_width, T* to,
            int64_t to_width) {
  ForEach(device, rows * to_width, [=] JAXOPS_HD(int64_t i) {
    const int64_t row = i / to_width, column = i % to_width;
    to[i] = column < from_width ? from[row * from_width + column] : 0;
  });
}

template <class T>
void RunAll(const Device& device, Epoch<T> epoch) {
  const double forces = epoch.vertices * (epoch.negative_samples + 1.0) * epoch.steps;
  Slicer(forces * ForceOperations(epoch.width))
      .Run(device, epoch.epochs, [&](int64_t first, int64_t count) {
        while (epoch.number < first) epoch.Advance();
        RunEpochs(device, epoch, count);
      });
}

}  // namespace

void Layout::Run(const Device& device, Arena arena) const {
  const auto [epochs, negative_samples, a, b, learning_rate, repulsion] = settings;
  if (epochs < 1) {
    throw std::invalid_argument("needs at least one epoch, got " + std::to_string(epochs));
  }
  const Scratch scratch = TakeScratch(device, arena);
  const int64_t vertices = initial.dim(0), dims = initial.dim(1), width = PaddedWidth(device, dims);
  WithReal(initial.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < embedding.batch; ++element) {
      T* const padded_anchors = reinterpret_cast<T*>(scratch.anchors);
      if (anchors.present)
        Resize(device, vertices, anchors.batched<const T>()[element], dims, padded_anchors, width);
      const Epoch<T> first{.vertices = static_cast<int32_t>(vertices),
                           .width = static_cast<int>(width),
                           .steps = static_cast<int>(positives.dim(0)),
                           .phases = static_cast<int>(positives.dim(1)),
                           .negative_samples = static_cast<int>(negative_samples),
                           .epochs = epochs,
                           .learning_rate = T(learning_rate),
                           .first_momentum = T(momentum),
                           .min_gradient = T(min_gradient),
                           .warmup = T(warmup),
                           .tether = T(tether),
                           .moves_isolated = moves_isolated,
                           .forces = {T(a), T(b), T(repulsion)},
                           .positives = positives.batched<const int32_t>()[element],
                           .count = count.batched<const int32_t>()[element],
                           .repulsion_scale = repulsion_scale.batched<const T>()[element],
                           .rate_scale = rate_scale.batched<const T>()[element],
                           .seed = seed.batched<const uint32_t>()[element],
                           .from = reinterpret_cast<T*>(scratch.from),
                           .to = reinterpret_cast<T*>(scratch.to),
                           .anchors = anchors.present ? padded_anchors : nullptr,
                           .mean_squares = reinterpret_cast<T*>(scratch.mean_squares),
                           .spare = reinterpret_cast<T*>(scratch.spare)};
      Resize(device, vertices, initial.batched<const T>()[element], dims, first.from, width);
      Copy(device, first.to, first.from, vertices * width * sizeof(T));
      Clear(device, first.mean_squares, vertices * sizeof(T));
      RunAll(device, first);
      Resize(device, vertices, epochs % 2 ? first.to : first.from, width,
             embedding.batched<T>()[element], dims);
    }
  });
}

}  // namespace jaxops::umap
