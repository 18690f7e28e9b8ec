"""The dropout mask of attention. cuda/ops/attention/dropout.h computes the same bits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.integers import scramble


class SharedMask(NamedTuple):
    """A ``dropout_key`` that gives all rows and heads the same mask, as Flax does by default."""

    key: Array


def seeds_of(key: Array | SharedMask, rows: int, heads: int) -> Array:
    """Returns the (B, N, 2) seeds of the queries and of the keys. None depends on B or N."""
    if isinstance(key, SharedMask):
        return jnp.broadcast_to(seeds_of(key.key, 1, 1), (rows, heads, 2))
    words = jax.random.bits(key, (2,), jnp.uint32)[None, None]
    of_rows = scramble(words + _count(rows)[:, None, None])
    return scramble((of_rows ^ jnp.flip(words)) + _count(heads)[None, :, None])


def advanced(seeds: Array, first_query: Array, first_key: Array | int = 0) -> Array:
    """The seeds of the block that starts at these positions. The first may be (B,)."""
    starts = jnp.where(
        np.array([[[True, False]]]), jnp.atleast_1d(first_query)[:, None, None], first_key
    )
    return seeds + starts.astype(jnp.uint32)


def keeps(seeds: Array, rate: float, queries: int, keys: int) -> Array:
    """Returns the (B, N, T, S) mask of the weights that are kept."""
    of_queries = scramble(seeds[..., :1] + _count(queries)[None, None]) | 1
    of_keys = scramble(seeds[..., 1:] + _count(keys)[None, None]) | 1
    return of_queries[..., None] * of_keys[..., None, :] >= np.uint32(int(rate * 2**32))


def _count(n: int) -> Array:
    return jnp.arange(n, dtype=jnp.uint32)
