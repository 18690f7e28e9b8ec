#include "ops/kmeans/costs.h"

#include "ops/kmeans/loops.h"

namespace jaxops::kmeans {

template <class D, class T>
void ComputeCosts(const D& device, Condition condition, const Costs& costs,
                  const Assignment<T>& assignment, Points<T> centres, Centres which) {
  const Rows<T> rows = assignment.rows;
  ForEachItemInGroups(
      device, condition, rows.batch, rows.points.count,
      [=] JAXOPS_ON_DEVICE(int64_t element, int64_t row) {
        const int32_t label = centres.count > 0 ? assignment.label(element, row) : kExcluded;
        double squares = assignment.takes_part(element, row);
        if (label != kExcluded) {
          squares = SquaredDistance(rows.at(element, row), centres.from(element)[label].values,
                                    centres.dims);
        }
        if (Group{}.rank() > 0) return;
        double& kept = costs.squares[element * rows.points.count + row];
        kept = which == Centres::kAdded ? Min(kept, squares) : squares;
        const double weight = rows.weight(element, row);
        costs.at(element, 0)[row] = kept > 0 && weight > 0 ? kept * weight : 0;
      });
  for (int level = 1; level < costs.levels; ++level) {
    ForEachItemInGroups(device, condition, rows.batch, costs.width(level),
                        [=] JAXOPS_ON_DEVICE(int64_t element, int64_t node) {
                          const int64_t first = node * Costs::kChildren;
                          const double* children = costs.at(element, level - 1) + first;
                          const int count =
                              Min<int64_t>(costs.width(level - 1) - first, Costs::kChildren);
                          double sum = 0;
                          JAXOPS_UNROLL_BY(8)
                          for (int i = Group{}.rank(); i < count; i += Group::kSize)
                            sum += children[i];
                          sum = Group{}.Sum(sum);
                          if (Group{}.rank() == 0) costs.at(element, level)[node] = sum;
                        });
  }
}

template void ComputeCosts(const Device&, Condition, const Costs&, const Assignment<float>&,
                           Points<float>, Centres);
template void ComputeCosts(const Device&, Condition, const Costs&, const Assignment<double>&,
                           Points<double>, Centres);

}  // namespace jaxops::kmeans
