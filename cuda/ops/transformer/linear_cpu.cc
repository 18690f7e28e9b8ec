// x weight^T + bias on the CPU. Neither of its two ways rearranges the weight, and in both every
// row is summed in the same order.
#include "common/simd.h"
#include "common/threads.h"
#include "ops/transformer/linear.h"
#include "ops/transformer/rows_cpu.h"

namespace jaxops {
namespace {

using namespace transformer;

constexpr int kFewRows = 16;

// The part of one product's result that a thread computes.
struct Block {
  int64_t product, first_row, rows, first_column, columns;
};

// Adds the bias to the sums of a block, and rounds them.
template <class Wide>
void Finish(const Linear& op, const Block& block, MatrixView<Wide> sums) {
  std::vector<Wide> bias(block.columns);
  if (op.bias.present) {
    ReadFloats(FloatTypeOf(op.bias.dtype), AddressOf(op.bias, block.product, block.first_column),
               block.columns, bias.data());
  }
  const int64_t first_row = block.product * op.rows() + block.first_row;
  WithTypeOf(op.out, [&]<class T>(T) {
    if constexpr (std::is_same_v<WideOf<T>, Wide>) {
      for (int64_t row = 0; row < block.rows; ++row) {
        T* out = op.out.as<T>() + (first_row + row) * op.columns() + block.first_column;
        const Wide* sum = sums.data + row * sums.row_stride;
#pragma omp simd
        for (int64_t i = 0; i < block.columns; ++i)
          out[i] = T(sum[i * sums.column_stride] + bias[i]);
      }
    }
  });
}

template <class Wide>
void ReadRows(const Linear& op, const Block& block, MatrixView<Wide> to) {
  // If a batch that is one product shares x too, its rows repeat.
  const int64_t depth = op.depth(), own_rows = op.x.total() / depth;
  const int64_t first_row = block.product * op.rows() + block.first_row;
  for (int64_t row = 0; row < block.rows; ++row) {
    ReadFloats(FloatTypeOf(op.x.dtype), AddressOf(op.x, 0, (first_row + row) % own_rows * depth),
               depth, to.data + row * to.row_stride, to.column_stride);
  }
}

// For few rows, whose time goes to reading the weight. Vectors lie along the depth, so the weight
// is read in order and widened in registers.
template <class Stored, int kBytes>
struct Dots {
  using Wide = WideOf<Stored>;
  using Vector = jaxops::Vector<Wide, kBytes>;
  static constexpr int kLanes = kBytes / sizeof(Wide);
  static constexpr int kStep = kBytes / sizeof(Stored), kVectors = kStep / kLanes;

  const Matrix<Wide>&x, &sums;
  const Stored* weight;
  int64_t rows, depth, columns;

  void Run() const {
    constexpr int kColumns = 4;
    for (int64_t column = 0; column < columns; column += kColumns) {
      int64_t row = 0;
      for (; row + 4 <= rows; row += 4) {
        for (int i = 0; i < kColumns; i += 2) Tile<4, 2>(row, column + i);
      }
      for (; row + 2 <= rows; row += 2) Tile<2, kColumns>(row, column);
      if (row < rows) Tile<1, kColumns>(row, column);
    }
  }

  template <int kRows, int kColumns>
  void Tile(int64_t row, int64_t column) const {
    const Stored* weights[kColumns];
    for (int j = 0; j < kColumns; ++j) weights[j] = weight + Min(column + j, columns - 1) * depth;
    Vector lanes[kRows][kColumns] = {};
    int64_t at = 0;
    for (; at + kStep <= depth; at += kStep) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        Vector widened[kVectors];
#pragma omp simd
        for (int k = 0; k < kStep; ++k) reinterpret_cast<Wide*>(widened)[k] = weights[j][at + k];
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
          for (int k = 0; k < kVectors; ++k) {
            lanes[i][j] += widened[k] * reinterpret_cast<const Vector*>(x[row + i] + at)[k];
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        const Vector total = lanes[i][j];
        sums[row + i][column + j] = TreeSum<kLanes>(reinterpret_cast<const Wide*>(&total));
      }
    }
    for (; at < depth; ++at) {
      for (int i = 0; i < kRows; ++i) {
        for (int j = 0; j < kColumns; ++j)
          sums[row + i][column + j] += x[row + i][at] * weights[j][at];
      }
    }
  }
};

template <class Stored>
void MultiplyFewRows(const Linear& op, const Block& block) {
  const Matrix<WideOf<Stored>> x(block.rows, op.depth()), sums(block.rows, block.columns);
  const Stored* weight =
      op.weight.batched<const Stored>()[block.product] + block.first_column * op.depth();
  WithSimd([&](auto bytes) {
    ReadRows(op, block, x.view());
    Dots<Stored, bytes()>{x, sums, weight, block.rows, op.depth(), block.columns}.Run();
  });
  Finish(op, block, sums.view());
}

// Computes weight x^T, with vectors along the rows of x, so only x is transposed.
template <class Wide>
void MultiplyManyRows(const Linear& op, const Block& block) {
  constexpr int kColumns = 64, kDepth = 256;
  const int64_t depth = op.depth();
  Matrix<Wide> x(depth, block.rows), weight(kColumns, kDepth), sums(kColumns, block.rows);
  ReadRows(op, block, x.view().Transposed());
  for (int64_t done = 0; done < block.columns; done += kColumns) {
    Block tile = block;
    tile.first_column += done, tile.columns = Min(block.columns - done, kColumns);
    sums.Clear();
    for (int64_t at = 0; at < depth; at += kDepth) {
      const int steps = Min(depth - at, kDepth);
      WithSimd([&](auto) {
        for (int64_t i = 0; i < tile.columns; ++i) {
          const char* from =
              AddressOf(op.weight, tile.product, (tile.first_column + i) * depth + at);
          ReadFloats(FloatTypeOf(op.weight.dtype), from, steps, weight[i]);
        }
      });
      MatrixProduct<Wide>{.left = weight.view(),
                          .right = x.view(at),
                          .rows = static_cast<int>(tile.columns),
                          .depth = steps,
                          .columns = static_cast<int>(tile.rows)}
          .AddTo(sums.view());
    }
    Finish(op, tile, sums.view().Transposed());
  }
}

// Each block widens its rows anew, so there are only as many as keep the threads busy.
void ForEachBlock(const Cpu& cpu, const Linear& op, auto body) {
  constexpr int64_t kRows = 96, kColumnMultiple = 16, kBlocksPerThread = 4,
                    kLeastProducts = 1 << 18;
  const int64_t rows = op.rows(), columns = op.columns(), bands = CeilDiv(rows, kRows);
  const int64_t column_cost = Min(rows, kRows) * op.depth();
  const int64_t wanted = CeilDiv(kBlocksPerThread * Max(cpu.threads, 1), op.products() * bands);
  const int64_t width =
      RoundUp(Max(CeilDiv(columns, wanted), kLeastProducts / column_cost), kColumnMultiple);
  const int64_t strips = CeilDiv(columns, width);
  const int64_t grain = CeilDiv(kLeastProducts, column_cost * Min(width, columns));
  ParallelFor(cpu, op.products() * bands * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / strips % bands * kRows, column = i % strips * width;
      body(Block{i / strips / bands, row, Min(rows - row, kRows), column,
                 Min(columns - column, width)});
    }
  });
}

}  // namespace

void Linear::Run(const Cpu& cpu, Arena) const {
  const bool widens_to_double = x.dtype.bytes == 8 && weight.dtype.bytes < 8;
  ForEachBlock(cpu, *this, [&](const Block& block) {
    if (rows() <= kFewRows && !widens_to_double) {
      WithTypeOf(weight, [&]<class Stored>(Stored) { MultiplyFewRows<Stored>(*this, block); });
    } else {
      WithWideType(FloatTypeOf(x.dtype),
                   [&]<class Wide>(Wide) { MultiplyManyRows<Wide>(*this, block); });
    }
  });
}

}  // namespace jaxops
