#include "ops/kmeans/assignment.h"

#include "ops/kmeans/loops.h"

namespace jaxops::kmeans {
namespace {

template <class T>
Rounding<T> RoundingOfRows(const Assignment<T>& assignment) {
  const knn::Centring centring{assignment.centring.centre, assignment.centring.scale};
  return {assignment.rows, centring, assignment.screen.model, assignment.screen.rows, nullptr, {}};
}

void Reset(const Device& device, const Screen screen) {
  ForEachIf(device, screen.condition, screen.batch, [=] JAXOPS_HD(int64_t element) {
    screen.extremes[element] = {};
    if (element == 0) *screen.open.counts = {};
  });
}

#ifndef __CUDACC__
// Measures how far the centres have drifted, and remembers where they are.
template <class T>
void FollowCentres(const Cpu& cpu, const Assignment<T>& assignment, const Screen& screen,
                   Points<T> centres) {
  const DistanceBounds& bounds = screen.bounds;
  const auto follow_group = [&](int64_t i) {
    const int64_t element = i / bounds.groups, first = i % bounds.groups * bounds.group_size;
    const double scale = RoundingOfRows(assignment).scale(element);
    bounds.group_drifts[i] = 0;
    for (int64_t c = first; c < Min(first + bounds.group_size, centres.count); ++c) {
      const T* centre = centres.from(element)[c].values;
      T* previous = assignment.previous_centres + (element * centres.count + c) * centres.dims;
      if (screen.has_bounds) {
        const double squares = SquaredDistance(centre, previous, centres.dims);
        float& drift = bounds.drifts[element * centres.count + c];
        drift = IsFinite(squares) ? bounds.Raised(0x1p-100f, scale * std::sqrt(squares))
                                  : kInfinity<float>;
        bounds.group_drifts[i] = Max(bounds.group_drifts[i], drift);
      }
      std::copy_n(centre, centres.dims, previous);
    }
  };
  ForEach(cpu, screen.batch * bounds.groups, follow_group,
          GrainFor(bounds.group_size * centres.dims));
}
#endif

}  // namespace

template <class D, class T>
void RoundRows(const D& device, const Assignment<T>& assignment) {
  const Rows<T>& rows = assignment.rows;
  knn::ChooseCentring(device, distances::AsRows(rows.points), rows.mask, assignment.centring);
  Round(device, RoundingOfRows(assignment));
}

template <class D, class T>
void Assign(const D& device, Condition condition, const Assignment<T>& assignment,
            Points<T> centres, bool have_moved) {
  Screen screen = assignment.screen;
  screen.has_bounds = have_moved;
  screen.centres.positions = RoundUp(centres.count, kTileRows), screen.condition = condition;
  Reset(device, screen);
  Rounding<T> rounding = RoundingOfRows(assignment);
  rounding.rows = {screen.batch, centres, {}, {}};
  rounding.out = screen.centres, rounding.extremes = screen.extremes;
  rounding.condition = condition;
  Round(device, rounding);
#ifndef __CUDACC__
  if (condition.holds()) FollowCentres(device, assignment, screen, centres);
#endif
  Label(device, screen, assignment.rows, centres);
}

template void RoundRows(const Device&, const Assignment<float>&);
template void RoundRows(const Device&, const Assignment<double>&);
template void Assign(const Device&, Condition, const Assignment<float>&, Points<float>, bool);
template void Assign(const Device&, Condition, const Assignment<double>&, Points<double>, bool);

}  // namespace jaxops::kmeans
