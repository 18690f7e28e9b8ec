// CUB's DeviceSelect::Flagged as an XLA custom call, so that it is timed exactly as jaxops is.
#include <cub/device/device_select.cuh>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// `values` must have room for every flagged entry.
static ffi::Error Select(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::Buffer<ffi::PRED> mask,
                         ffi::ResultBuffer<ffi::F32> values, ffi::ResultBuffer<ffi::S32> count,
                         ffi::ResultBuffer<ffi::U8> scratch) {
  size_t bytes = scratch->element_count();
  const cudaError_t error = cub::DeviceSelect::Flagged(
      scratch->typed_data(), bytes, x.typed_data(), mask.typed_data(), values->typed_data(),
      count->typed_data(), x.element_count(), stream);
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(CubSelect, Select,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::S32>>()
                                  .Ret<ffi::Buffer<ffi::U8>>(),
                              {ffi::Traits::kCmdBufferCompatible});
