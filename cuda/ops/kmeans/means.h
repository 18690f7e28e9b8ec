// The weighted mean of each cluster, summed in float64 in a fixed order.
//
// The rows are sorted by label and cut into chunks. A *piece* is what a chunk has of one cluster,
// and its number is that of the chunk plus that of the cluster. Rows are summed relative to the
// first member of their cluster, so copies of one row have exactly that row as their mean.
#pragma once

#include "ops/kmeans/rows.h"
#include "ops/knn/label_sort.h"

namespace jaxops::kmeans {

template <class T>
struct Means {
  Rows<T> rows;
  int clusters, chunk_rows;
  knn::LabelSort sort;  // Its last group has the rows that are excluded or have no weight.
  int32_t* all_members;
  double* pieces;   // (batch, chunks + clusters, dims + 1). The last column sums the weights.
  double* weights;  // (batch, clusters)
  T* values;        // (batch, clusters, dims). Those of an empty cluster are not written.

  static Means Take(Arena& scratch, Platform platform, Rows<T> rows, int clusters) {
    const int64_t batch = rows.batch, count = rows.points.count, dims = rows.points.dims;
    // A few threads add up a cluster's pieces, so there must not be too many.
    const int chunk_rows = RoundUp(CeilDiv(count, 1 << 14), 128);
    return {rows,
            clusters,
            chunk_rows,
            knn::LabelSort::Take(scratch, platform, count, clusters + 1, batch),
            scratch.take<int32_t>(batch * count),
            scratch.take<double>(batch * (CeilDiv(count, chunk_rows) + clusters) * (dims + 1)),
            scratch.take<double>(batch * clusters),
            scratch.take<T>(batch * clusters * dims)};
  }

  JAXOPS_HD int64_t chunks() const { return CeilDiv(rows.points.count, chunk_rows); }
  JAXOPS_HD int32_t* members(int64_t element) const { return all_members + element * sort.items; }
  JAXOPS_HD const int32_t* starts(int64_t element) const { return sort.of(element).starts; }

  JAXOPS_HD bool is_empty(int64_t element, int64_t cluster) const {
    return starts(element)[cluster] == starts(element)[cluster + 1];
  }

  JAXOPS_HD const T* origin(int64_t element, int64_t cluster) const {
    return rows.at(element, members(element)[starts(element)[cluster]]);
  }

  JAXOPS_HD double* piece(int64_t element, int64_t chunk, int64_t cluster) const {
    return pieces + (element * (chunks() + clusters) + chunk + cluster) * (rows.points.dims + 1);
  }

  // Calls visit(cluster, members, count) for each piece of a chunk.
  template <class Visit>
  JAXOPS_HD void ForEachPiece(int64_t element, int64_t chunk, Visit visit) const {
    const int32_t end = Min<int64_t>((chunk + 1) * chunk_rows, starts(element)[clusters]);
    for (int32_t begin = chunk * chunk_rows; begin < end;) {
      const int32_t cluster = sort.of(element).labels[members(element)[begin]];
      const int32_t next = Min(starts(element)[cluster + 1], end);
      visit(cluster, members(element) + begin, next - begin);
      begin = next;
    }
  }
};

// Sorts the rows by their labels, (batch, rows). is_empty() holds after this.
template <class D, class T>
void ListMembers(const D& device, Condition, const Means<T>& means, const int32_t* labels);

// Follows ListMembers.
template <class D, class T>
void ComputeMeans(const D& device, Condition, const Means<T>& means);

// The first step of ComputeMeans.
template <class T>
void SumPieces(const Cpu&, Condition, const Means<T>& means);
template <class T>
void SumPieces(const Gpu&, Condition, const Means<T>& means);

}  // namespace jaxops::kmeans
