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

}  // namespace

template <class D, class T>
void RoundRows(const D& device, const Assignment<T>& assignment) {
  const Rows<T>& rows = assignment.rows;
  knn::ChooseCentring(device, distances::AsRows(rows.points), rows.mask, assignment.centring);
  Round(device, RoundingOfRows(assignment));
}

template <class D, class T>
void Assign(const D& device, Condition condition, const Assignment<T>& assignment,
            Points<T> centres) {
  Screen screen = assignment.screen;
  screen.centres.positions = RoundUp(centres.count, kTileRows), screen.condition = condition;
  Reset(device, screen);
  Rounding<T> rounding = RoundingOfRows(assignment);
  rounding.rows = {screen.batch, centres, {}, {}};
  rounding.out = screen.centres, rounding.extremes = screen.extremes;
  rounding.condition = condition;
  Round(device, rounding);
  Label(device, screen, assignment.rows, centres);
}

template void RoundRows(const Device&, const Assignment<float>&);
template void RoundRows(const Device&, const Assignment<double>&);
template void Assign(const Device&, Condition, const Assignment<float>&, Points<float>);
template void Assign(const Device&, Condition, const Assignment<double>&, Points<double>);

}  // namespace jaxops::kmeans
