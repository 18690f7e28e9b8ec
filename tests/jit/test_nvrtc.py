"""Headers that say "NVRTC can compile this header" compile with no standard headers."""

import ctypes
import importlib.metadata

import pytest

from tests.support.processes import ROOT

DECODE = b"""
#include "ops/attention/decode/merge.cuh"
#include "ops/attention/decode/split.cuh"

using namespace jaxops;
using namespace jaxops::attention;

extern "C" __global__ void step(const __grid_constant__ Decoding job, ForwardResults results) {
  using Attention = SplitAttention<Bf16, Bf16, 128>;
  __shared__ alignas(128) char shared[Attention::SharedBytes()];
  for (int task = 0; task < job.split_tasks(); ++task) Attention(job, task, shared).Run();
  __syncthreads();
  for (int task = 0; task < job.merge_tasks(); ++task) SplitMerge<Bf16>(job, task).Run(results);
}
"""

SHORT_DECODE = b"""
#include "ops/attention/decode/short_decode.cuh"

using namespace jaxops;
using namespace jaxops::attention;

extern "C" __global__ void step(const __grid_constant__ ShortDecoding<Bf16> job) {
  __shared__ PartialResults<4, 64> results[job.kMaxGroup];
  const int warp = threadIdx.x / kWarp;
  ShortDecodeWarp<Bf16, 64>(job, blockIdx.y, blockIdx.x).Run(warp, 4, results, warp);
}
"""

PACK = b"""
#include "common/gpu/pack.cuh"

extern "C" __global__ void step(float* x) {
  if (jaxops::Pack<float>::IsAt(x)) jaxops::Pack<float>::Load(x).Store(x + 4);
}
"""


def transformer_kernel(header, parameters, body):
    """A kernel that includes a single header, which must therefore be self-contained."""
    return f"""
    #include "ops/transformer/{header}.cuh"
    using namespace jaxops;
    using namespace jaxops::transformer;
    extern "C" __global__ void step({parameters}) {{ {body} }}
    """.encode()


GROUP = "__shared__ ThreadGroup::Memory shared; ThreadGroup group(blockDim.x, shared);"

# For each kernel, its source and an instruction that its PTX must contain.
KERNELS = {
    "pack": (PACK, "ld.global.v4"),
    "decode": (DECODE, "mma.sync"),
    "short_decode": (SHORT_DECODE, "mma.sync"),
    "norm": (
        transformer_kernel(
            "norm",
            "NormRow<Bf16, float, true> row, NormGradientRow<Fp16, Fp16> back",
            GROUP
            + "row.Run<4, 4>(group), row.RunInOneStep<4>(group), back.Run<8, 2, true>(group);",
        ),
        "rsqrt",
    ),
    "swiglu": (
        transformer_kernel(
            "swiglu", "Bf16* x", "SwigluPack<8>(x, x, x), SwigluBackwardPack<1>(x, x, x, x, x);"
        ),
        "ex2",
    ),
    "rope": (
        transformer_kernel(
            "rope",
            "RopeToken<Bf16, 8, 2> token, double position",
            "token.Run(threadIdx.x, 0, 1, [&] { return position; });",
        ),
        "mul.f64",
    ),
    "gemv": (
        transformer_kernel(
            "gemv",
            "Matmul<Bf16, Bf16> matmul, float* shared",
            "Gemv<Bf16, Bf16, 8, 8, 2, 2>(matmul, blockIdx.x).Run(shared);",
        ),
        "mma.sync",
    ),
    "gemm": (
        transformer_kernel(
            "gemm",
            "Matmul<float, Bf16> matmul",
            "extern __shared__ char shared[]; Gemm<float, Bf16>{matmul}.Run(shared);",
        ),
        "mma.sync",
    ),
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


@pytest.mark.parametrize("name", KERNELS)
def test_a_header_compiles_without_a_warning(name, nvrtc):
    source, instruction = KERNELS[name]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"own.cu", 0, None, None) == 0
    sources = bytes(ROOT / "cuda")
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
