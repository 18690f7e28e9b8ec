"""Sinks, dropout, traced windows and wide heads, on each shape that has GPU kernels of its own."""

import functools
import types

import jax
import numpy as np
import pytest

from jaxops._ops.attention import primitives
from jaxops._ops.attention.reference import NO_LIMIT, Inputs
from jaxops._ops.attention.split_tokens import attend_split
from jaxops._ops.distances.row_sharding import RowSharding
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    CPU_FLOAT32,
    GPU,
    Shape,
    assert_within,
    both_passes,
    check_attention,
    every_argument,
    on,
    random_operands,
    run_attention,
    with_bias,
)
from tests.support.compare import assert_same_bits
from tests.support.gpu_isa import gpu_isa

DROPOUT = {"dropout_rate": 0.2, "dropout_key": np.uint32([3, 4])}
SINKS = np.float32([5, -np.inf, 0.5, 2])
LENGTHS = pytest.mark.parametrize(
    ("queries", "keys"), [(3, 1500), (333, 397)], ids=["short", "long"]
)
WIDE = pytest.mark.parametrize(("dims", "value_dims"), [(320, 320), (512, 512), (576, 512)])


def skip_without_a_kernel(variant, dims):
    query = jax.ShapeDtypeStruct((1, 1, 1, dims), variant.dtype)
    if variant.dtype == "float32" and primitives.forward._missing_kernel("cuda", [query] * 3):
        pytest.skip("this GPU has too little shared memory")


@LENGTHS
@pytest.mark.parametrize("dims", [64, 128, 256])
@pytest.mark.parametrize("option", ["sinks", "dropout", "window"])
@on(*GPU)
def test_each_option_alone(variant, option, dims, queries, keys):
    operands = random_operands(Shape(2, queries, keys, 4, 2, dims), variant.dtype)
    causal = {"is_causal": True, "query_offset": keys - queries}
    if option == "sinks":
        sinks = SINKS.astype(operands["query"].dtype if dims == 128 else np.float32)
        check_attention(variant, operands | {"sinks": sinks}, **causal)
    elif option == "dropout":
        check_attention(variant, operands, **DROPOUT, **(causal if dims == 128 else {}))
    else:
        window = np.int32([keys // 2, 1])
        check_attention(variant, operands, local_window_size=window, query_offset=keys - queries)


@pytest.mark.parametrize(("dims", "value_dims"), [(64, 64), (128, 128), (256, 256), (190, 125)])
@on(*GPU)
def test_all_options_together(variant, dims, value_dims):
    operands, options = every_argument(Shape(2, 259, 301, 4, 2, dims, value_dims), variant.dtype)
    options["local_window_size"] = np.int32(options["local_window_size"])
    check_attention(variant, operands | {"sinks": SINKS}, **options, **DROPOUT)


@pytest.mark.parametrize("bias", [(2, 4, 131, 149), (1, 1, 131, 149), (2, 1, 1, 149)], ids=str)
@on(*GPU)
def test_the_gradient_of_a_bias_under_dropout(variant, bias):
    operands = with_bias(Shape(2, 131, 149, dims=64), variant.dtype, bias)
    check_attention(variant, operands, **DROPOUT)


@on(*GPU)
def test_the_backward_pass_repeats_its_bits(variant):
    operands = random_operands(Shape(3, 700, 700, 4, 1, 128), variant.dtype) | {"sinks": SINKS}
    run = jax.jit(functools.partial(both_passes, is_causal=True, **DROPOUT))
    assert_same_bits([run(operands) for _ in range(5)], [run(operands)] * 5)


@LENGTHS
@WIDE
@on(*GPU)
def test_wide_heads(variant, dims, value_dims, queries, keys):
    skip_without_a_kernel(variant, dims)
    operands = random_operands(Shape(2, queries, keys, 4, 1, dims, value_dims), variant.dtype)
    del operands["d_out"]
    check_attention(variant, operands, is_causal=True, query_offset=keys - queries)


@WIDE
@on(*GPU)
def test_wide_heads_with_all_options(variant, dims, value_dims):
    skip_without_a_kernel(variant, dims)
    operands, options = every_argument(Shape(2, 131, 201, 4, 2, dims, value_dims), variant.dtype)
    del operands["d_out"], operands["d_residual"]
    check_attention(variant, operands | {"sinks": SINKS}, **options, **DROPOUT)


@on(GPU[0], GPU[-1])
def test_the_backward_pass_of_wide_heads_is_the_reference(variant):
    operands = random_operands(Shape(2, 70, 90, 4, 2, 320), variant.dtype)
    assert_within(run_attention(None, operands, **DROPOUT), oracles.expect(operands, **DROPOUT))
    with pytest.raises(NotImplementedError, match="backward has CUDA kernels for head sizes up to"):
        run_attention("native", operands)


@pytest.mark.parametrize(
    ("capabilities", "isa", "dtype", "is_refused"),
    [
        (["8.0", "9.0", "10.3"], None, "float32", False),
        (["9.0", "8.9"], None, "float32", True),
        (["12.0"], None, "float32", True),
        (["9.0"], "sm_80", "float32", True),
        (["8.9"], None, "bfloat16", False),
    ],
)
def test_wide_float32_heads_need_much_shared_memory(
    monkeypatch, capabilities, isa, dtype, is_refused
):
    devices = [types.SimpleNamespace(compute_capability=x) for x in capabilities]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    with gpu_isa(isa):
        reason = primitives.forward._missing_kernel(
            "cuda", [jax.ShapeDtypeStruct((1, 1, 1, 264), dtype)] * 3
        )
    assert (
        "compute capability 8.0, 9.0 or 10.x, got 264" in reason if is_refused else reason is None
    )


@on(CPU_FLOAT32[0], GPU[0], GPU[4])
def test_a_ring_of_one_device(variant):
    """The public function would skip the ring. Its two chunks need only one GPU to test."""
    devices = jax.devices(variant.platform)[:1]
    mesh = jax.make_mesh((1,), ("t",), (jax.sharding.AxisType.Auto,), devices=devices)
    operands = random_operands(Shape(2, 601, 601, 4, 2, 128), variant.dtype)
    options = {"scale": 0.1, "softcap": 0.0, "left": NO_LIMIT, "right": 0, "dropout_rate": 0.0}
    in_ring = functools.partial(
        attend_split, RowSharding(mesh, ("t",), True), "native", (*options.items(),)
    )

    @jax.jit
    def run(query, key, value, d_out):
        out, pull_back = jax.vjp(lambda *qkv: in_ring(Inputs(*qkv))[0], query, key, value)
        names = "out", "d_query", "d_key", "d_value"
        return dict(zip(names, [out, *pull_back(d_out)], strict=True))

    assert_within(run(**operands), oracles.expect(operands, scale=0.1, is_causal=True))
