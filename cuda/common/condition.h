// Steps that run only if a flag in device memory is set. An op decides on the device whether it
// needs them, so on a GPU they are always launched, and must cost little when they are idle.
#pragma once

#include "common/portable.h"

namespace jaxops {

struct Condition {
  const bool* flag = nullptr;  // Null for a step that always runs.

  JAXOPS_HD bool holds() const { return !flag || *flag; }
};

}  // namespace jaxops
