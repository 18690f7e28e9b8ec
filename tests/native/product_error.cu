// Measures the error of the tensor cores' sums on this GPU, against the bound that exactness rests
// on. NVIDIA does not specify how tensor cores round. Exits with 1 if the bound is exceeded.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "common/gpu/architecture.cuh"
#include "ops/knn/filter/bounds.h"
#include "ops/knn/filter/hopper_gemm.cuh"
#include "ops/knn/filter/tile_list.cuh"
#include "ops/knn/tile_gemm.cuh"

using namespace jaxops;
using namespace jaxops::knn;

namespace {

using Rows = RoundedRows<Platform::kGpu>;
using PortableGemm = TileGemm<RowsAre::kData>;
using Pattern = std::function<double(int dim)>;

enum class Method { kMmaSync, kWgmma, kWgmmaWithBiases, kBf16MmaSync, kBf16Wgmma };

__global__ void StoreProducts(Rows tile, float* out) {
  const auto* own_row = tile.at(threadIdx.x, 0);
  PortableGemm::Run(
      AlignedShared(), own_row, [&](int) { return own_row; }, 1, tile.depth,
      [&](int, PortableGemm::Products& products) {
        products.ForEach(
            [&](float product, int row, int column) { out[row * kTileRows + column] = product; });
      });
}

// The first warpgroup multiplies, and the next thread fetches.
__global__ void StoreHopperScores(Rows tile, float* out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Gemm = HopperGemm<1>;
  Gemm& gemm = *AlignedShared<Gemm>();
  if (threadIdx.x == 0) gemm.InitRing();
  if (threadIdx.x < kTileRows) gemm.SetBias(threadIdx.x, tile.states[threadIdx.x].bias);
  __syncthreads();
  Cursor<Gemm::kStages> at{};
  if (threadIdx.x == kWarpgroupThreads) gemm.Fetch(tile, 0, tile, 1, at, [](int) { return 0; });
  if (threadIdx.x >= kWarpgroupThreads) return;
  gemm.Multiply(1, tile.depth, at, [&](Gemm::Half& scores, const RowState*, int, int half) {
    scores.ForEach([&](float score, int thread_row, int column) {
      const int row = Gemm::FirstRow(half) + FragmentRow(thread_row);
      out[row * kTileRows + FirstFragmentColumn() + column] = score;
    });
  });
#endif
}

// The streaming screen's instructions, which take the left factor from registers. A warp has 16
// rows.
template <bool kWgmma>
__global__ void StoreBf16Products(Rows tile, float* out) {
  __shared__ uint4 step[2 * kTileRows];
  const uint32_t* const words = reinterpret_cast<const uint32_t*>(step) + Lane();
  const int first_row = threadIdx.x / kWarp * kFragmentRows;
  Fragment<kTileRows> sums = {};
  for (int dim = 0; dim < tile.depth; dim += 16) {
    __syncthreads();
    step[threadIdx.x] = reinterpret_cast<const uint4*>(tile.at(0, dim))[threadIdx.x];
    FenceProxyAsync();
    __syncthreads();
    const auto word = [&](int row, int half) { return words[(half * kTileRows + row) * kQuad]; };
    const uint32_t rows[] = {word(first_row, 0), word(first_row + 8, 0), word(first_row, 1),
                             word(first_row + 8, 1)};
    if constexpr (kWgmma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      FenceWgmma();
      IssueFromRegisters<Bf16, kTileRows, false>(sums.at, rows, CoreMatrices(step, kTileRows));
      CommitWgmma();
      AwaitMatmuls<0>(sums);
#endif
    } else {
#pragma unroll
      for (int column = 0; column < kTileRows; column += 8) {
        const uint32_t columns[] = {word(column, 0), word(column, 1)};
        MultiplyAdd<Bf16>(sums.at + column / 2, rows, columns);
      }
    }
  }
  sums.ForEach([&](float sum, int thread_row, int column) {
    out[(first_row + FragmentRow(thread_row)) * kTileRows + FirstFragmentColumn() + column] = sum;
  });
}

// The worst error over all pairs of a tile's rows, as a fraction of the bound.
double WorstFraction(int dims, const Pattern& pattern, Method method, Arena memory) {
  const Rows tile = Rows::Take(memory, 1, dims);
  float* scores = memory.take<float>(kTileRows * kTileRows);
  const bool is_bf16 = method == Method::kBf16MmaSync || method == Method::kBf16Wgmma;
  std::vector<double> values(kTileRows * dims), norms(kTileRows);
  for (int i = 0; i < kTileRows * dims; ++i) {
    // Opposite rows make the sums largest where there are biases.
    const double sign = i / dims % 2 ? -1 : 1;
    const double value = sign * Clamp(pattern(i % dims), -65504, 65504);
    const __half fine = __double2half(value);
    const __nv_bfloat16 wide = __double2bfloat16(value);
    *tile.at(i / dims, i % dims) = is_bf16 ? __nv_bfloat16_raw(wide).x : __half_raw(fine).x;
    values[i] = is_bf16 ? __bfloat162float(wide) : __half2float(fine);
  }
  const auto exact = [&](int a, int b) {
    double sum = 0;
    for (int j = 0; j < dims; ++j) sum += values[a * dims + j] * values[b * dims + j];
    return sum;
  };
  const bool has_biases = method == Method::kWgmmaWithBiases;
  for (int a = 0; a < kTileRows; ++a) {
    norms[a] = std::sqrt(exact(a, a));
    tile.states[a].bias = has_biases ? exact(a, a) / 2 : 0;
  }
  if (is_bf16) {
    Launch(Gpu{}, {1, 2 * kTileRows},
           method == Method::kBf16Wgmma ? StoreBf16Products<true> : StoreBf16Products<false>, tile,
           scores);
  } else if (method == Method::kMmaSync) {
    Launch(Gpu{}, {1, PortableGemm::kThreads, PortableGemm::kSharedBytes}, StoreProducts, tile,
           scores);
  } else {
    Launch(Gpu{}, {1, kWarpgroupThreads + kWarp, sizeof(HopperGemm<1>)}, StoreHopperScores, tile,
           scores);
  }
  Check(cudaDeviceSynchronize());
  const double gamma = ErrorModel::Of<float, Platform::kGpu>(Metric::kEuclidean, dims).gamma;
  double worst = 0;
  for (int a = 0; a < kTileRows; ++a) {
    for (int b = 0; b < kTileRows; ++b) {
      const double biases = double{tile.states[a].bias} + tile.states[b].bias;
      const double error = std::abs(scores[a * kTileRows + b] - (exact(a, b) - biases));
      if (std::isnan(error)) return kInfinity<double>;
      worst = std::max(worst, error / (gamma * (has_biases ? biases : norms[a] * norms[b])));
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
  // Truncation loses most where every later product is just too small to change a large sum.
  for (int bits = 22; bits <= 26; ++bits) {
    patterns.emplace_back("one large, the rest 2^-" + std::to_string(bits), [&, bits](int dim) {
      return 4096 * (dim == 0 ? 1 : std::exp2(-bits / 2.0) * near_one());
    });
  }
  std::vector<std::pair<const char*, Method>> methods = {{"mma.sync", Method::kMmaSync},
                                                         {"mma.sync, bf16", Method::kBf16MmaSync}};
  if (UsesHopper(Gpu{})) {
    methods.insert(methods.end(), {{"wgmma", Method::kWgmma},
                                   {"wgmma, bf16", Method::kBf16Wgmma},
                                   {"wgmma, biases", Method::kWgmmaWithBiases}});
  }
  constexpr int64_t kBytes = 4 << 20;
  void* memory;
  Check(cudaMallocManaged(&memory, kBytes));
  double worst = 0;
  for (const auto& [method_name, method] : methods) {
    for (const auto& [name, pattern] : patterns) {
      std::printf("%-15s%-28s", method_name, name.c_str());
      for (int dims : {32, 128, 800, 8192}) {
        const double fraction = WorstFraction(dims, pattern, method, Arena(memory, kBytes));
        std::printf("  d=%d: %.3f", dims, fraction);
        worst = std::max(worst, fraction);
      }
      std::printf("\n");
    }
  }
  std::printf("The worst error is %.3f of the bound.\n", worst);
  return worst <= 1 ? 0 : 1;
}
