// The approximate search, which works until a sample of its queries reaches a recall.
#pragma once

#include "ops/knn/approximate/plan.h"
#include "ops/knn/filter/filtered.h"

namespace jaxops::knn::approximate {

int64_t SearchBytes(const Cpu&, const SearchShape& shape, Request request);
int64_t SearchBytes(const Gpu&, const SearchShape& shape, Request request);

// Answers each query or appends it to job.fallback. If the exact filter is the faster way to the
// target, it runs that.
template <class T>
void Run(const Cpu&, const FilteredSearch<T>& job, Request request, const T* horizons,
         Arena scratch);
template <class T>
void Run(const Gpu&, const FilteredSearch<T>& job, Request request, const T* horizons,
         Arena scratch);

}  // namespace jaxops::knn::approximate
