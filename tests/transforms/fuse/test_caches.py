"""Fused decoding steps on 8-bit and rolling caches, with sinks and traced windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from jaxops._jit import compiler, gpus
from jaxops._transforms import jaxprs
from jaxops._transforms.fuse import program
from jaxops._transforms.fuse.plan import plan
from tests.support.compare import assert_same_bits
from tests.support.fuse_graphs import assert_as_unfused
from tests.support.fuse_simulator import regions_of, simulated, unfused

ROWS, HEADS, KEY_HEADS, CAPACITY = 2, 6, 2, 96
CASES = {
    "int8": ("bfloat16", "int8", 64, 1, {"page_size": 16}),
    "scaled_float8": ("float16", "float8_e4m3fn", 200, 2, {"scaled": True}),
    "float32_on_int8": ("float32", "int8", 20, 3, {}),
    "bfloat16": ("bfloat16", "bfloat16", 128, 4, {}),
}


def step(x, cache, sinks, window):
    query, key, value = jnp.split(x + x, [HEADS, HEADS + KEY_HEADS], 2)
    out, cache = jo.cached_attention(
        query, key, value, cache, sinks=sinks, local_window_size=window, rolling=True
    )
    return jo.rms_norm(out), cache


def operands_of(case):
    dtype, stored, dims, tokens, options = CASES[case]
    rng = np.random.default_rng(0)
    cache = jo.KVCache.create(ROWS, CAPACITY, KEY_HEADS, dims, stored, **options)
    old = rng.standard_normal((2, *jax.tree.leaves(cache)[0].shape), np.float32)
    is_scaled = isinstance(cache.keys, jo.Quantized)
    keys, values = (jo.quantize(x, stored) if is_scaled else jnp.asarray(x, stored) for x in old)
    cache = cache._replace(keys=keys, values=values, lengths=jnp.array([40, 10 * CAPACITY - 1]))
    x = jnp.asarray(rng.standard_normal((ROWS, tokens, HEADS + 2 * KEY_HEADS, dims)) / 2, dtype)
    return x, cache, jnp.linspace(-1, 6, HEADS, dtype=jnp.float32), jnp.int32(CAPACITY)


@pytest.mark.parametrize("any_gpu", ["gpu", "gpu-sm_80"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_one_kernel_with_the_unfused_results(any_gpu, case):
    operands = operands_of(case)
    compiled = jax.jit(jo.fuse(step)).lower(*operands).compile()
    assert '"jaxops_cached_attention' not in compiled.as_text()
    (out, cache), (expected, expected_cache) = compiled(*operands), unfused(step, operands)
    assert_as_unfused(out, expected, out.dtype)
    assert_same_bits(cache, expected_cache)


@pytest.mark.parametrize("case", ["int8", "float32_on_int8"])
def test_the_plan_is_right_and_compiles(lowers_for_cuda, case):
    operands = operands_of(case)
    (region,) = regions_of(step, *operands)
    kernel = plan(jaxprs.unwrap(region.ops), gpus.ANY_GPU)
    assert {"quantize", "cached_attention"} <= {step.main.name for step in kernel.steps}
    found = simulated(step, operands, gpus.ANY_GPU, np.random.default_rng(0))
    assert_same_bits(found, unfused(step, operands))
    source = program.write(kernel, gpus.ANY_GPU, len(kernel.buffers), traces=False).source
    assert not compiler.compile_kernel(source, program.KERNEL, gpu=gpus.ANY_GPU).log
