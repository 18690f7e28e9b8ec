#include "ops/kmeans/means.h"

#include "ops/kmeans/loops.h"

namespace jaxops::kmeans {

template <class D, class T>
void ListMembers(const D& device, Condition condition, const Means<T>& means,
                 const int32_t* labels) {
  const knn::LabelSort sort = means.sort;
  ForEachItem(device, condition, sort.batch, sort.items,
              [=] JAXOPS_ON_DEVICE(int64_t element, int64_t row) {
                const int32_t label = labels[element * sort.items + row];
                const bool counts = label != kExcluded && means.rows.weight(element, row) > 0;
                sort.of(element).labels[row] = counts ? label : means.clusters;
              });
  knn::SortByLabel(device, condition, sort);
  ForEachItem(device, condition, sort.batch, sort.items,
              [=] JAXOPS_ON_DEVICE(int64_t element, int64_t row) {
                means.members(element)[sort.of(element).position(row)] = row;
              });
}

template <class D, class T>
void ComputeMeans(const D& device, Condition condition, const Means<T>& means) {
  SumPieces(device, condition, means);
  const int64_t dims = means.rows.points.dims;
  const Divider columns(dims);
  ForEachItemInGroups(device, condition, means.rows.batch, means.clusters * dims,
                      [=] JAXOPS_ON_DEVICE(int64_t element, int64_t i) {
                        const auto [cluster, j] = columns.Divide(i);
                        if (means.is_empty(element, cluster)) return;
                        const int32_t* starts = means.starts(element) + cluster;
                        double sum = 0, weight = 0;
                        JAXOPS_UNROLL_BY(8)
                        for (int chunk = starts[0] / means.chunk_rows + Group{}.rank();
                             chunk <= (starts[1] - 1) / means.chunk_rows; chunk += Group::kSize) {
                          const double* piece = means.piece(element, chunk, cluster);
                          sum += piece[j], weight += piece[dims];
                        }
                        sum = Group{}.Sum(sum), weight = Group{}.Sum(weight);
                        if (Group{}.rank() > 0) return;
                        means.values[element * means.clusters * dims + i] =
                            means.origin(element, cluster)[j] + sum / weight;
                        if (j == 0) means.weights[element * means.clusters + cluster] = weight;
                      });
}

template void ListMembers(const Device&, Condition, const Means<float>&, const int32_t*);
template void ListMembers(const Device&, Condition, const Means<double>&, const int32_t*);
template void ComputeMeans(const Device&, Condition, const Means<float>&);
template void ComputeMeans(const Device&, Condition, const Means<double>&);

}  // namespace jaxops::kmeans
