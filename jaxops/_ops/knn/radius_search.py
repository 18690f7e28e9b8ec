"""The primitive that searches a tree for the rows within a radius, or in a periodic box."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.batches import map_rows
from jaxops._core.primitive import Op
from jaxops._ops.distances.metrics import Metric, distance
from jaxops._ops.gather import gather_rows
from jaxops._ops.knn.lists import k_nearest, mask_slots
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.neighbors import Neighbors, RadiusNeighbors
from jaxops._ops.knn.periodic import lattice_of, nearest_images


def search_tree(
    search: Search,
    data: Array,
    queries: Array | None,
    where: Array | None,
    radii: Array | None,
    box: Array | None,
) -> RadiusNeighbors:
    """Without ``radii``, it finds the nearest rows, and counts only those that it lists."""
    # An op is not run if its first result is empty, and the counts are wanted even then.
    distances, indices, counts, _ = _search(
        *(data, queries, where, radii, box),
        size=max(search.k, 1),
        metric=search.metric,
        self_rule=search.self_rule,
        implementation=search.implementation,
    )
    if search.k == 0:
        distances, indices = distances[:, :0], indices[:, :0]
    return RadiusNeighbors(distances, indices, counts)


def _results(
    data: Any, queries: Any, where: Any, radii: Any, box: Any, *, size: int, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    count = (data if queries is None else queries).shape[0]
    is_cell = box is not None and box.ndim == 2
    return [
        jax.ShapeDtypeStruct((count, size), data.dtype),
        jax.ShapeDtypeStruct((count, size), jnp.int32),
        jax.ShapeDtypeStruct((count,), jnp.int32),
        jax.ShapeDtypeStruct((3, *box.shape) if is_cell else (0,), data.dtype),
    ]


def _lengths(metric: Metric, differences: Array, box: Array | None, lattice: Array) -> Array:
    if box is not None:
        differences = nearest_images(differences, box, lattice)
    return distance(metric, differences, jnp.zeros_like(differences))


def _reference(
    data: Array,
    queries: Array | None,
    where: Array | None,
    radii: Array | None,
    box: Array | None,
    *,
    size: int,
    metric: Metric,
    self_rule: Self,
) -> list[Array]:
    """Brute force: sorts all of each query's distances."""
    lattice, is_valid = jnp.zeros(0, data.dtype), jnp.array(True)
    if box is not None and box.ndim == 2:
        lattice = lattice_of(box)
        is_valid = (lattice != 0).any()
    elif box is not None:
        is_valid = (box > 0).all()
    rows = jnp.arange(len(data), dtype=jnp.int32)
    mask = jnp.ones(len(data), bool) if where is None else where

    def within(query: Array, number: Array, radius: Array, is_active: Array) -> list[Array]:
        distances = _lengths(metric, query[None] - data, box, lattice)
        kept = is_valid & is_active & mask & (distances <= radius) & (distances < jnp.inf)
        if self_rule == Self.LEFT_OUT:
            kept &= rows != number
        padding = (0, max(size - len(data), 0))
        found = Neighbors(*(jnp.pad(x, padding)[None] for x in (distances, rows)))
        found = mask_slots(found, jnp.pad(kept, padding)[None])
        found = k_nearest(found, size, number if self_rule == Self.FIRST else None)
        count = jnp.sum(kept, dtype=jnp.int32)
        return [
            jnp.where(is_valid, found.distances[0], jnp.nan),
            found.indices[0],
            jnp.where(is_valid, jnp.minimum(count, size) if radii is None else count, -1),
        ]

    asking, active = (data, mask) if queries is None else (queries, jnp.ones(len(queries), bool))
    numbers = jnp.arange(len(asking), dtype=jnp.int32)
    limits = jnp.full(len(asking), jnp.inf if radii is None else radii, data.dtype)
    elements = max(data.size * (9 if lattice.size else 1), size)
    return [*map_rows(within, asking, numbers, limits, active, row_elements=elements), lattice]


def _recompute(
    results: Sequence[Array],
    data: Array,
    queries: Array | None,
    where: Array | None,
    radii: Array | None,
    box: Array | None,
    *,
    size: int,
    metric: Metric,
    **_: Any,
) -> list[Array]:
    """Computes the distances to the neighbours that were found, to differentiate them."""
    if len(data) == 0:
        return [results[0]]

    def distances_to(query: Array, indices: Array, number: Array) -> Array:
        found = indices >= 0
        # Many slots are empty. If all named one row, a GPU would add their gradients in turn.
        spread = (number + jnp.arange(size, dtype=jnp.uint32)) % len(data)
        rows = gather_rows(data, jnp.where(found, indices, spread.astype(jnp.int32)))
        differences = jnp.where(found[:, None], query[None] - rows, 0)
        # This keeps a NaN in an empty slot's cotangent from the gradient of the box.
        return jnp.where(found, _lengths(metric, differences, box, results[3]), 0)

    asking = data if queries is None else queries
    numbers = jnp.arange(len(asking), dtype=jnp.uint32)
    return [map_rows(distances_to, asking, results[1], numbers, row_elements=size * data.shape[1])]


_search = Op("radius_search", results=_results, reference=_reference, recompute=_recompute)
"""Returns the distances, the indices, the counts, and the lattice if the box is a cell."""
