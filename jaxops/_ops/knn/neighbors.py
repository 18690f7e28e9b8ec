"""The results of the searches."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Neighbors(NamedTuple):
    """Each query's neighbours, nearest first. An empty slot has distance +inf and index -1."""

    distances: Array
    indices: Array

    def packed(self) -> Array:
        """One float32 array, with each query's k indices and then its k distances.

        An index above 2**24, which float32 might round to another, becomes NaN.
        """
        indices = jnp.where(self.indices > 2**24, jnp.nan, self.indices.astype(jnp.float32))
        return jnp.concatenate([indices, self.distances.astype(jnp.float32)], axis=-1)


class RadiusNeighbors(NamedTuple):
    """Lists as in ``Neighbors``, and the true number of rows within each query's radius."""

    distances: Array
    indices: Array
    counts: Array
