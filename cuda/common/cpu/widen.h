// Converts stored numbers to float32 on the CPU.
#pragma once

#include "common/storage.h"

namespace jaxops {

// 8-bit numbers are multiplied by `byte_scale`.
void WidenStored(Storage storage, const char* from, int64_t count, float* to, float byte_scale = 1);

}  // namespace jaxops
