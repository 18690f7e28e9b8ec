// Vector and the prefetches, for users' kernels that include them under this name. NVRTC can
// compile this header.
#pragma once

#include "common/basics.h"
#include "common/caches.cuh"
