// Every product is a long matrix times a few columns, with one thread group for each row on a GPU.
// Its sums have a fixed order, which those of a BLAS do not.
#include "ops/umap/principal_components.h"

#include "common/slicer.h"
#include "ops/umap/basis.h"
#include "ops/umap/noise.h"

#ifndef __CUDACC__
#include <vector>

#include "common/cpu/simd.h"
#include "ops/umap/tile_product_cpu.h"
#endif

namespace jaxops::umap {
namespace {

constexpr int kTile = PrincipalComponents::kTile;
constexpr int32_t kNoExponent = INT32_MIN;

template <class Group, class Term>
JAXOPS_HD auto SumOver(Group group, int64_t count, Term term) {
  decltype(term(0)) sum = 0;
  for (int64_t i = group.rank(); i < count; i += Group::kSize) sum += term(i);
  return group.Sum(sum);
}

// The user's rows, and how to turn them into float32 coordinates.
template <class T>
struct Frame {
  const T* rows;
  int64_t width;
  bool normalizes;
  T bound;
  T *origin, *inverse_unit;

  struct Row {
    const T *values, *origin;
    T factor, inverse_unit, bound;

    JAXOPS_HD T offset(int64_t j) const { return values[j] * factor - origin[j]; }
    JAXOPS_HD float operator[](int64_t j) const {
      return Clamp(offset(j) * inverse_unit, -bound, bound);
    }
  };

  template <class Group>
  JAXOPS_HD T FactorOf(const T* values, Group group) const {
    if (!normalizes) return 1;
    // Dividing by the mean magnitude first keeps the squares in range.
    const T share = T(1) / width;
    const T inverse =
        1 / SumOver(group, width, [&](int64_t j) { return std::abs(values[j]) * share; });
    if (!IsFinite(inverse)) return 0;
    const auto square = [&](int64_t j) { return (values[j] * inverse) * (values[j] * inverse); };
    return inverse / std::sqrt(SumOver(group, width, square));
  }

  template <class Group>
  JAXOPS_HD Row row(int64_t i, Group group) const {
    const T* values = rows + i * width;
    return {values, origin, FactorOf(values, group), *inverse_unit, bound};
  }
};

struct Matrix {
  float* values;
  int64_t width;

  template <class Group>
  JAXOPS_HD const float* row(int64_t i, Group) const {
    return values + i * width;
  }
};

struct RowMajor {
  float* values;
  int columns;

  JAXOPS_HD float& at(int64_t i, int column) const { return values[i * columns + column]; }
};

#ifdef __CUDACC__

template <class Rows, class Result>
struct Product {
  Rows rows;
  Basis basis;
  Result result;

  template <class Group>
  JAXOPS_HD void operator()(int64_t item, Group group) const {
    const int tiles = CeilDiv(basis.columns, kTile);
    const int64_t i = tiles == 1 ? item : item / tiles;
    const int first = (item - i * tiles) * kTile;
    const auto row = rows.row(i, group);
    float sums[kTile] = {};
    JAXOPS_UNROLL_BY(4)
    for (int64_t j = group.rank(); j < basis.length; j += Group::kSize) {
      const float element = row[j];
      JAXOPS_UNROLL
      for (int plane = 0; plane < kTile / 4; ++plane) {
        const Basis::Quad quad = basis.quad(j, first / 4 + plane);
        JAXOPS_UNROLL
        for (int c = 0; c < 4; ++c) sums[4 * plane + c] += element * quad.at[c];
      }
    }
    JAXOPS_UNROLL
    for (int c = 0; c < kTile; ++c) {
      const float sum = group.Sum(sums[c]);
      if (c % Group::kSize == group.rank() && first + c < basis.columns)
        result.at(i, first + c) = IsFinite(sum) ? sum : 0;
    }
  }
};

template <class Rows, class Result>
void Multiply(const Device& device, int64_t count, Rows rows, Basis basis, Result result) {
  ForEachWithGroup(device, count * CeilDiv(basis.columns, kTile),
                   Product<Rows, Result>{rows, basis, result});
}

template <class Body>
void ForEachLine(const Gpu& gpu, int64_t count, int64_t, Body body) {
  ForEachWithGroup(gpu, count, body);
}

#else

template <class Rows, class Result>
void Multiply(const Cpu& cpu, int64_t count, Rows rows, Basis basis, Result result) {
  std::vector<float> tile(basis.length * kTile);
  for (int first = 0; first < basis.columns; first += kTile) {
    for (int64_t j = 0; j < basis.length; ++j) {
      for (int c = 0; c < kTile; ++c) tile[j * kTile + c] = basis.at(j, first + c);
    }
    const int columns = Min(basis.columns - first, kTile);
    ParallelFor(cpu, count, RoundUp(GrainFor(basis.length), 8), [&](int64_t begin, int64_t end) {
      WithSimd([&](auto bytes) {
        using Product = TileProduct<kTile, bytes>;
        for (int64_t i = begin; i < end; i += Product::kRows) {
          decltype(rows.row(i, CpuThreadGroup{})) some[Product::kRows];
          for (int r = 0; r < Product::kRows; ++r)
            some[r] = rows.row(Min(i + r, end - 1), CpuThreadGroup{});
          const Product product(some, tile.data(), basis.length);
          for (int r = 0; r < Min<int64_t>(end - i, Product::kRows); ++r) {
            for (int c = 0; c < columns; ++c)
              result.at(i + r, first + c) = IsFinite(product.at(r, c)) ? product.at(r, c) : 0;
          }
        }
      });
    });
  }
}

// ForEachWithGroup over the sample's rows or columns, which are too few and long for its chunks.
template <class Body>
void ForEachLine(const Cpu& cpu, int64_t count, int64_t length, Body body) {
  ForEach(cpu, count, [&](int64_t i) { body(i, CpuThreadGroup{}); }, GrainFor(2 * length));
}

#endif

// The steps that turn the sample into a centred matrix, in order.
template <class T>
struct Sample {
  Frame<T> frame;
  int64_t capacity;
  const int32_t* given_count;
  int32_t* exponents;
  float *centred, *transposed;

  JAXOPS_HD int64_t count() const { return Min<int64_t>(*given_count, capacity); }
};

template <class T>
struct SetOrigin : Sample<T> {
  JAXOPS_TEAM void operator()(Team team) const {
    const Frame<T>& frame = this->frame;
    const int count = Clamp<int64_t>(this->count(), 1, kOriginRows);
    T factors[kOriginRows];
    for (int i = 0; i < count; ++i)
      factors[i] = frame.FactorOf(frame.rows + i * frame.width, Team::Group{});
    team.ForEach(frame.width, [&](int64_t j) {
      T sorted[kOriginRows];
      for (int i = 0; i < count; ++i) {
        const T value = frame.rows[i * frame.width + j] * factors[i];
        int slot = i;
        for (; slot > 0 && value < sorted[slot - 1]; --slot) sorted[slot] = sorted[slot - 1];
        sorted[slot] = value;
      }
      frame.origin[j] = sorted[(count - 1) / 2];
    });
    team.ForEach(1, [&](int) { *frame.inverse_unit = 1; });
  }
};

template <class T>
struct FindExponent : Sample<T> {
  template <class Group>
  JAXOPS_HD void operator()(int64_t i, Group group) const {
    const auto row = this->frame.row(i, group);
    const double total = SumOver(group, this->frame.width,
                                 [&](int64_t j) { return std::abs(double{row.offset(j)}); });
    const double mean = total / this->frame.width;
    const bool counts = i < this->count() && mean > 0 && IsFinite(mean);
    if (group.rank() == 0) this->exponents[i] = counts ? ilogb(mean) : kNoExponent;
  }
};

// The unit is a geometric mean, which neither a few outliers nor a few near-duplicates decide.
template <class T>
struct SetUnit : Sample<T> {
  JAXOPS_TEAM void operator()(Team team) const {
    constexpr int kLimit = std::numeric_limits<T>::max_exponent - 2;
    const int32_t* exponents = this->exponents;
    const auto counts = [&](int64_t i) -> int { return exponents[i] != kNoExponent; };
    const int rows = Max(team.Sum(this->capacity, counts), 1);
    const int sum = team.Sum(this->capacity, [&](int64_t i) { return counts(i) * exponents[i]; });
    const int exponent = Clamp<int>(std::floor(double(sum) / rows), -kLimit, kLimit);
    team.ForEach(1, [&](int) { *this->frame.inverse_unit = ldexp(1.0, -exponent); });
  }
};

template <class T>
struct Convert : Sample<T> {
  template <class Group>
  JAXOPS_HD void operator()(int64_t i, Group group) const {
    const auto row = this->frame.row(i, group);
    for (int64_t j = group.rank(); j < this->frame.width; j += Group::kSize) {
      this->transposed[j * this->capacity + i] = i < this->count() ? row[j] : 0;
    }
  }
};

template <class T>
struct Centre : Sample<T> {
  template <class Group>
  JAXOPS_HD void operator()(int64_t j, Group group) const {
    float* column = this->transposed + j * this->capacity;
    const int64_t count = this->count();
    const float mean = SumOver(group, count, [&](int64_t i) { return column[i]; }) / count;
    for (int64_t i = group.rank(); i < this->capacity; i += Group::kSize) {
      this->centred[i * this->frame.width + j] = column[i] = i < count ? column[i] - mean : 0;
    }
  }
};

struct OrthonormalizeAxes {
  Basis axes;
  double* products;

  JAXOPS_TEAM void operator()(Team team) const { Orthonormalize(team, axes, products); }
};

template <class T>
void Project(const Device& device, const PrincipalComponents& op, int64_t element,
             PrincipalComponents::Scratch scratch) {
  const int64_t samples = op.sample.dim(0), width = op.sample.dim(1);
  const int columns = op.components.dim(1), padded = RoundUp(columns, kTile);
  Frame<T> frame{op.sample.batched<const T>()[element],
                 width,
                 op.normalizes,
                 T(op.bound),
                 reinterpret_cast<T*>(scratch.origin),
                 reinterpret_cast<T*>(scratch.unit)};
  const Sample<T> sample{frame,
                         samples,
                         op.sample_count.batched<const int32_t>()[element],
                         scratch.exponents,
                         scratch.centred,
                         scratch.transposed};
  RunInTeam(device, SetOrigin<T>{sample});
  ForEachLine(device, samples, width, FindExponent<T>{sample});
  RunInTeam(device, SetUnit<T>{sample});
  ForEachLine(device, samples, width, Convert<T>{sample});
  ForEachLine(device, width, samples, Centre<T>{sample});

  const Basis axes{scratch.axes, width, columns}, scores{scratch.scores, samples, columns};
  const uint32_t* seed = op.seed.batched<const uint32_t>()[element];
  ForEach(device, Max(width, samples) * padded, [=] JAXOPS_HD(int64_t item) {
    const int64_t i = item / padded, column = item % padded;
    if (i < width) axes.at(i, column) = 0;
    if (i < samples) scores.at(i, column) = Noise(*seed, i, column);
  });
  for (int64_t iteration = 0; iteration < op.iterations; ++iteration) {
    if (iteration > 0) Multiply(device, samples, Matrix{scratch.centred, width}, axes, scores);
    Multiply(device, width, Matrix{scratch.transposed, samples}, scores, axes);
    RunInTeam(device, OrthonormalizeAxes{axes, scratch.products});
    Checkpoint(device, 0);
  }
  frame.rows = op.rows.batched<const T>()[element];
  Multiply(device, op.rows.dim(0), frame, axes,
           RowMajor{op.components.batched<float>()[element], columns});
}

}  // namespace

void PrincipalComponents::Run(const Device& device, Arena arena) const {
  const Scratch scratch = TakeScratch(arena);
  WithReal(rows.dtype, [&]<class T>(T) {
    for (int64_t element = 0; element < components.batch; ++element) {
      Project<T>(device, *this, element, scratch);
    }
  });
}

}  // namespace jaxops::umap
