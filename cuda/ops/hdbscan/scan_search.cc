#include "ops/hdbscan/scan_search.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "common/slicer.h"
#include "common/transfer.h"
#include "ops/distances/products/centre.h"
#include "ops/distances/row_loops.h"
#include "ops/hdbscan/lane_links.h"

namespace jaxops::hdbscan {
namespace {

using distances::Metric, distances::Point;
template <class T>
using Scan = ScanSearch<T, Device::kPlatform>;
using DeviceScreen = Screen<Device::kPlatform>;

// The ε of the bounds in docs/internals/exact-knn.md.
constexpr double kSlack = Device::kPlatform == Platform::kGpu ? 0x1p-11 : 0x1p-20;

// Converts between weights and the screen's bounds, which are (1 + ε) D² / 2 for scaled rows at the
// Euclidean distance D. Both directions round down.
struct Units {
  Metric metric;
  double scale;  // It brings the largest coordinate to between 2^13 and 2^14.

  JAXOPS_HD Units(Metric metric, uint64_t magnitude) : metric(metric) {
    const int exponent = static_cast<int>(magnitude >> 52) - 1023;
    scale = std::ldexp(1.0, Clamp(13 - exponent, -500, 500));
  }

  JAXOPS_HD double per_square() const { return (1 + kSlack) * scale * scale / 2; }

  JAXOPS_HD float BoundOf(double weight) const {
    if (!IsFinite(weight)) return kInfinity<float>;
    const double square = TakesSqrt(metric)           ? weight * weight
                          : HasCosineEpilogue(metric) ? 2 * weight
                                                      : weight;
    const double bound = square * per_square() * (1 - 0x1p-23);
    return bound < 0x1p-100 ? 0 : Min(bound, 0x1p100);
  }

  JAXOPS_HD double WeightOf(float bound) const {
    const double square = bound / per_square() * (1 - 0x1p-40);
    return TakesSqrt(metric) ? std::sqrt(square) : HasCosineEpilogue(metric) ? square / 2 : square;
  }
};

// Stores `value` in the screen's format, and returns what was stored.
JAXOPS_HD double Store(double value, DeviceScreen::Format::Element& element) {
#ifdef __CUDACC__
  element = __half_as_ushort(__float2half(static_cast<float>(value)));
  return __half2float(__ushort_as_half(element));
#else
  return element = value;
#endif
}

template <class T>
void MeasureRows(const Device& device, Scan<T> scan) {
  Clear(device, scan.magnitude, sizeof(uint64_t));
  const auto body = [=] JAXOPS_ON_DEVICE(int64_t row, distances::RowGroup group) {
    if (!IsFinite(scan.forest.cores[row])) return;
    double largest = 0;
    for (int64_t j = group.rank(); j < scan.points.dims; j += group.kSize) {
      largest = Max(largest, std::abs(scan.points[row][j] - scan.centre[j]));
    }
    AtomicMax(*scan.magnitude, BitCast<uint64_t>(largest));
  };
  distances::ForEachRow(device, scan.forest.rows, scan.points.dims, body);
}

template <class T>
void RoundRows(const Device& device, Scan<T> scan) {
  const DeviceScreen screen = scan.screen;
  const auto body = [=] JAXOPS_ON_DEVICE(int64_t row, distances::RowGroup group) {
    const Units units(scan.metric, *scan.magnitude);
    const T core = row < scan.forest.rows ? scan.forest.cores[row] : kInfinity<T>;
    double squares = 0, errors = 0;
    for (int64_t j = group.rank(); j < screen.depth; j += group.kSize) {
      const bool exists = IsFinite(core) && j < scan.points.dims;
      const double exact = exists ? (scan.points[row][j] - scan.centre[j]) * units.scale : 0;
      const double rounded = Store(exact, *screen.at(row, j));
      squares += rounded * rounded, errors += (exact - rounded) * (exact - rounded);
    }
    squares = group.Sum(squares), errors = group.Sum(errors);
    // knn's γ, with 8 more units for the sums of the epilogue. The last term covers underflow.
    const double gamma = (RoundUp(screen.depth, 16) + 40) * 0x1p-23;
    const float bias = (1 - gamma) * squares / 2 - (1 + 1 / kSlack) * errors - 0x1p-90;
    if (group.rank() == 0) screen.rows[row] = {bias, units.BoundOf(core), 0};
  };
  distances::ForEachRow(device, screen.tiles * knn::kTileRows, scan.points.dims, body);
}

// Lists the rows that must search, in any order, and returns their number.
template <class T>
int32_t ListSearchers(const Device& device, Scan<T> scan) {
  Clear(device, scan.searcher_count, sizeof(int32_t));
  ForEach(device, scan.forest.rows, [=] JAXOPS_HD(int32_t row) {
    if (scan.screens) scan.screen.rows[row].component = scan.forest.components[row];
    if (!scan.forest.MustSearch(row, scan.forest.Limit(row))) return;
    scan.searchers[AtomicAdd(*scan.searcher_count, 1)] = row;
  });
  int32_t count;
  CopyToHost(device, &count, scan.searcher_count, sizeof count);
  return count;
}

// Computes the link with the lowest bound. The second lowest is a floor for all the others.
template <class T>
void ApplyBounds(const Device& device, Scan<T> scan, DeviceScreen screen) {
  const auto body = [=] JAXOPS_ON_DEVICE(int64_t i, distances::RowGroup group) {
    const int32_t row = screen.queries[i];
    LowestBounds lowest;
    for (int part = 0; part < screen.kParts; ++part) {
      lowest.Merge(screen.bounds[i * screen.kParts + part]);
    }
    const Point<T> q = scan.points[row], x = scan.points[Max(lowest.row, 0)];
    double sum = 0;
    for (int64_t j = group.rank(); j < scan.points.dims; j += group.kSize) {
      sum += distances::SquaredDifference{}(q[j], x[j]);
    }
    const T distance = distances::Finish(scan.metric, group.Sum(sum), q.scale, x.scale);
    if (group.rank() != 0) return;
    RowState<T> state = scan.forest.states[row];
    T floor = Units(scan.metric, *scan.magnitude).WeightOf(lowest.second);
    if (lowest.row >= 0) {
      const Link<T> link = scan.forest.LinkTo(row, lowest.row, distance);
      if (link < state.candidate) state.candidate = link;
      if (state.candidate.row != link.row) floor = Min(floor, link.weight);
    }
    state.floor = Max(state.floor, floor);
    state.is_settled = state.candidate.weight < state.floor;
    scan.forest.Record(row, state);
  };
  distances::ForEachRow(device, screen.count, scan.points.dims, body);
}

// The lightest link of one query to one chunk of the rows.
template <class T>
struct ReduceChunk {
  Scan<T> scan;
  const int32_t* queries;

  JAXOPS_LANES void operator()(int64_t item) const {
    const Forest<T> forest = scan.forest;
    const int32_t query = queries[item / scan.chunks], begin = item % scan.chunks * scan.kChunk;
    const int32_t end = Min(begin + scan.kChunk, forest.rows), component = forest.components[query];
    const T* distances = IsPrecomputed(scan.metric) ? scan.points[query].values
                                                    : scan.block + item / scan.chunks * forest.rows;
    const T core = forest.cores[query];
    Link<T> best = Link<T>::None();
    for (int32_t first = begin; first < end; first += Lanes::kCount) {
      LaneLinks<T> links;
      Lanes::Each([&](int i) {
        const int32_t row = Min(first + i, end - 1);
        links.Set(i, forest.components[row] != component, Max(core, forest.cores[row]),
                  std::abs(distances[row]), row);
      });
      best = links.Improve(best);
    }
    Lanes::Once([&] { scan.partial[item] = best; });
  }
};

template <class T>
void ScanExactly(const Device& device, Scan<T> scan, int64_t first, int64_t count) {
  if (!IsPrecomputed(scan.metric)) {
    const distances::QueryRange range{first, count, scan.searchers, scan.searcher_count};
    ComputeDistances(device, distances::DistanceBlock<T>{scan.metric, scan.points, scan.points, 1,
                                                         range, scan.block});
  }
  ForEachWithLanes(device, 0, count * scan.chunks, ReduceChunk<T>{scan, scan.searchers + first});
  ForEach(device, count, [=] JAXOPS_HD(int64_t i) {
    const int32_t row = scan.searchers[first + i];
    // The scan may round the candidate's distance up.
    Link<T> best = scan.forest.states[row].candidate;
    for (int c = 0; c < scan.chunks; ++c) best = Min(best, scan.partial[i * scan.chunks + c]);
    scan.forest.Record(row, {best, best.weight, true});
  });
}

}  // namespace

template <class T, Platform kPlatform>
void ScanSearch<T, kPlatform>::Prepare(const Processor& device) const {
  if (!screens) return;
  distances::ChooseCentres(device, points, 1, centre);
  MeasureRows(device, *this);
  RoundRows(device, *this);
}

template <class T, Platform kPlatform>
void ScanSearch<T, kPlatform>::Run(const Processor& device) const {
  const double terms = 1.0 * forest.rows * (IsPrecomputed(metric) ? 1 : points.dims);
  const auto screen_some = [&](int64_t first, int64_t count) {
    DeviceScreen some = screen;
    some.queries = searchers + first, some.count = count;
    if (count > 0) RunScreen(device, some), ApplyBounds(device, *this, some);
  };
  const auto scan_some = [&](int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += block_queries) {
      ScanExactly(device, *this, first + done, Min(count - done, block_queries));
    }
  };
  if (screens)
    Slicer(terms / 16, knn::kTileRows).Run(device, ListSearchers(device, *this), screen_some);
  Slicer(terms, block_queries).Run(device, ListSearchers(device, *this), scan_some);
}

template struct ScanSearch<float, Device::kPlatform>;
template struct ScanSearch<double, Device::kPlatform>;

}  // namespace jaxops::hdbscan
