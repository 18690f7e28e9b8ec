import gc
import math
import os
import signal
import tempfile
import types

# Idle BLAS threads spin, which slows the oracles tenfold where test processes share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Importing umap-learn, a reference, makes Numba compile many functions that are never called.
os.environ.setdefault("NUMBA_OPT", "1")

import jax
import pytest

from tests.support.gpu_isa import gpu_isa

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Sharding is tested on simulated devices, wherever the other tests run.
jax.config.update("jax_num_cpu_devices", 8)


def gpus():
    return [device for device in jax.devices() if device.platform == "gpu"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if JAX finds no GPU")
    parser.addoption(
        "--awkward-buffers",
        action="store_true",
        help="give every kernel unaligned buffers full of garbage. Tests of programs' text fail.",
    )


def temporary_folder(config):
    folder = tempfile.TemporaryDirectory(prefix="jaxops-")
    config.add_cleanup(folder.cleanup)
    return folder.name


def pytest_configure(config):
    if config.getoption("--awkward-buffers"):
        from tests.support import awkward_buffers

        awkward_buffers.in_effect().start()
    if config.getoption("--require-gpu") and not gpus():
        raise pytest.UsageError(f"--require-gpu was given, but JAX has only {jax.devices()}")
    if "JAXOPS_CACHE_DIR" not in os.environ:
        os.environ["JAXOPS_CACHE_DIR"] = temporary_folder(config)
    if not gpus():
        # Many tests build the same program. Writes are not atomic, so no two processes share this.
        jax.config.update("jax_compilation_cache_dir", temporary_folder(config))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    # The collector would otherwise scan every imported module again and again while JAX traces.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_runtest_setup(item):
    # Most of the tests' time on a CPU goes into compiling small programs that run only once.
    is_optimized = bool(gpus() or item.get_closest_marker("optimized"))
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


def first_device(platform):
    if platform == "gpu" and not gpus():
        pytest.skip("JAX finds no GPU")
    return jax.devices(platform)[0]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Runs a test on each kind of device that is present."""
    chosen = first_device(request.param)
    with jax.default_device(chosen):
        yield chosen


@pytest.fixture(params=["cpu", "gpu", "gpu-sm_80"])
def any_gpu(request):
    """As ``device``, and once more with the kernels of the oldest supported GPU."""
    platform, _, isa = request.param.partition("-")
    chosen = first_device(platform)
    with jax.default_device(chosen), gpu_isa(isa):
        yield chosen


@pytest.fixture
def ctrl_c_is_handled():
    """Installs the SIGINT handler, which a process started in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


@pytest.fixture
def lowers_for_cuda(monkeypatch):
    """Kernels can be compiled at run time and lowered, also in a build without CUDA."""
    from jaxops._core import native
    from jaxops._jit import nvrtc

    try:
        nvrtc.load()
    except nvrtc.NotFoundError:
        pytest.skip("NVRTC is not installed")
    monkeypatch.setattr(native, "CUDA_VERSION", native.CUDA_VERSION or "13.0")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def variant(request):
    """Puts a Variant of attention_checks.py into effect."""
    chosen = request.param
    with (
        gpu_isa(chosen.gpu_isa),
        jax.default_device(first_device(chosen.platform)),
        jax.enable_x64(chosen.dtype == "float64"),
    ):
        yield chosen


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def clock(monkeypatch):
    """A candidate of ``optimize`` takes a second, times the price of each of our ops in it."""
    from jaxops._transforms.optimize import timing

    def seconds(runnable):
        clock.runs += 1
        text = runnable._compiled.as_text()
        return math.prod(x for op, x in clock.prices.items() if f'"jaxops_{op}"' in text)

    clock = types.SimpleNamespace(runs=0, prices={"rms_norm": 0.5, "knn": 0.5, "attention": 0.5})
    monkeypatch.setattr(timing.Runnable, "seconds", seconds)
    return clock
