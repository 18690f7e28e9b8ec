"""A user's own kernels can include the headers that say so, and NVRTC needs no others."""

import ctypes
import importlib.metadata
from pathlib import Path

import pytest

DECODE = b"""
#include "ops/attention/decode_merge.cuh"
#include "ops/attention/decode_part.cuh"

using namespace jaxops;

extern "C" __global__ void step(const __grid_constant__ Decoding job, ForwardResults results) {
  using Part = PartAttention<Bf16, Bf16, 128>;
  __shared__ alignas(128) char shared[Part::kSharedBytes];
  for (int task = 0; task < job.attend_tasks(); ++task) Part(job, task, shared).Run();
  __syncthreads();
  for (int task = 0; task < job.merge_tasks(); ++task) PartMerge<Bf16>(job, task).Run(results);
}
"""

# For each kernel, its source and an instruction that its PTX must hold.
OWN_KERNELS = {
    "decode": (DECODE, "mma.sync"),
}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    for prefix in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(next(x.locate() for x in files if x.name.startswith(prefix)))
    return library


@pytest.mark.parametrize("name", OWN_KERNELS)
def test_an_own_kernel_compiles_without_a_warning(name, nvrtc):
    source, instruction = OWN_KERNELS[name]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"own.cu", 0, None, None) == 0
    sources = bytes(Path(__file__).parents[1] / "cuda")
    options = [b"-std=c++20", b"-default-device", b"-arch=sm_80", b"-I" + sources]
    status = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options))

    def output(kind):
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    log = output("ProgramLog")
    assert (status, log) == (0, ""), log
    assert instruction in output("PTX")
