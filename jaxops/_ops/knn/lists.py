"""Checks, masks and sorts lists of neighbours, in the same order as the kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.batches import replicated
from jaxops._core.checks import Checks
from jaxops._ops.knn.neighbors import Neighbors


def check_indices(check: Checks, neighbors: Any) -> Array:
    """The indices of lists that the caller passed."""
    if not isinstance(neighbors, tuple) or len(neighbors) != 2:
        raise check.type_error(
            f"neighbors must be a Neighbors, got {type(neighbors).__name__}; "
            "pass the result of knn, or Neighbors(distances, indices)"
        )
    remedy = "the order is Neighbors(distances, indices)"
    return replicated(check.indices("neighbors.indices", neighbors[1], remedy))


def mask_slots(found: Neighbors, kept: Array) -> Neighbors:
    """Empties the slots where ``kept`` is false."""
    return Neighbors(jnp.where(kept, found.distances, jnp.inf), jnp.where(kept, found.indices, -1))


def order_keys(distances: Array) -> Array:
    """Integers in the same order, because XLA's CPU code flushes subnormal numbers to zero."""
    integer = np.iinfo(f"int{8 * distances.dtype.itemsize}")
    bits = lax.bitcast_convert_type(distances, integer.dtype)
    return jnp.where(bits < 0, -(bits & integer.max), bits)


def k_nearest(found: Neighbors, k: int, self_indices: Array | None = None) -> Neighbors:
    """The first ``k`` of each list, sorted by distance and then by index.

    With ``self_indices``, each query's own row comes first whatever its distance.
    """
    distances, indices = found
    keys = order_keys(distances)
    if self_indices is not None:
        keys = jnp.where(indices == self_indices, np.iinfo(keys.dtype).min, keys)
    _, indices, distances = lax.sort((keys, indices, distances), num_keys=2, is_stable=False)
    return Neighbors(distances[:, :k], indices[:, :k])


def merge_lists(
    best: Neighbors, found: Neighbors, k: int, self_indices: Array | None = None
) -> Neighbors:
    """The ``k`` nearest of two lists that share no rows."""
    both = Neighbors(*map(jnp.hstack, zip(best, found, strict=True)))
    return k_nearest(both, k, self_indices)
