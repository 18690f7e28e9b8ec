"""Runs attention on random operands, on each set of kernels, and compares it with the oracle."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.compare import assert_same_bits

HALVES = ("bfloat16", "float16")


class Variant(NamedTuple):
    """One configuration to run attention in. The `variant` fixture of conftest.py applies it."""

    platform: str
    implementation: str
    dtype: str
    gpu_isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))


GPU = [
    *(Variant("gpu", "native", dtype, isa) for dtype in HALVES for isa in (None, "sm_80")),
    Variant("gpu", "native", "float32"),
]
CPU_FLOAT32 = [Variant("cpu", name, "float32") for name in ("native", "xla")]
CPU_OTHERS = [Variant("cpu", "native", dtype) for dtype in (*HALVES, "float64")]
REFERENCES = [Variant("cpu", "xla", "bfloat16"), Variant("cpu", "xla", "float64")]


def on(*variants):
    return pytest.mark.parametrize("variant", variants, indirect=True, ids=str)


# The CPU kernels are one template for all dtypes, so most tests leave out the others there.
on_kernels = on(CPU_FLOAT32[0], *GPU)
on_kernels_and_reference = on(*CPU_FLOAT32, *GPU)
on_every_dtype = on(*CPU_FLOAT32, *CPU_OTHERS, *GPU)


class Shape(NamedTuple):
    rows: int = 2
    queries: int = 130
    keys: int = 130
    heads: int = 4
    key_heads: int = 2
    dims: int = 32
    value_dims: int | None = None

    def __str__(self):
        return "x".join(map(str, filter(None, self)))

    @property
    def pairs(self):
        return self.rows, self.heads, self.queries, self.keys


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def random_operands(shape, dtype, seed=0):
    """Returns the query, key, value and the output's cotangent, by name."""
    rng, value_dims = np.random.default_rng(seed), shape.value_dims or shape.dims
    queries = shape.rows, shape.queries, shape.heads
    keys = shape.rows, shape.keys, shape.key_heads
    shapes = {
        "query": (*queries, shape.dims),
        "key": (*keys, shape.dims),
        "value": (*keys, value_dims),
        "d_out": (*queries, value_dims),
    }
    return {name: normal(rng, extents, dtype) for name, extents in shapes.items()}


def with_bias(shape, dtype, bias_shape=None, bias_dtype=None):
    bias = normal(np.random.default_rng(1), bias_shape or shape.pairs, bias_dtype or dtype)
    return random_operands(shape, dtype) | {"bias": bias}


def packed_ids(rng, rows, tokens, segments=4):
    return np.int32(np.sort(rng.integers(segments, size=(rows, tokens))))


def every_argument(shape, dtype):
    rng, rows = np.random.default_rng(3), shape.rows
    operands = with_bias(shape, dtype, (1, *shape.pairs[1:]))
    compute = np.float64 if dtype == "float64" else np.float32
    operands["d_residual"] = normal(rng, operands["query"].shape[:3], compute)
    return operands, {
        "mask": rng.random((rows, 1, shape.queries, shape.keys)) < 0.9,
        "query_seq_lengths": np.int32([shape.queries, 70]),
        "key_value_seq_lengths": np.int32([150, shape.keys]),
        "query_offset": np.int32([40, -3]),
        "local_window_size": (150, 60),
        "softcap": 4.0,
        "segment_ids": tuple(packed_ids(rng, rows, n, 2) for n in shape.pairs[2:]),
    }


def jit_arrays(function, options):
    """Jits `function` anew. Options that are arrays are traced, and the others are static."""
    traced = {
        name: x
        for name, x in options.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x))
    }
    static = {name: x for name, x in options.items() if name not in traced}
    return functools.partial(jax.jit(functools.partial(function, **static)), **traced)


def both_passes(operands, **options):
    """Runs the forward and backward passes, and names the results as the oracle does."""

    def forward(floats):
        out, residual = jo.dot_product_attention(**floats, **options, return_residual=True)
        return ((out, residual) if "d_residual" in operands else (out,)), residual

    floats = {name: x for name, x in operands.items() if not name.startswith("d_")}
    (out, *_), pull_back, residual = jax.vjp(forward, floats, has_aux=True)
    results = {"out": out, "residual": residual}
    if "d_out" in operands:
        cotangents = tuple(operands[name] for name in ("d_out", "d_residual") if name in operands)
        results |= {f"d_{name}": x for name, x in pull_back(cotangents)[0].items()}
    return results


def run_attention(implementation, operands, **options):
    options["implementation"] = implementation
    return jax.device_get(jit_arrays(both_passes, options)(operands))


def run_in_a_batch(operands, **options):
    """Runs enough copies to fill a GPU, which all must give the same bits, and returns one."""

    def run_copies(query, others, **options):
        return jax.vmap(lambda x: both_passes(others | {"query": x}, **options))(query)

    queries = np.stack([operands["query"]] * 24)
    results = jit_arrays(run_copies, options | {"implementation": "native"})(queries, operands)
    on_host = jax.device_get(results).items()
    first, *others = ({name: x[i] for name, x in on_host} for i in range(len(queries)))
    assert_same_bits(others, [first] * len(others))
    return first


def mismatches(name, got, expected):
    """Returns a list with one message that says where `got` is out of bounds, or an empty list."""
    got, wanted = np.asarray(got).astype(np.float64), expected.value
    assert got.shape == wanted.shape, f"{name} has shape {got.shape}, not {wanted.shape}"
    with np.errstate(invalid="ignore"):
        error = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, abs(got - wanted))
    bound = np.broadcast_to(expected.bound, got.shape)
    wrong = np.argwhere(~(error <= bound))
    if not len(wrong):
        return []
    worst = tuple(map(int, np.unravel_index((error - bound).argmax(), error.shape)))
    box = ", ".join(f"{a}:{b + 1}" for a, b in zip(wrong.min(0), wrong.max(0), strict=True))
    return [
        f"{name}{list(worst)} is {got[worst]:.9g}, not {wanted[worst]:.9g}: off by "
        f"{error[worst]:.3g}, with a bound of {bound[worst]:.3g}. {len(wrong)} of {got.size} "
        f"elements are off, all within [{box}] of shape {got.shape}."
    ]


def assert_within(results, expected):
    lines = [line for name, x in results.items() for line in mismatches(name, x, expected[name])]
    assert not lines, "\n".join(lines)


def check_attention(variant, operands, **options):
    """`operands` are arrays by name, or a Shape. A bias that is an option gets no gradient."""
    if isinstance(operands, Shape):
        operands = random_operands(operands, variant.dtype)
    results = run_attention(variant.implementation, operands, **options)
    if "bias" in options:
        operands = operands | {"bias": options.pop("bias")}
    assert_within(results, oracles.expect(operands, **options))
    return results


def filled_cache(shape, dtype, lengths, page_size=None, seed=0):
    """Returns a cache of `shape.keys` tokens per row, with shuffled pages and NaN in free slots."""
    rng, dims = np.random.default_rng(seed), (shape.dims, shape.value_dims or shape.dims)
    slots, table = (shape.rows, shape.keys), None
    if page_size:
        per_row = -(-shape.keys // page_size)
        slots = shape.rows * per_row + 1, page_size
        table = np.int32(rng.permutation(slots[0])[1:].reshape(shape.rows, per_row))
    pools = [np.full((*slots, shape.key_heads, n), np.nan, jnp.dtype(dtype)) for n in dims]
    cache = jo.KVCache(*pools, np.int32(lengths), table)
    for row, length in enumerate(lengths):
        used = tuple(index[: max(length, 0)] for index in oracles.slots(cache, row))
        for pool in pools:
            pool[used] = normal(rng, pool[used].shape, dtype)
    return cache


def new_tokens(shape, dtype, seed=1):
    """The query, key and value of `shape.queries` tokens."""
    operands = random_operands(shape._replace(keys=shape.queries), dtype, seed)
    return operands["query"], operands["key"], operands["value"]


def check_step(variant, tokens, cache, **options):
    """`tokens` are the new query, key and value, or a Shape."""
    if isinstance(tokens, Shape):
        tokens = new_tokens(tokens, variant.dtype)
    step = jit_arrays(jo.cached_attention, options | {"implementation": variant.implementation})
    out, after = jax.device_get(step(*tokens, cache))
    expected, expected_cache = oracles.cached(*tokens, cache, **options)
    assert out.dtype == tokens[0].dtype
    for name in ("keys", "values"):
        got, wanted = getattr(after, name), getattr(expected_cache, name)
        exactly = oracles.Expected(wanted.astype(np.float64), None, 0)
        assert_within({name: got}, {name: exactly})
    assert_same_bits(after[2:], expected_cache[2:])
    assert_within({"out": out}, {"out": expected})
    return out, after


def decode(step, cache, *tokens):
    """Runs one decoding step for each token of the (B, T, ...) arrays."""

    def one(cache, token):
        return step(*(x[:, None] for x in token), cache)[::-1]

    cache, outs = lax.scan(one, cache, [x.swapaxes(0, 1) for x in tokens])
    return outs[:, :, 0].swapaxes(0, 1), cache


def copies_of(x, compiled):
    """Returns a compiled program's copy instructions that have the shape of `x`."""
    shape = ",".join(map(str, x.shape))
    return re.findall(rf"\[{shape}\]\S* copy\(.*", compiled.as_text())
