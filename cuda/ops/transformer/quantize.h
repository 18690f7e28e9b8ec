// Symmetric quantization of rows, with a scale for each group of adjacent elements.
#pragma once

#include "common/arena.h"
#include "common/array.h"
#include "common/device.h"

namespace jaxops::transformer {

struct Quantize {
  Array x;       // (D,), of float32 or a half-precision type.
  int largest;   // The magnitude that a group's peak becomes. See quantizer.h.
  Array values;  // (D,), of bytes.
  Array scales;  // (groups,), of float32.

  int64_t group_size() const { return x.size() / scales.size(); }
  int64_t ScratchBytes(const auto&) const { return 0; }

  void Run(const Cpu&, Arena) const;
  void Run(const Gpu&, Arena) const;
};

}  // namespace jaxops::transformer
