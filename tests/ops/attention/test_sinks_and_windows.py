"""Attention with sinks, and with a traced window."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    CPU_FLOAT32,
    CPU_OTHERS,
    GPU,
    Shape,
    assert_within,
    both_passes,
    check_attention,
    every_argument,
    on,
    on_kernels,
    on_kernels_and_reference,
    random_operands,
    run_attention,
)

INT32 = np.iinfo(np.int32)


@on(*CPU_FLOAT32, CPU_OTHERS[0], CPU_OTHERS[2], *GPU)
def test_sinks_with_every_other_argument(variant):
    operands, options = every_argument(Shape(2, 130, 170), variant.dtype)
    operands["sinks"] = np.array([4, -np.inf, 0.5, 7], jnp.dtype(variant.dtype))
    results = check_attention(variant, operands, **options)
    assert results["d_sinks"][1] == 0


@on_kernels_and_reference
def test_a_query_without_keys_has_only_its_sink_and_padding_has_none(variant):
    operands = random_operands(Shape(2, 5, 7, 3, 1, 16), variant.dtype)
    operands |= {"sinks": np.float32([1.5, -np.inf, -200]), "d_residual": np.ones((2, 5, 3), "f4")}
    operands["query"][:] = operands["d_out"][:] = operands["d_residual"][1, 2:] = np.nan
    lengths = {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([0, 0])}
    results = run_attention(variant.implementation, operands, **lengths)
    residual = np.tile(operands["sinks"], (2, 5, 1))
    residual[1, 2:] = -np.inf
    np.testing.assert_allclose(results.pop("residual"), residual, rtol=2.0**-22)
    np.testing.assert_allclose(results.pop("d_sinks"), [7, 0, 7], rtol=2.0**-22)
    assert not any(x.any() for x in results.values())


@on_kernels
def test_a_sink_counts_once_when_the_keys_are_split(variant):
    operands = random_operands(Shape(1, 2, 2100, 4, 1, 64), variant.dtype)
    check_attention(variant, operands | {"sinks": np.float32([8, 1e4, -1e4, 10])})


@on_kernels_and_reference
def test_vmap_maps_sinks_and_windows(variant):
    operands = random_operands(Shape(2, 40, 40), variant.dtype)
    sinks, windows = np.float32([[1, 2, 3, 4], [3, 0, -1, 2]]), np.int32([[3, 9], [20, 0]])

    def run(sinks, window):
        options = {"local_window_size": window, "implementation": variant.implementation}
        return both_passes(operands | {"sinks": sinks}, **options)

    results = jax.jit(jax.vmap(run))(sinks, windows)
    for i in range(2):
        expected = oracles.expect(operands | {"sinks": sinks[i]}, local_window_size=windows[i])
        assert_within({name: x[i] for name, x in results.items()}, expected)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_forward_mode_and_second_derivatives_reach_the_sinks(device, x64):
    operands = random_operands(Shape(1, 4, 5, 2, 1, 3), "float64")
    sinks, step = np.array([0.3, 1.0]), np.array([1e-6, -2e-6])

    def run(sinks):
        return both_passes(operands | {"sinks": sinks}, implementation="native")

    tangents = jax.jit(lambda: jax.jvp(run, [sinks], [step])[1])()
    above, below = (oracles.passes(operands, np.float64, sinks=sinks + d)[0] for d in (step, -step))
    for name in above:
        np.testing.assert_allclose(tangents[name], (above[name] - below[name]) / 2, atol=1e-13)


@pytest.mark.parametrize("is_causal", [False, True])
@on_kernels_and_reference
def test_one_program_serves_every_traced_window(variant, is_causal):
    operands = random_operands(Shape(2, 150, 200, 2, 1), variant.dtype)
    options = {"is_causal": is_causal, "implementation": variant.implementation}
    run = jax.jit(functools.partial(both_passes, **options))
    for window, offset in [
        ((70, 5), (0, 50)),
        ((0, 0), (0, 50)),
        ((-3, 90), (0, 50)),
        ((90, -3), (0, 50)),
        ((-9, -9), (0, 50)),
        ((INT32.max, INT32.max), (INT32.max, INT32.min)),
        ((INT32.min, INT32.max), (INT32.min, 0)),
        ((INT32.max, INT32.min), (INT32.max, 0)),
    ]:
        traced = {"local_window_size": tuple(np.int32(window)), "query_offset": np.int32(offset)}
        expected = oracles.expect(operands, is_causal=is_causal, **traced)
        assert_within(run(operands, **traced), expected)


@on_kernels
def test_a_scan_over_layers_with_different_windows(variant):
    *qkv, _ = random_operands(Shape(1, 90, 90), variant.dtype).values()
    attend = functools.partial(jo.dot_product_attention, *qkv, implementation="native")
    # The second saturates, and the right side is static.
    lefts = np.uint32([7, 2**32 - 1])
    layers = jax.jit(lambda: lax.map(lambda left: attend(local_window_size=(left, 2)), lefts))
    assert layers.lower().as_text().count("@jaxops_attention(") == 1
    for out, left in zip(layers(), lefts, strict=True):
        operands = dict(zip(("query", "key", "value"), qkv, strict=True))
        assert_within({"out": out}, oracles.expect(operands, local_window_size=(left, 2)))
