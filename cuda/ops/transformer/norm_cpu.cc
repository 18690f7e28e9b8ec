// RMS normalization on the CPU. A thread takes whole rows, so only its first pass over one reads
// memory. No sum's order depends on the threads or on the instruction set.
#include "common/simd.h"
#include "common/threads.h"
#include "ops/transformer/norm.h"
#include "ops/transformer/row_scale.h"
#include "ops/transformer/rows_cpu.h"

namespace jaxops {
namespace {

using namespace transformer;

// The mean of term(i). Lanes and blocks keep each chain of additions short.
template <class Wide>
Wide Mean(int64_t count, auto term) {
  constexpr int kLanes = 16, kBlock = 32 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    Wide lanes[kLanes] = {};
    for (const int64_t end = Min(i + kBlock, count); i + kLanes <= end; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
    }
    total += TreeSum<kLanes>(lanes);
  }
  for (; i < count; ++i) total += term(i);
  return total / count;
}

// Multiplies by 1 / sqrt(mean(x^2) + eps), which for a tiny row is too large to be one number.
template <class Wide>
class Normalizer {
 public:
  Normalizer(const auto* x, int64_t width, double eps) {
    const auto mean_square = [&](Wide scale) -> Wide {
      const auto square = [&](int64_t i) { return (x[i] * scale) * (x[i] * scale); };
      return Mean<Wide>(width, square) + eps * scale * scale;
    };
    const Wide unscaled = mean_square(1), scale = RowScale(unscaled);
    boost_ = Max(scale, 1);
    factor_ = Min(scale, 1) / std::sqrt(scale == 1 ? unscaled : mean_square(scale));
  }

  Wide operator()(Wide value) const { return value * boost_ * factor_; }

 private:
  Wide boost_, factor_;
};

// Calls `f` with values of the type of `result`, and of `row`, which has that type or the wide one.
void WithTypes(const Array& result, const Array& row, auto f) {
  WithTypeOf(result,
             [&]<class T>(T t) { row.dtype.bytes == sizeof(T) ? f(t, t) : f(t, WideOf<T>{}); });
}

// Row is the type of what is normalized: the sum if there is one, and otherwise x.
template <class T, class Row>
void Normalize(const RmsNorm& op, int64_t begin, int64_t end) {
  using Wide = WideOf<T>;
  const int64_t width = op.x.size();
  const auto xs = op.x.batched<const T>();
  const auto residuals = op.residual.batched<const Row>();
  const auto sums = op.sum.batched<Row>();
  const auto rows = (op.residual.present ? op.sum : op.x).batched<const Row>();
  const auto results = op.normed.batched<T>();
  WideVectors<Wide> weights(op.weight, width, 1);
  for (int64_t element = begin; element < end; ++element) {
    if (op.residual.present) {
      const T* x = xs[element];
      const Row* residual = residuals[element];
      Row* sum = sums[element];
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sum[i] = Row(x[i] + residual[i]);
    }
    const Row* row = rows[element];
    const Wide* weight = weights[element];
    const Normalizer<Wide> normalize(row, width, op.eps);
    T* normed = results[element];
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) normed[i] = T(normalize(row[i]) * weight[i]);
  }
}

// An element's rows are cut into parts by their shape alone. Each part sums its own d_weight.
int64_t PartsOf(const RmsNormBackward& op) {
  constexpr int64_t kMostParts = 256, kLeastRows = 16;
  const int64_t least_rows = Max(GrainFor(op.width()), op.d_weight.present ? kLeastRows : 1);
  return Clamp(op.rows() / least_rows, 1, kMostParts);
}

// A single part needs no more than d_weight itself.
template <class Wide>
Wide* TakePartSums(const RmsNormBackward& op, Arena& arena) {
  const int64_t parts = PartsOf(op);
  if (!op.d_weight.present || parts == 1) return op.d_weight.as<Wide>();
  return arena.take<Wide>(op.d_weight.total() * parts);
}

// `d_sum` and `d_weight` may be null.
template <class T, class Row, class Wide>
void PullBackRow(const Row* x, const Wide* weight, const T* d_normed, const Row* d_sum,
                 int64_t width, double eps, Row* d_x, Wide* d_weight) {
  const Normalizer<Wide> normalize(x, width, eps);
  const Wide along_x =
      Mean<Wide>(width, [&](int64_t i) { return d_normed[i] * weight[i] * normalize(x[i]); });
  const auto gradient = [&](int64_t i) {
    return normalize(d_normed[i] * weight[i] - along_x * normalize(x[i]));
  };
  if (d_sum) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) d_x[i] = Row(gradient(i) + d_sum[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) d_x[i] = Row(gradient(i));
  }
  if (d_weight) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) d_weight[i] += d_normed[i] * normalize(x[i]);
  }
}

template <class T, class Row, class Wide>
void PullBackParts(const RmsNormBackward& op, int64_t begin, int64_t end, Wide* part_sums) {
  const int64_t width = op.width(), rows = op.rows(), parts = PartsOf(op);
  const auto x = op.x.batched<const Row>(), d_sum = op.d_sum.batched<const Row>();
  const auto d_normed = op.d_normed.batched<const T>();
  const auto d_x = op.d_x.batched<Row>();
  WideVectors<Wide> weights(op.weight, width, 1);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t element = task / parts, part = task % parts;
    const Wide* weight = weights[element];
    Wide* d_weight = part_sums ? part_sums + task * width : nullptr;
    if (d_weight) std::fill_n(d_weight, width, Wide{0});
    for (int64_t row = rows * part / parts, last = rows * (part + 1) / parts; row < last; ++row) {
      const int64_t at = row * width;
      PullBackRow(x[element] + at, weight, d_normed[element] + at,
                  op.d_sum.present ? d_sum[element] + at : nullptr, width, op.eps,
                  d_x[element] + at, d_weight);
    }
  }
}

template <class Wide>
void AddParts(const Cpu& cpu, const Wide* part_sums, int64_t parts, const Array& d_weight) {
  constexpr int64_t kColumns = 256;
  const int64_t width = d_weight.size(), strips = CeilDiv(width, kColumns);
  const int64_t grain = GrainFor(parts * Min(width, kColumns));
  ParallelFor(cpu, d_weight.batch * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t element = task / strips, first = task % strips * kColumns;
      const int64_t count = Min(kColumns, width - first);
      double sums[kColumns] = {};
      for (int64_t part = 0; part < parts; ++part) {
        const Wide* terms = part_sums + (element * parts + part) * width + first;
        for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
      }
      std::copy_n(sums, count, d_weight.batched<Wide>()[element] + first);
    }
  });
}

}  // namespace

void RmsNorm::Run(const Cpu& cpu, Arena) const {
  WithTypes(normed, residual.present ? residual : x, [&]<class T, class Row>(T, Row) {
    ParallelFor(cpu, normed.batch, GrainFor(x.size()), [&](int64_t begin, int64_t end) {
      WithSimd([&](auto) { Normalize<T, Row>(*this, begin, end); });
    });
  });
}

int64_t RmsNormBackward::ScratchBytes(const Cpu&) const {
  Arena arena;
  WithWideType(FloatTypeOf(x.dtype), [&]<class Wide>(Wide) { TakePartSums<Wide>(*this, arena); });
  return arena.used();
}

void RmsNormBackward::Run(const Cpu& cpu, Arena arena) const {
  const int64_t parts = PartsOf(*this);
  WithTypes(d_normed, x, [&]<class T, class Row>(T, Row) {
    WideOf<T>* part_sums = TakePartSums<WideOf<T>>(*this, arena);
    ParallelFor(cpu, d_x.batch * parts, GrainFor(x.size() / parts),
                [&](int64_t begin, int64_t end) {
                  WithSimd([&](auto) { PullBackParts<T, Row>(*this, begin, end, part_sums); });
                });
    if (part_sums && parts > 1) AddParts(cpu, part_sums, parts, d_weight);
  });
}

}  // namespace jaxops
