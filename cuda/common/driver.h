// Included by drivers, the files that run an op's steps in order. Each driver is compiled twice: by
// the host compiler with Device = Cpu, and by nvcc with Device = Gpu. The CPU tests therefore cover
// its arithmetic.
#pragma once

#ifdef __CUDACC__
#include "common/gpu/launch.cuh"
#else
#include "common/cpu/threads.h"
#endif

namespace jaxops {

#ifdef __CUDACC__
using Device = Gpu;
#else
using Device = Cpu;
#endif

}  // namespace jaxops
