"""Puts the rows in random order for the stages after the search.

Any run of vertices is then a random sample, which gives those stages their landmarks and their
negative samples for free. It also keeps the order of the user's rows out of the picture.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.integers import scramble
from jaxops._core.primitive import Implementation, Op


class Shuffle(NamedTuple):
    """Maps the rows to the vertices of the graph. The excluded rows come last."""

    rows: Array
    """The row of each vertex."""
    vertices: Array
    """The vertex of each row."""
    included: Array
    """The number of included rows."""

    @staticmethod
    def of(included: Array, seed: Array, implementation: Implementation) -> "Shuffle":
        """There must be at least one row."""
        return Shuffle(*_shuffle(included, seed, implementation=implementation))

    def to_vertices(
        self, values: Array, implementation: Implementation, size: int | None = None
    ) -> Array:
        """Reorders a value for each row, and keeps the first ``size``. Excluded vertices get 0."""
        options = {"to_vertices": True, "size": len(self.rows) if size is None else size}
        return _reorder(values, self.rows, self.included, **options, implementation=implementation)[
            0
        ]

    def to_rows(self, values: Array, implementation: Implementation) -> Array:
        """Reorders a float for each vertex. Excluded rows get NaN."""
        options = {"to_vertices": False, "size": len(self.rows)}
        return _reorder(values, self.rows, self.included, **options, implementation=implementation)[
            0
        ]


def _shuffle_results(included: Any, seed: Any) -> list[Any]:
    indices = included.update(dtype=jnp.int32)
    return [indices, indices, seed.update(dtype=jnp.int32)]


def _shuffle_reference(included: Array, seed: Array) -> list[Array]:
    numbers = jnp.zeros_like(included, jnp.int32) + jnp.arange(len(included), dtype=jnp.int32)
    hashes = scramble(scramble(numbers.astype(jnp.uint32)) ^ seed)
    _, rows = lax.sort_key_val(jnp.where(included, hashes >> 1, np.uint32(1 << 31)), numbers)
    vertices = jnp.zeros_like(rows).at[rows].set(numbers, unique_indices=True)
    return [rows, vertices, included.sum(dtype=jnp.int32)]


def _reorder_results(values: Any, *_: Any, size: int, **__: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct((size, *values.shape[1:]), values.dtype)]


def _reorder_reference(
    values: Array, rows: Array, count: Array, *, to_vertices: bool, size: int
) -> list[Array]:
    is_included = jnp.expand_dims(jnp.arange(size) < count, tuple(range(1, values.ndim)))
    if to_vertices:
        return [jnp.where(is_included, values[rows[:size]], 0)]
    return [jnp.where(is_included, values, jnp.nan)[jnp.argsort(rows)]]


_reorder = Op(
    "reorder", trace_name="umap_reorder", results=_reorder_results, reference=_reorder_reference
)
_shuffle = Op(
    "shuffle", trace_name="umap_shuffle", results=_shuffle_results, reference=_shuffle_reference
)
