// The arguments of one search, which every method takes.
#pragma once

#include "ops/distances/distances.h"

namespace jaxops::knn {

using distances::Epilogue, distances::MetricTraits, distances::TermKind, distances::TraitImplies;
using distances::Metric, distances::Point, distances::Points, distances::TraitsOf;

// What a query does with the data row of its own index.
enum class Self {
  kCompetes,  // It is ranked like any other row.
  kLeftOut,   // It is never returned.
  kFirst,     // It comes first, whatever its distance.
};

// The value of `candidates` for a query that was compared with every row.
inline constexpr int32_t kScanned = -1;
// For a query that searched a tree, `candidates` is this minus the number of leaves that it opened.
inline constexpr int32_t kTreeSearched = kScanned - 1;

// The value of `candidates` for a query whose answer is approximate.
inline constexpr int32_t kApproximated = -kLargest<int32_t>;

// Which rows are active. A byte of a mask may hold any nonzero value for true.
struct Mask {
  Batched<const uint8_t> bytes;

  JAXOPS_HD bool operator[](int64_t row) const { return !bytes.data || bytes.data[row] != 0; }
  JAXOPS_HD Mask from(int64_t element) const { return {{bytes[element], bytes.stride}}; }
};

template <class T>
struct Search {
  Metric metric;
  Self self;
  int64_t batch, k;
  Points<T> queries, data;
  Mask query_mask, data_mask;
  int64_t first_output;  // The row of the outputs at which this search starts.
  T* distances;          // (batch, queries.count, k)
  Indices indices;       // The same.
  int32_t* candidates;   // (batch, queries.count): how many rows the filter left, or below 0.

  // The search of `count` elements of the batch.
  JAXOPS_HD Search slice(int64_t element, int64_t count) const {
    Search part = *this;
    part.batch = count;
    part.queries = queries.from(element);
    part.data = data.from(element);
    part.query_mask = query_mask.from(element);
    part.data_mask = data_mask.from(element);
    part.first_output += element * queries.count;
    return part;
  }

  // NaN and +inf make an empty slot.
  JAXOPS_HD void write(int64_t query, int64_t slot, T distance, int64_t index) const {
    const bool found = distance < kInfinity<T>;
    const int64_t at = (first_output + query) * k + slot;
    distances[at] = found ? distance : kInfinity<T>;
    indices.set(at, found ? index : -1);
  }

  JAXOPS_HD void write_empty(int64_t query, int64_t slot) const {
    write(query, slot, kInfinity<T>, -1);
  }
};

}  // namespace jaxops::knn
