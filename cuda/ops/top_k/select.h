// Select for the platform of the compiler at hand. rows.h describes it.
#pragma once

#ifdef __CUDACC__
#include "ops/top_k/select.cuh"
#else
#include "ops/top_k/select_cpu.h"
#endif
