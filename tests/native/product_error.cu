// Measures the error of the filter's tile products on this GPU, against the bound that exactness
// rests on. NVIDIA does not specify how tensor cores round. Exits with 1 if the bound is passed.
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "common/cards.cuh"
#include "ops/knn/bounds.h"
#include "ops/knn/hopper_product.cuh"
#include "ops/knn/product.cuh"

using namespace jaxops;

namespace {

using Element = TileProduct::Element;
using Pattern = std::function<double(int dim)>;

__global__ void StoreProducts(const Element* tile, int depth, float* out) {
  extern __shared__ uint4 ring[];
  TileProduct::Run(
      ring, tile, [&](int) { return tile; }, 1, depth,
      [&](int, Products& products) {
        products.ForEach(
            [&](float product, int row, int column) { out[row * kTileRows + column] = product; });
      });
}

// The first warpgroup multiplies, and the next thread fetches.
__global__ void StoreHopperProducts(HopperProduct::Rows rows, float* out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) char memory[];
  HopperProduct& product = *reinterpret_cast<HopperProduct*>(memory);
  if (threadIdx.x == 0) product.Init();
  __syncthreads();
  if (threadIdx.x == kGroupThreads) product.Fetch(rows, 0, rows, 1, [](int) { return 0; });
  if (threadIdx.x >= kGroupThreads) return;
  Cursor<HopperProduct::kStages> at;
  product.Multiply(
      at, rows.depth, [](const Gate*) { return 0; },
      [&](HopperProduct::Half& products, int half, int) {
        const int first = half * kGroupRows + threadIdx.x / kWarp * kFragmentRows;
        products.ForEach([&](float value, int side, int column) {
          out[(first + FragmentRow(side)) * kTileRows + FirstFragmentColumn() + column] = value;
        });
      });
#endif
}

// The products of all pairs of a tile's rows, as the tensor cores compute them.
std::vector<float> Multiply(const std::vector<Element>& tile, int depth, bool on_hopper) {
  std::vector<float> products(kTileRows * kTileRows);
  Element* input;
  float* output;
  Check(cudaMalloc(&input, tile.size() * sizeof(Element)));
  Check(cudaMalloc(&output, products.size() * sizeof(float)));
  Check(cudaMemcpy(input, tile.data(), tile.size() * sizeof(Element), cudaMemcpyDefault));
  if (on_hopper) {
    // Nothing reads the gates, so any memory will do.
    const HopperProduct::Rows rows{kTileRows, depth, input, reinterpret_cast<Gate*>(input)};
    Launch(Gpu{}, {1, kGroupThreads + kWarp, sizeof(HopperProduct)}, StoreHopperProducts, rows,
           output);
  } else {
    Launch(Gpu{}, {1, TileProduct::kThreads, TileProduct::kSharedBytes}, StoreProducts, input,
           depth, output);
  }
  Check(cudaMemcpy(products.data(), output, products.size() * sizeof(float), cudaMemcpyDefault));
  Check(cudaFree(input));
  Check(cudaFree(output));
  return products;
}

// The worst error as a share of the bound.
double WorstShare(int dims, const Pattern& pattern, bool on_hopper) {
  std::vector<Element> tile(kTileRows * dims);
  std::vector<double> values(kTileRows * dims);
  const RoundedRows<Platform::kGpu> layout{kTileRows, dims, tile.data()};
  for (int i = 0; i < kTileRows * dims; ++i) {
    const __half value = __double2half(Clamp(pattern(i % dims), -65504, 65504));
    *layout.at(i / dims, i % dims) = BitCast<Element>(__half_raw(value).x);
    values[i] = __half2float(value);
  }
  const auto exact = [&](int a, int b) {
    double sum = 0;
    for (int j = 0; j < dims; ++j) sum += values[a * dims + j] * values[b * dims + j];
    return sum;
  };
  const std::vector<float> products = Multiply(tile, dims, on_hopper);
  const double gamma = ErrorModel::Of<float, Platform::kGpu>(Metric::kEuclidean, dims).gamma;
  std::vector<double> norms(kTileRows);
  for (int a = 0; a < kTileRows; ++a) norms[a] = std::sqrt(exact(a, a));
  double worst = 0;
  for (int a = 0; a < kTileRows; ++a) {
    for (int b = 0; b < kTileRows; ++b) {
      const double error = std::abs(products[a * kTileRows + b] - exact(a, b));
      if (std::isnan(error)) return kInfinity<double>;
      worst = std::max(worst, error / (gamma * norms[a] * norms[b]));
    }
  }
  return worst;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  const auto normal = [&] { return std::normal_distribution<>()(random); };
  const auto near_one = [&] { return std::uniform_real_distribution<>(0.97, 1)(random); };
  std::vector<std::pair<std::string, Pattern>> patterns = {
      {"normal", [&](int) { return 16 * normal(); }},
      {"positive", [&](int) { return 16 * std::abs(normal()); }},
      {"largest", [&](int) { return 65504 * near_one(); }},
      {"subnormal", [&](int) { return 0x1p-18 * std::abs(normal()); }},
      {"every magnitude", [&](int) { return std::exp2(6 * normal()); }}};
  // Truncation loses most where every later product is just too small to reach a large sum.
  for (int bits = 22; bits <= 26; ++bits) {
    patterns.emplace_back("one large, the rest 2^-" + std::to_string(bits), [&, bits](int dim) {
      return 4096 * (dim == 0 ? 1 : std::exp2(-bits / 2.0) * near_one());
    });
  }
  double worst = 0;
  for (int on_hopper = 0; on_hopper <= UsesHopper(); ++on_hopper) {
    for (const auto& [name, pattern] : patterns) {
      std::printf("%-9s%-28s", on_hopper ? "wgmma" : "mma.sync", name.c_str());
      for (int dims : {32, 128, 800, 8192}) {
        const double share = WorstShare(dims, pattern, on_hopper);
        std::printf("  d=%d: %.3f", dims, share);
        worst = std::max(worst, share);
      }
      std::printf("\n");
    }
  }
  std::printf("The worst error is %.3f of the bound.\n", worst);
  return worst <= 1 ? 0 : 1;
}
