// The floating types that kernels compute on, as a value. NVRTC can compile this header.
#pragma once

#include "common/basics.h"

namespace jaxops {

enum class FloatType { kHalf, kBFloat, kFloat, kDouble };

JAXOPS_HD constexpr int BytesOf(FloatType type) {
  return type == FloatType::kDouble ? 8 : type == FloatType::kFloat ? 4 : 2;
}

}  // namespace jaxops
