// The point that rows are measured from before they are multiplied. A product's error grows with
// the rows' norms, and a shift changes no difference.
#pragma once

#include "common/device.h"
#include "ops/distances/metric.h"

namespace jaxops::distances {

// Fills `centres`, (batch, dims), with a finite point among the scaled rows of each element.
template <class T>
void ChooseCentres(const Cpu&, Points<T> points, int64_t batch, double* centres);
template <class T>
void ChooseCentres(const Gpu&, Points<T> points, int64_t batch, double* centres);

}  // namespace jaxops::distances
