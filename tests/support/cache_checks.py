"""Makes calls of cached_attention with any options, and compares them with the oracle."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import cache_oracle
from tests.support.attention_checks import filled_cache, new_tokens, normal
from tests.support.hostile.problems import assert_near, assert_none

SCALED = {"int8": "int8", "scaled_float8": "float8_e4m3fn"}
BYTES = (*SCALED, "float8_e4m3fn", "float8_e5m2")
"""The kinds of 8-bit cache. Any other kind is a dtype, or None for that of the query."""
OPTIONS = ("mask", "sinks", "window", "softcap", "ragged", "packed", "rolling", "read")


def stored_as(kind, cache):
    """Converts a float32 cache. A slot of NaN gets the worst contents that the kind allows."""

    def convert(x):
        if kind not in SCALED:
            return x.astype(jnp.dtype(kind))
        values, scales = cache_oracle.quantized(x, SCALED[kind])
        values[np.isnan(x)] = -128 if kind == "int8" else np.nan
        return jo.Quantized(values, scales)

    return cache._replace(keys=convert(cache.keys), values=convert(cache.values))


def make_call(shape, dtype, kind, lengths, features="", page_size=None, seed=0, **options):
    """Returns the arguments of a call by name. `features` are words of `OPTIONS`.

    Packed tokens have `shape.queries` slots. NaN fills all padding and the cache's free slots.
    """
    rng, features, (rows, tokens) = np.random.default_rng(seed), features.split(), shape[:2]
    assert set(features) <= set(OPTIONS)
    is_packed = "packed" in features
    size = min(tokens, 5) if is_packed else tokens
    drawn = {
        "mask": {"mask": rng.random((rows, size, size)) < 0.6},
        "sinks": {"sinks": 3 + 2 * normal(rng, shape.heads, "float32")},
        "window": {"local_window_size": np.array(shape.keys * 2 // 3, np.int32)},
        "rolling": {"rolling": True, "local_window_size": shape.keys},
        "softcap": {"softcap": 3.0},
        "ragged": {"new_lengths": np.int32([tokens, *rng.integers(0, tokens + 1, rows)])[:rows]},
    }
    options = {k: x for name in drawn if name in features for k, x in drawn[name].items()} | options
    new = new_tokens(shape._replace(rows=1) if is_packed else shape, dtype, seed + 1)
    if "new_lengths" in options:
        options["new_lengths"] = np.int32(options["new_lengths"])
        counts = np.int64(options["new_lengths"]).clip(0)
        for x in new:
            x[
                np.arange(tokens) >= (counts.sum(keepdims=True) if is_packed else counts)[:, None]
            ] = np.nan
    query, key, value = (x[0] if is_packed else x for x in new)
    if "read" in features:
        key = value = None
    cache = stored_as(kind or dtype, filled_cache(shape, "float32", lengths, page_size, seed))
    return {"query": query, "key": key, "value": value, "cache": cache, **options}


def split(arguments):
    """The arguments that are traced, which are the arrays, and the others."""
    traced = {
        name: x
        for name, x in arguments.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x))
    }
    return traced, {name: x for name, x in arguments.items() if name not in traced}


def function_of(arguments, implementation):
    """Returns a function of the traced arguments that gives the residual too, and those."""
    traced, static = split(arguments)
    call = functools.partial(
        jo.cached_attention, implementation=implementation, **{"return_residual": True} | static
    )
    return lambda traced: call(**traced), traced


def make_check(arguments):
    """Returns a check of a call's results, and the output that it wants."""
    arguments = {name: x for name, x in arguments.items() if name != "return_residual"}
    with np.errstate(invalid="ignore"):
        *wanted, after = cache_oracle.step(**arguments)

    @np.errstate(invalid="ignore")
    def check(results):
        got, cache = jax.device_get(results)
        got = got if isinstance(got, tuple) else (got,)
        assert got[0].dtype == arguments["query"].dtype
        for name, x, expected in zip(("out", "residual"), got, wanted, strict=False):
            assert_near(name, x, *expected)
        if len(got) == 2:
            differs = np.isneginf(got[1]) != np.isneginf(wanted[1].value)
            assert_none(differs & ~wanted[1].exempt, "the residual confuses -inf and NaN")
        assert jax.tree.structure(cache) == jax.tree.structure(after)
        for x, expected in zip(*map(jax.tree.leaves, (cache[:2], after[:2])), strict=True):
            assert x.dtype == expected.dtype
            same = (x == expected) | (np.isnan(x) & np.isnan(expected))
            assert_none(~same, "the cache is off", got=x, wanted=expected)
        np.testing.assert_array_equal(cache.lengths, after.lengths)
        np.testing.assert_array_equal(cache.page_table, after.page_table)

    return check, wanted[0]


def check_call(implementation, arguments):
    """Also checks that a kernel ran or did not, and returns the results."""
    function, traced = function_of(arguments, implementation)
    lowered = jax.jit(function).lower(traced)
    calls_kernel = re.search(r"custom_call @\w*jaxops_cached_attention", lowered.as_text())
    assert bool(calls_kernel) == (implementation != "xla")
    results = jax.device_get(lowered.compile()(traced))
    make_check(arguments)[0](results)
    return results
