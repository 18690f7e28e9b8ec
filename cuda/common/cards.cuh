// Which kernels the card at hand gets.
#pragma once

#include <cstdlib>
#include <string_view>

#include "common/launch.cuh"

namespace jaxops {

// JAXOPS_GPU_ISA=sm_80 makes any card run as the least that is supported does.
inline bool ActsAsOldestCard() {
  const char* setting = std::getenv("JAXOPS_GPU_ISA");
  const std::string_view wanted = setting ? setting : "";
  if (wanted.empty() || wanted == "sm_80") return !wanted.empty();
  throw std::invalid_argument("JAXOPS_GPU_ISA is '" + std::string(wanted) +
                              "'; set it to sm_80, or unset it");
}

inline bool UsesHopper() {
  return !ActsAsOldestCard() && DeviceAttribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

}  // namespace jaxops
