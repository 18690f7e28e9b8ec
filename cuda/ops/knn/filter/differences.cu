// The filter's sums of direct differences on the GPU, in float32. They are tiled like a GEMM
// without tensor cores, and a thread's 8 x 16 sums have the layout of the GEMM's accumulators. The
// rows are gathered from the original data, 32 dimensions at a time.
#include "ops/distances/stored_rows.cuh"
#include "ops/knn/filter/filter_kernel.cuh"

namespace jaxops::knn {
namespace {

using distances::Quartet;
using Products = FilterGemm::Products;

constexpr int kSlabQuartets = 8;

// A slab of one tile, in shared memory.
class Slab {
 public:
  // Call this after a barrier that follows the last Load. Each thread looks up one row.
  __device__ void Point(const Differences& differences, const distances::StoredRows& rows,
                        const int32_t* row_indices) {
    const distances::StoredRow row = rows[Max(row_indices[threadIdx.x], 0)];
    starts_[threadIdx.x] = row.bytes, factors_[threadIdx.x] = differences.Factor(row);
  }

  __device__ void Load(const distances::StoredRows& rows, int first_dim) {
    constexpr int kAtOnce = 4, kStride = FilterGemm::kThreads / kSlabQuartets;
    const distances::QuartetReader<false> reader(rows);
    const int quartet = threadIdx.x % kSlabQuartets;
#pragma unroll 1
    for (int first = threadIdx.x / kSlabQuartets; first < kTileRows; first += kAtOnce * kStride) {
      const char* starts[kAtOnce];
      Quartet loaded[1][kAtOnce], (&values)[kAtOnce] = loaded[0];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) starts[i] = starts_[first + i * kStride];
      reader.Read(starts, [&](int) { return first_dim + 4 * quartet; }, loaded);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (float& value : values[i].at) value *= factors_[first + i * kStride];
        values_[first + i * kStride][quartet] = values[i];
      }
    }
  }

  __device__ Quartet at(int row, int quartet) const { return values_[row][quartet]; }

 private:
  Quartet values_[kTileRows][kSlabQuartets + 1];  // The padding avoids bank conflicts.
  const char* starts_[kTileRows];
  float factors_[kTileRows];
};

template <bool kAbsolute>
class DifferenceSums {
 public:
  template <class Visit>
  __device__ void Run(const GpuFilter& filter, const TileList& tile_list, Visit visit) {
    const Differences& differences = filter.differences;
    const int dims = differences.data.dims;
    queries_.Point(differences, differences.queries,
                   filter.queries.row_indices + tile_list.query_tile * kTileRows);
    for (int t = 0; t < tile_list.count; ++t) {
      rows_.Point(differences, differences.data,
                  filter.data.row_indices + tile_list.tile_pairs[t].data_tile * kTileRows);
      Products sums = {};
      for (int first = 0; first < dims; first += 4 * kSlabQuartets) {
        __syncthreads();
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
          (side == 0 ? queries_ : rows_)
              .Load(side == 0 ? differences.queries : differences.data, first);
        }
        __syncthreads();
        const int quartets = Min(kSlabQuartets, (dims - first + 3) / 4);
#pragma unroll 1
        for (int quartet = 0; quartet < quartets; ++quartet) Add(quartet, sums);
      }
#pragma unroll
      for (auto& fragment : sums.fragments) {
        fragment.ForEach([](float& sum, int, int) { sum = -fminf(sum, Differences::kSaturated); });
      }
      visit(t, sums);
    }
  }

 private:
  __device__ void Add(int quartet, Products& sums) const {
    constexpr int kRows = 2 * Products::kFragments;
    Quartet rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows[r] = rows_.at(Products::first_row(0) + FragmentRow(r), quartet);
#pragma unroll
    for (int c = 0; c < Products::kColumns / kQuad; ++c) {
      const Quartet query = queries_.at(
          Products::first_column() + FirstFragmentColumn() + c / 2 * 8 + c % 2, quartet);
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const int r = i % kRows;
        const float difference = query.at[i / kRows] - rows[r].at[i / kRows];
        float& sum = sums.fragments[r / 2].at[c / 2 * 4 + r % 2 * 2 + c % 2];
        sum = kAbsolute ? sum + fabsf(difference) : fmaf(difference, difference, sum);
      }
    }
  }

  Slab queries_, rows_;
};

}  // namespace

void DifferencesRound(const Gpu& gpu, const GpuFilter& filter, Round round) {
  (filter.differences.is_absolute ? LaunchFilterRound<DifferenceSums<true>>
                                  : LaunchFilterRound<DifferenceSums<false>>)(gpu, filter, round);
}

}  // namespace jaxops::knn
