"""The extension: its build information, its instruction sets, and a build without CUDA."""

import jax
import numpy as np
import pytest

import jaxops as jo
from jaxops import _info
from jaxops._core import native
from tests.support import instruction_sets
from tests.support.processes import ROOT, python

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
MARKER = "each_instruction_set"


def test_the_module_shows_the_build_and_the_devices():
    shown = python("-m", "jaxops", JAX_PLATFORMS="cpu").stdout
    assert f"jaxops {jo.__version__} on jax {jax.__version__}" in shown
    assert f"CUDA kernels: {'nvcc' if jo.info().cuda_version else 'not built'}" in shown
    assert "(cpu): native" in shown


@pytest.mark.optimized  # Some of the tests that it reruns have this marker.
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_other_instruction_sets_are_as_exact(name):
    """Reruns the marked tests, which between them must run every CPU kernel."""
    widest = jo.info().cpu_instruction_set
    if INSTRUCTION_SETS.index(name) >= INSTRUCTION_SETS.index(widest):
        pytest.skip("the other tests use it" if name == widest else f"this CPU lacks {name}")
    environment = {"JAXOPS_CPU_ISA": name, "JAX_PLATFORMS": "cpu", "JAXOPS_SWEEP_SEEDS": "4:5"}
    assert f"CPU kernels: {name}" in python("-m", "jaxops", **environment).stdout
    # Collecting the files without the marker would import Torch, Scanpy and more.
    files = [
        x for x in sorted(ROOT.glob("tests/**/test_*.py")) if f"mark.{MARKER}" in x.read_text()
    ]
    arguments = "-q", "-m", MARKER, "-p", instruction_sets.__name__
    result = python("-m", "pytest", *arguments, *files, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    ran = result.stdout.split(instruction_sets.REPORT)[1].splitlines()[0].split()
    assert set(ran) == {target for target, platform in native.TARGETS if platform == "cpu"}


def test_an_unknown_instruction_set_is_refused():
    assert "JAXOPS_CPU_ISA is 'mmx'" in python("-m", "jaxops", JAXOPS_CPU_ISA="mmx").stderr


def test_require_gpu_fails_without_one():
    result = python(
        "-m", "pytest", "--require-gpu", "--co", "tests/ops/test_top_k.py", JAX_PLATFORMS="cpu"
    )
    assert result.returncode != 0
    assert "--require-gpu was given" in result.stderr


def test_a_gpu_without_kernels_is_explained(monkeypatch):
    monkeypatch.setattr(native, "CUDA_VERSION", None)

    def lower(implementation):
        function = jax.jit(lambda x: jo.top_k(x, 1, implementation=implementation))
        return function.trace(np.zeros(13)).lower(lowering_platforms=("cuda",))

    with pytest.raises(RuntimeError, match=r"no CUDA kernels.*JAXOPS_CUDA=ON"):
        lower(None)
    assert "sort" in lower("xla").as_text()

    class Gpu:
        platform, device_kind = "gpu", "a GPU"

        def __str__(self):
            return "cuda:0"

    monkeypatch.setattr(_info.jax, "local_devices", lambda: [Gpu()])
    assert "cuda:0 (a GPU): this build of jaxops has no CUDA kernels" in str(jo.info())


def test_an_old_driver_is_explained(device, monkeypatch):
    monkeypatch.setattr(native, "CUDA_VERSION", "13.0.88")
    monkeypatch.setattr(native, "driver_version", lambda: (12, 4))
    traced = jax.jit(lambda x: jo.top_k(x, 2)).trace(np.zeros(13))
    with pytest.raises(RuntimeError, match=r"driver for CUDA 13.*ends at CUDA 12\.4.*nvcc 12"):
        traced.lower(lowering_platforms=("cuda",))
    assert jo.top_k(np.float32([1, 5, 3]), 2, implementation="xla").indices.tolist() == [1, 2]


def test_the_driver_version_is_read(device):
    if device.platform != "gpu":
        pytest.skip("there may be no driver")
    assert (12, 0) <= native.driver_version() < (100, 0)


def test_an_older_jaxlib_than_the_builds_is_refused():
    native.check_jaxlib("0.10.2", "0.11.0.dev1")
    with pytest.raises(ImportError, match=r"built on jaxlib 0\.10\.2.*jaxlib 0\.9\.0"):
        native.check_jaxlib("0.10.2", "0.9.0")


def test_an_exported_program_runs(device):
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxops_top_k")]
    platforms = ["cuda" if device.platform == "gpu" else "cpu"]
    function, x = jax.jit(lambda x: jo.top_k(x, 2).indices), np.float32([1, 5, 3])
    exported = jax.export.export(function, platforms=platforms, disabled_checks=checks)(x)
    assert exported.call(x).tolist() == [1, 2]
