// The two devices that an op can run on. An op's steps are overloaded on these types, so one driver
// serves both.
#pragma once

#include <functional>

#include "common/cancellation.h"
#include "common/condition.h"
#include "common/portable.h"

struct CUstream_st;

namespace jaxops {

enum class Platform { kCpu, kGpu };

struct Cpu {
  static constexpr Platform kPlatform = Platform::kCpu;
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
  Progress progress = {};
};

struct Gpu {
  static constexpr Platform kPlatform = Platform::kGpu;
  CUstream_st* stream;
  bool acts_as_oldest = false;  // Use only the kernels for sm_80, the oldest supported GPU.
  Progress progress = {};
};

// Declared here for the handlers, which nvcc does not compile.
void Copy(const Gpu&, void* to, const void* from, int64_t bytes);

}  // namespace jaxops
