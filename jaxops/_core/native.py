"""Loads the extension and registers its FFI targets with JAX."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib.version
from packaging.version import Version

try:
    import _jaxops_core
except ModuleNotFoundError as error:
    raise ImportError(
        "jaxops is not built for this Python. Run `pip install .` in its source folder."
    ) from error

VERSION: str = _jaxops_core.version
FULL_VERSION: str = _jaxops_core.full_version
"""The version and a digest of the native sources. Handlers reject calls from any other."""
BUILT_ON_JAXLIB: str = _jaxops_core.jaxlib_version
CUDA_VERSION: str | None = _jaxops_core.cuda_version
CUDA_ARCHITECTURES: tuple[str, ...] = tuple(_jaxops_core.cuda_architectures.split())
INSTRUCTION_SET: str = _jaxops_core.instruction_set()
CONSTANTS: Mapping[str, Mapping[str, Any]] = _jaxops_core.constants
"""The enums, limits and sizes that the kernels define, by family."""
PLATFORMS = ("cpu", "cuda")
JIT_TARGET = "jaxops_run_time_kernel"
JIT_HANDLER = _jaxops_core.jit_handler
"""The FFI handler that launches JIT-compiled kernels, or None in a build without CUDA."""
INCLUDE_FOLDER = Path(_jaxops_core.__file__).parent / "_jaxops_include"
"""The headers that JIT-compiled kernels may include."""

cancellation_token = _jaxops_core.CancellationToken.with_id
extract_clusters = _jaxops_core.extract_clusters

_REINSTALL = (
    "reinstall with `JAXOPS_CUDA=ON pip install --force-reinstall --no-deps .`, or pass "
    'implementation="xla"'
)
NO_CUDA_KERNELS = f"this build of jaxops has no CUDA kernels. Put nvcc on PATH and {_REINSTALL}"


class Target(NamedTuple):
    """One op's kernel for one platform."""

    handler: Any
    scratch_bytes: Callable[..., int]


def check_jaxlib(built_on: str, running: str) -> None:
    """Raises if jaxlib is older than at build time, where registering could break all of JAX."""
    if Version(running).release < Version(built_on).release:
        raise ImportError(
            f"jaxops was built on jaxlib {built_on} and cannot load in jaxlib {running}. "
            f"Run `pip install --upgrade 'jax>={built_on}'`."
        )


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def cuda_obstacle() -> str | None:
    """Why the CUDA kernels cannot run here, with the remedy, or None if they can."""
    if not CUDA_VERSION:
        return NO_CUDA_KERNELS
    # Compiled kernels run on every driver of their toolkit's major version.
    needed, driver = Version(CUDA_VERSION).major, driver_version()
    if driver and driver[0] < needed:
        return (
            f"this build of jaxops needs a driver for CUDA {needed}, and the one here ends at CUDA "
            f"{driver[0]}.{driver[1]}. Upgrade it, or set CUDACXX to an nvcc {driver[0]}.x and "
            f"{_REINSTALL}"
        )
    return None


def acts_as_oldest_gpu() -> bool:
    """Whether ``JAXOPS_GPU_ISA`` restricts all GPUs to the kernels for sm_80."""
    setting = os.environ.get("JAXOPS_GPU_ISA", "")
    if setting not in ("", "sm_80"):
        raise ValueError(f"JAXOPS_GPU_ISA is '{setting}'; set it to sm_80, or unset it")
    return bool(setting)


def require_cuda(name: str) -> None:
    """Raises while lowering, which is earlier and clearer than a failure in the handler."""
    if reason := cuda_obstacle():
        raise RuntimeError(f"jaxops: {name} is on a GPU, but {reason}.")


def _register() -> dict[tuple[str, str], Target]:
    check_jaxlib(BUILT_ON_JAXLIB, jaxlib.version.__version__)
    targets = {key: Target(*target) for key, target in _jaxops_core.targets().items()}
    for (name, platform), target in targets.items():
        jax.ffi.register_ffi_target(name, target.handler, "CUDA" if platform == "cuda" else "cpu")
    for name in {name for name, _ in targets}:
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    if JIT_HANDLER is not None:
        jax.ffi.register_ffi_target(JIT_TARGET, JIT_HANDLER, "CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(JIT_TARGET)
    return targets


TARGETS = _register()
