// A GEMM of rounded rows that bounds the weights of a row's links from below. Its epilogue keeps
// the two lowest bounds among the other components, so no product is stored.
#pragma once

#include "common/device.h"
#include "ops/knn/filter/filter.h"

namespace jaxops::hdbscan {

// The bound of a link from q to x is max(x.core, q.bias + x.bias - <q, x>).
struct alignas(16) ScreenRow {
  float bias, core;  // The core is +inf for padding, and for a row that is not finite.
  int32_t component;
};

struct LowestBounds {
  float first = kInfinity<float>, second = kInfinity<float>;
  int32_t row = -1;  // That of the first.

  JAXOPS_HD void Add(float bound, int32_t other) {
    second = std::fmin(second, std::fmax(first, bound));
    row = bound < first ? other : row;
    first = std::fmin(first, bound);
  }

  JAXOPS_HD void Merge(LowestBounds other) {
    Add(other.first, other.row);
    second = std::fmin(second, other.second);
  }
};

template <Platform kPlatform>
struct Screen {
  using Format = knn::Format<kPlatform>;
  // The data is cut into parts, so that a few queries still fill the device.
  static constexpr int kParts = 16;

  int32_t tiles, depth;
  typename Format::Element* elements;
  ScreenRow* rows;
  const int32_t* queries;
  int32_t count;
  LowestBounds* bounds;  // (count, kParts)

  JAXOPS_HD int32_t FirstTile(int part) const { return int64_t{tiles} * part / kParts; }

  // A CPU has the rows one after another, and a GPU in the slabs of knn::TileGemm.
  JAXOPS_HD typename Format::Element* at(int64_t row, int64_t dim) const {
    if (kPlatform == Platform::kCpu) return elements + row * depth + dim;
    const int64_t in_tile = row % knn::kTileRows, in_group = dim % Format::kGroupDims;
    return elements + (row - in_tile) * depth + (dim - in_group) * knn::kTileRows +
           in_tile * Format::kGroupDims + in_group;
  }
};

void RunScreen(const Cpu&, const Screen<Platform::kCpu>& screen);
void RunScreen(const Gpu&, const Screen<Platform::kGpu>& screen);

}  // namespace jaxops::hdbscan
