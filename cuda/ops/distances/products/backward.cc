#include "ops/distances/products/backward.h"

#include "ops/distances/products/centre.h"
#include "ops/distances/row_loops.h"

namespace jaxops::distances {
namespace {

// A pair is close if its distance is below this share of the own row's centred norm. The GEMM's
// error for any other pair is then about 2^-33 of its term.
constexpr double kCloseShare = 0x1p-20;

struct FindLimit {
  WeightedSums sums;

  template <class Group>
  JAXOPS_HD void operator()(int64_t i, Group group) const {
    const int64_t element = i / sums.own.count, dims = sums.own.dims;
    const float* row = sums.own.from(element)[i % sums.own.count].values;
    const double* centre = sums.centres + element * dims;
    const double squares =
        SumOver(group, dims, [&](int64_t j) { return SquaredDifference{}(row[j], centre[j]); });
    if (group.rank() != 0) return;
    const double limit = squares * (kCloseShare * kCloseShare);
    if (sums.takes_root) {
      sums.limits[i] = std::sqrt(limit) + 0x1p-126;  // The inverse of a far distance is finite.
    } else {
      // Where squared distances underflow to 0, their gradient does not, so every pair is far.
      sums.limits[i] = limit < 0x1p-149 ? -1 : limit;
    }
  }
};

// Adds up the splits of an own row and its close pairs, in the first split's products.
struct FinishRow {
  WeightedSums sums;
  float* gradient;

  template <class Group>
  JAXOPS_HD void operator()(int64_t i, Group group) const {
    const int64_t rows = sums.own.count, dims = sums.own.dims, element = i / rows, row = i % rows;
    const int64_t first = element * sums.splits * rows + row;
    const float* own = sums.own.from(element)[row].values;
    double* products = sums.products + first * dims;
    const auto for_dims = [&](auto visit) {
      JAXOPS_UNROLL_BY(4)
      for (int64_t j = group.rank(); j < dims; j += Group::kSize) visit(j);
    };
    double total = 0;
    for (int64_t split = 0; split < sums.splits; ++split) {
      const WeightSummary summary = sums.summaries[first + split * rows];
      total += summary.total;
      constexpr int64_t kBlockRows = WeightSummary::kBlockRows;
      const int64_t end = Min((summary.last_close + 1) * kBlockRows, sums.others.count);
      for (int64_t other = summary.first_close * kBlockRows; other < end; ++other) {
        const int64_t pair = row * sums.own_stride + other * sums.other_stride;
        const float distance = sums.distances[element][pair];
        if (!IsClose(distance, sums.limits[i])) continue;
        const double cotangent = sums.cotangent[element][pair];
        const double weight = sums.takes_root ? cotangent / distance : 2 * cotangent;
        const float* y = sums.others.from(element)[other].values;
        for_dims([&](int64_t j) { products[j] += weight * (double{y[j]} - own[j]); });
      }
    }
    const double* centre = sums.centres + element * dims;
    for_dims([&](int64_t j) {
      double product = products[j];
      JAXOPS_UNROLL_BY(8)
      for (int64_t split = 1; split < sums.splits; ++split)
        product += products[split * rows * dims + j];
      gradient[i * dims + j] = total * (own[j] - centre[j]) - product;
    });
  }
};

int64_t WantedSplits(const PairwiseBackward& op) {
  constexpr bool kOnGpu = Device::kPlatform == Platform::kGpu;
  constexpr int64_t kEnoughTasks = kOnGpu ? 2048 : 32, kMinSplitRows = 256, kMaxSplits = 256;
  using Task = std::conditional_t<kOnGpu, GpuWeightedTask, CpuWeightedTask>;
  const int64_t tasks = Task::PerSplit(op.gradient.batch, op.gradient.dim(0), op.gradient.dim(1));
  const int64_t others = (op.of_y ? op.x : op.y).dim(0);
  return Clamp(Min(CeilDiv(kEnoughTasks, tasks), others / kMinSplitRows), 1, kMaxSplits);
}

WeightedSums Plan(const PairwiseBackward& op, int64_t splits, Arena& scratch) {
  const int64_t batch = op.gradient.batch, rows = batch * op.gradient.dim(0), m = op.y.dim(0);
  return {.takes_root = TakesSqrt(op.metric),
          .batch = batch,
          .own = Points<float>::Of(op.of_y ? op.y : op.x),
          .others = Points<float>::Of(op.of_y ? op.x : op.y),
          .distances = op.distances.batched<const float>(),
          .cotangent = op.cotangent.batched<const float>(),
          .own_stride = op.of_y ? 1 : m,
          .other_stride = op.of_y ? m : 1,
          .splits = splits,
          .centres = scratch.take<double>(batch * op.gradient.dim(1)),
          .limits = scratch.take<float>(rows),
          .summaries = scratch.take<WeightSummary>(splits * rows),
          .products = scratch.take<double>(splits * op.gradient.total())};
}

int64_t BytesFor(const PairwiseBackward& op, int64_t splits) {
  Arena counter;
  Plan(op, splits, counter);
  return counter.used();
}

}  // namespace

int64_t PairwiseBackward::ScratchBytes(const Device&) const {
  return BytesFor(*this, WantedSplits(*this));
}

void PairwiseBackward::Run(const Device& device, Arena scratch) const {
  if (distances.size() == 0) return Clear(device, gradient.data, gradient.bytes());
  // A shard of the batch may want more splits than the whole batch has left room for.
  int64_t splits = WantedSplits(*this);
  while (splits > 1 && BytesFor(*this, splits) > scratch.left()) --splits;
  const WeightedSums sums = Plan(*this, splits, scratch);
  const int64_t rows = sums.batch * sums.own.count, dims = sums.own.dims;
  ChooseCentres(device, sums.own, sums.batch, sums.centres);
  ForEachRow(device, rows, dims, FindLimit{sums});
  MultiplyWeights(device, sums);
  ForEachRow(device, rows, splits * dims, FinishRow{sums, gradient.as<float>()});
}

}  // namespace jaxops::distances
