"""Compares results with expected values, leaf by leaf."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import mask_oracles

# What NumPy computes in by default, and what it makes of Python numbers.
_ORACLE_DTYPES = (np.float64, np.int64, np.complex128)
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(dtype):
    return next(kind for kind in _KINDS if jnp.issubdtype(dtype, kind))


def assert_close(actual, expected, tolerance=0, *, dtype=None):
    """Shapes, dtypes and integers must be equal, and floats must be within the tolerance.

    An expected Python number, or NumPy array of float64, int64 or complex128, fixes only the kind
    of dtype: integer, floating or complex. `dtype` states the results' dtype instead, once for all
    leaves or as a list. Values are compared, so -0 equals 0: see `assert_same_bits`.
    """
    leaves = jax.tree.leaves(actual)
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(leaves)
    for got, wanted, stated in zip(leaves, jax.tree.leaves(expected), dtypes, strict=True):
        is_from_jax = isinstance(wanted, jax.Array)
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape, f"the shape is {got.shape}, not {wanted.shape}"
        if stated is None and not is_from_jax and wanted.dtype in _ORACLE_DTYPES:
            kind = _kind(wanted.dtype)
            assert _kind(got.dtype) is kind, f"the dtype is {got.dtype}, not {kind.__name__}"
        else:
            required = wanted.dtype if stated is None else jnp.dtype(stated)
            assert got.dtype == required, f"the dtype is {got.dtype}, not {required}"
        if _kind(got.dtype) in (jnp.bool_, jnp.integer):
            np.testing.assert_array_equal(got, wanted)
        else:
            got, wanted = (x.astype("c16" if x.dtype.kind == "c" else "f8") for x in (got, wanted))
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    """Unlike a comparison of values, this tells -0 from 0, and one NaN from another."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(*(x.ravel().view(np.uint8) for x in (got, wanted)))


def assert_as_numpy(name, implementation, *operands, mapped=None, **options):
    """Compares a masked op or a slice op with its oracle. `mapped` are the in_axes of a vmap."""
    ours = functools.partial(getattr(jo, name), implementation=implementation, **options)
    oracle = functools.partial(getattr(mask_oracles, name), **options)
    if mapped is None:
        return assert_same_bits(jax.jit(ours)(*operands), oracle(*operands))
    pairs = list(zip(operands, mapped, strict=True))
    rows = next(len(x) for x, axis in pairs if axis == 0)
    looped = [oracle(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(rows)]
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *looped)
    assert_same_bits(jax.jit(jax.vmap(ours, mapped))(*operands), stacked)


def assert_exact(neighbors, expected):
    """Equal indices, and distances that differ only by the order of a float64 sum."""
    distances, indices = expected
    np.testing.assert_array_equal(neighbors.indices, indices)
    assert neighbors.distances.dtype == distances.dtype
    tolerance = 1e-12 if distances.dtype == np.float64 else 2.0**-23
    np.testing.assert_allclose(neighbors.distances, distances, rtol=tolerance)


def assert_exact_within(found, expected):
    """``assert_exact`` for a radius search, whose counts must be equal too."""
    assert_exact(found, expected[:2])
    assert_close(found.counts, expected[2], dtype=np.int32)
