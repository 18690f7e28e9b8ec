"""The tests of ``kernel`` that need a GPU: CUDA graphs, caches, and the driver's limits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from jaxops._core import native
from jaxops._jit import gpus
from tests.support.compare import assert_close
from tests.support.cuda_graphs import ITERATIONS, WITHOUT_GRAPHS, replayed, run_in_a_loop
from tests.support.own_kernels import count_into, examples, new_axpy
from tests.support.processes import python

pytestmark = [
    pytest.mark.parametrize("device", ["gpu"], indirect=True),
    pytest.mark.usefixtures("device"),
]
X = np.float32([1, 2, 3])


@pytest.mark.parametrize("name", examples(np.random.default_rng(0)))
def test_a_graph_replays_on_new_inputs(name):
    runs = [examples(np.random.default_rng(seed))[name] for seed in range(4)]
    functions, inputs, expected = zip(*runs, strict=True)
    assert_close(replayed(functions[0], inputs), expected)


def test_a_kernel_without_operands_stays_in_the_loop():
    """If XLA moved it out, its single handler call would look like a replayed graph."""
    function, operands, _ = examples(np.random.default_rng(0))["iota"]
    _, calls = run_in_a_loop(function, [operands] * 2, WITHOUT_GRAPHS)
    assert calls == {native.JIT_TARGET: ITERATIONS}


def test_code_may_be_loaded_within_a_graph():
    # The option renames the kernel, so that no other test has loaded this code.
    unloaded = new_axpy(options=["-Djaxops_axpy=first_in_a_graph"], reference=None)

    def program(x):
        step = jax.vmap(functools.partial(unloaded, a=2))
        return jax.lax.fori_loop(0, 10, lambda _, total: step(x, total), x)

    inputs = [(scale * np.stack([X, -X]),) for scale in (1, 2, 3)]
    assert_close(replayed(program, inputs), [21 * x for (x,) in inputs])


def test_ptx_for_the_oldest_gpu_runs(monkeypatch):
    monkeypatch.setenv("JAXOPS_GPU_ISA", "sm_80")
    source = "__global__ void f(int* out) { *out = __CUDA_ARCH__; }"
    assert jo.kernel(source, "f", results=np.int32(0), launch=jo.Launch(1, 1))() == 800


def test_cudas_own_headers_are_found():
    source = """
    #include <cuda_fp16.h>
    __global__ void f(const __half* x, __half* out, __half by) { out[threadIdx.x] = x[0] * by; }"""
    function = jo.kernel(
        source, "f", results=lambda x: x, launch=jo.Launch(1, 3), arguments=lambda *xs: (*xs, 1.5)
    )
    assert function(2 * X.astype(np.float16)).tolist() == [3, 3, 3]


def test_a_donated_operand_is_updated_in_place():
    counts, bins = jnp.zeros(1 << 20, np.int32), np.int32([1, 1, 5])
    compiled = jax.jit(count_into, donate_argnums=0).lower(counts, bins).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == counts.nbytes > 100 * memory.temp_size_in_bytes
    assert compiled(counts, bins)[:6].tolist() == [0, 2, 0, 0, 0, 1]


def test_static_shared_memory_counts_against_the_launch():
    source = """
    __global__ void f(int* out) {
      __shared__ volatile int held[10000];
      held[threadIdx.x] = 1, *out = held[0];
    }"""
    max_bytes = gpus.default_gpu().shared_bytes
    function = jo.kernel(source, "f", results=np.int32(0), launch=jo.Launch(1, 1, max_bytes))
    with pytest.raises(Exception, match=rf"shared_bytes is {max_bytes}.*static shared memory"):
        function().block_until_ready()


def test_an_exported_program_holds_the_code():
    checks = [jax.export.DisabledSafetyCheck.custom_call(native.JIT_TARGET)]
    function = jax.jit(functools.partial(new_axpy(reference=None), a=2))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)(X, X)
    assert exported.call(X, X).tolist() == [3, 6, 9]


CACHED = """
import jax, numpy as np
from jaxops._jit import nvrtc
from tests.support import own_kernels

events, compile = [], nvrtc.Nvrtc.compile
nvrtc.Nvrtc.compile = lambda *given: events.append("nvrtc") or compile(*given)
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
function, operands, expected = own_kernels.examples(np.random.default_rng(0))["transpose"]
is_right = np.array_equal(jax.jit(function)(*operands), expected)
print(is_right, "nvrtc" in events, "/jax/compilation_cache/cache_hits" in events)
"""


def test_a_new_process_runs_from_both_caches(tmp_path):
    environment = {
        "JAXOPS_CACHE_DIR": str(tmp_path / "kernels"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "1",
    }
    for expected in ("True True False", "True False True"):
        result = python("-c", CACHED, **environment)
        assert result.stdout.strip() == expected, result.stderr
