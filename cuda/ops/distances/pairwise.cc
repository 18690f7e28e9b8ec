#include "ops/distances/pairwise.h"

#include "common/driver.h"

namespace jaxops {

void PairwiseDistances::Run(const Device& device, Arena scratch) const {
  WithReal(x.dtype, [&]<class T>(T) {
    const auto points = [&](const Array& array) {
      return ScaledPoints<T>(device, array, TakeScales(scratch, array, metric == Metric::kCosine));
    };
    ComputeDistances(device, DistanceBlock<T>{metric, points(x), points(y), distances.batch,
                                              QueryRange{0, x.dim(0)}, distances.as<T>()});
  });
}

}  // namespace jaxops
