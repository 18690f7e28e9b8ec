// The screen on the CPU. A task multiplies one part of the data by a block of queries in float32,
// and keeps the bounds of a query in each SIMD lane.
#include "common/cpu/matrix.h"
#include "common/cpu/simd.h"
#include "common/cpu/threads.h"
#include "ops/hdbscan/screen.h"

namespace jaxops::hdbscan {
namespace {

using CpuScreen = Screen<Platform::kCpu>;
using knn::kTileRows;

constexpr int kQueries = 64;

void ScreenBlock(const CpuScreen& screen, int64_t first_query, int part) {
  const int count = Min<int64_t>(screen.count - first_query, kQueries);
  Matrix<float> queries(screen.depth, kQueries), products(kTileRows, kQueries);
  float biases[kQueries] = {}, firsts[kQueries], seconds[kQueries];
  int32_t components[kQueries] = {}, rows[kQueries];
  for (int i = 0; i < kQueries; ++i) firsts[i] = seconds[i] = kInfinity<float>, rows[i] = -1;
  for (int i = 0; i < count; ++i) {
    const int32_t query = screen.queries[first_query + i];
    for (int j = 0; j < screen.depth; ++j) queries[j][i] = *screen.at(query, j);
    biases[i] = screen.rows[query].bias, components[i] = screen.rows[query].component;
  }
  for (int32_t tile = screen.FirstTile(part); tile < screen.FirstTile(part + 1); ++tile) {
    const int32_t first = tile * kTileRows;
    const MatrixView<float> data{screen.at(first, 0), screen.depth, 1};
    MatrixProduct<float>{data, queries.view(), kTileRows, screen.depth, count}.WriteTo(
        products.view());
    WithSimd([&](auto) {
      for (int r = 0; r < kTileRows; ++r) {
        const ScreenRow row = screen.rows[first + r];
        const float* product = products[r];
#pragma omp simd
        for (int i = 0; i < kQueries; ++i) {
          const float core = components[i] == row.component ? kInfinity<float> : row.core;
          const float bound = Max(core, biases[i] + row.bias - product[i]);
          seconds[i] = Min(seconds[i], Max(firsts[i], bound));
          rows[i] = bound < firsts[i] ? first + r : rows[i];
          firsts[i] = Min(firsts[i], bound);
        }
      }
    });
  }
  for (int i = 0; i < count; ++i) {
    screen.bounds[(first_query + i) * CpuScreen::kParts + part] = {firsts[i], seconds[i], rows[i]};
  }
}

}  // namespace

void RunScreen(const Cpu& cpu, const CpuScreen& screen) {
  const int64_t blocks = CeilDiv(screen.count, kQueries);
  ParallelFor(cpu, blocks * CpuScreen::kParts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ScreenBlock(screen, i % blocks * kQueries, i / blocks);
  });
}

}  // namespace jaxops::hdbscan
