// The scan that counts: every listed query against every row, in float64 and under any metric.
#pragma once

#include "ops/distances/mapped.h"
#include "ops/knn/search.h"

namespace jaxops::knn {

// A metric of any family, as a fold over the dimensions and an epilogue.
struct CountedMetric {
  enum class Family { kSum, kMapped, kDirect };

  // Jaccard's two counts share one sum. Each is at most 2^24.
  static constexpr double kEither = 0x1p26;

  Family family;
  Metric sum;  // For a mapped metric, its base.
  distances::MappedMetric mapped;
  distances::DirectMetric direct;

  // Calls f(term, combine). The term of two zeros leaves a fold unchanged.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class F>
  JAXOPS_HD void WithFold(F f) const {
    using enum distances::DirectMetric;
    if (family != Family::kDirect) {
      if (SumsAbsoluteDifferences(sum)) return f(distances::AbsoluteDifference{}, Add{});
      if (SumsProducts(sum)) return f(distances::Product{}, Add{});
      return f(distances::SquaredDifference{}, Add{});
    }
    if (direct == kChebyshev) return f(distances::AbsoluteDifference{}, Larger{});
    direct == kHamming ? f(Differs{}, Add{}) : f(JaccardCounts{}, Add{});
  }

  JAXOPS_HD double Distance(double fold, int64_t dims, double query_scale, double row_scale) const {
    using enum distances::DirectMetric;
    if (family != Family::kDirect) {
      const double base = distances::Finish(sum, fold, query_scale, row_scale);
      return family == Family::kMapped ? FromBase(mapped, base) : base;
    }
    if (direct == kChebyshev) return fold;
    if (direct == kHamming) return fold / Max<int64_t>(dims, 1);
    const double either = std::floor(fold / kEither);
    return (fold - either * kEither) / Max(either, 1);
  }

  struct Add {
    JAXOPS_HD double operator()(double a, double b) const { return a + b; }
  };
  struct Larger {
    JAXOPS_HD double operator()(double a, double b) const { return Max(a, b); }
  };
  struct Differs {
    JAXOPS_HD double operator()(double q, double x) const { return q != x ? 1 : 0; }
  };
  struct JaccardCounts {
    JAXOPS_HD double operator()(double q, double x) const {
      return (q != 0) != (x != 0) ? kEither + 1 : q != 0 ? kEither : 0;
    }
  };
};

struct ListedQuery {
  int64_t query;
  double radius;  // Finite.
};

// T is the type of the rows, which are float64 once they are mapped.
template <class T>
struct CountScan {
  CountedMetric metric;
  bool rounds_to_float32, skips_self;
  int64_t batch;
  Points<T> queries, data;
  Mask where;
  const ListedQuery* listed;  // (batch, queries.count), in no fixed order
  const int32_t* lengths;     // (batch)
  int32_t* counts;            // (batch, queries.count), which start at 0

  // The scan of one element of the batch. IsWithin requires such a one.
  JAXOPS_HD CountScan of(int64_t element) const {
    CountScan one = *this;
    one.queries = queries.from(element), one.data = data.from(element);
    one.where = where.from(element);
    one.listed += element * queries.count, one.counts += element * queries.count;
    one.lengths += element;
    return one;
  }

  JAXOPS_HD bool IsWithin(ListedQuery asking, int64_t row, double fold) const {
    if (!where[row] || (skips_self && row == asking.query)) return false;
    const double distance =
        metric.Distance(fold, data.dims, queries[asking.query].scale, data[row].scale);
    return (rounds_to_float32 ? static_cast<float>(distance) : distance) <= asking.radius;
  }
};

template <class T>
void CountByScan(const Cpu&, const CountScan<T>& scan);
template <class T>
void CountByScan(const Gpu&, const CountScan<T>& scan);

}  // namespace jaxops::knn
