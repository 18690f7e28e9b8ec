"""Ring search of rows that are sharded across devices.

Each device keeps the neighbour lists of its own queries. The shards of the data are passed around a
ring, and each device searches each shard. A distance does not depend on the shard that it was found
in, so merging exact lists by distance and global index gives the single-device result.

The names of the jitted functions appear in jaxprs, so renaming one changes the keys of stored
choices.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import match_varying_axes, replicated
from jaxops._ops.distances.metrics import Metric, distance
from jaxops._ops.distances.row_sharding import RowSharding, row_axes
from jaxops._ops.knn.lists import k_nearest, mask_slots, merge_lists
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.neighbors import Neighbors


class _Shard(NamedTuple):
    rows: Array
    where: Array | None
    start: Array
    """The global index of the first row."""

    def search(
        self, search: Search, queries: Array | None, horizons: Array | None = None
    ) -> Neighbors:
        """Searches this shard, and returns global indices."""
        if queries is not None:
            search = search._replace(self_rule=Self.COMPETES)
        distances, indices = search.locally(self.rows, queries, self.where, horizons)
        indices = indices.astype(self.start.dtype)
        return Neighbors(distances, jnp.where(indices < 0, -1, indices + self.start))

    def from_previous_device(self, sharding: RowSharding) -> "_Shard":
        # The ring may visit devices in any order, but JAX needs the axes in the mesh's order.
        axes = tuple(axis for axis in sharding.mesh.axis_names if axis in sharding.axes)
        ring = [(i, (i + 1) % sharding.size) for i in range(sharding.size)]
        return lax.ppermute(self, axes, ring)


def search_global(
    search: Search, sharding: RowSharding, data: Any, queries: Any, where: Array | None
) -> Neighbors:
    """Searches global arrays, outside ``shard_map``.

    The result is replicated, unless the caller named the sharding and the queries divide evenly.
    """
    rows, query_count = len(data), len(data if queries is None else queries)
    shards_data = sharding.is_named or bool(row_axes(data))
    data, queries = jax.tree.map(sharding.shard_before_jit, (data, queries))
    where = sharding.move_to_mesh(where)
    return _search_split(search, sharding, rows, query_count, shards_data, data, queries, where)


@functools.partial(jax.jit, static_argnums=range(5))
def _search_split(
    search: Search,
    sharding: RowSharding,
    rows: int,
    query_count: int,
    shards_data: bool,
    data: Array,
    queries: Array | None,
    where: Array | None,
) -> Neighbors:
    if shards_data:
        found = search_padded(search, sharding, rows, data, queries, where)
    else:
        operands = replicated(data), queries, where
        found = sharding.map(search.locally, operands, are_sharded=(False, True, False))
    if sharding.is_named and sharding.global_rows(query_count) == query_count:
        return found
    return Neighbors(*(sharding.unshard(x, query_count) for x in found))


def search_padded(
    search: Search,
    sharding: RowSharding,
    rows: int,
    data: Array,
    queries: Array | None,
    where: Array | None,
) -> Neighbors:
    """Returns sharded lists, padding included. Only the first ``rows`` of ``data`` are real."""
    if search.metric == Metric.PRECOMPUTED:
        query_mask = where if rows == data.shape[1] else None
        body = functools.partial(_search_precomputed, search, sharding)
        return sharding.map(body, (data, query_mask, where), (True, True, False))
    if where is None and sharding.global_rows(rows) > rows:
        # Padding is filled with NaN, but a matrix with no columns needs a mask to mark it.
        where = jnp.ones(rows, bool)
    body = functools.partial(search_blocks, search, sharding)
    return sharding.map(body, (data, queries, where), (True, True, True))


def _global_indices(start: Array, count: int) -> Array:
    return (start + jnp.arange(count, dtype=start.dtype))[:, None]


def _search_precomputed(
    search: Search,
    sharding: RowSharding,
    shard: Array,
    query_mask: Array | None,
    where: Array | None,
) -> Neighbors:
    """A shard of a precomputed matrix has all the columns, so no data is exchanged."""
    if where is not None and len(shard) == len(where):
        # The shard happens to be square, so `where` would mask its queries too.
        shard, where = jnp.where(where[None], shard, jnp.inf), None
    leaves_self_out = search.self_rule == Self.LEFT_OUT
    with_self = search._replace(k=search.k + leaves_self_out, self_rule=Self.COMPETES)
    found = with_self.locally(shard, None, where)
    if leaves_self_out:
        others = found.indices != _global_indices(sharding.first_row(len(shard)), len(shard))
        found = k_nearest(mask_slots(found, others), search.k)
    return found if query_mask is None else mask_slots(found, query_mask[:, None])


@functools.partial(jax.jit, static_argnums=(0, 1))
def search_blocks(
    search: Search, sharding: RowSharding, data: Array, queries: Array | None, where: Array | None
) -> Neighbors:
    """Inside ``shard_map``: searches every device's shard for this device's queries."""
    if search.recall_target < 1:
        # At worst, every row that a shard's search misses is one of the nearest of all.
        search = search._replace(recall_target=1 - (1 - search.recall_target) / sharding.size)
    leaves, tree = jax.tree.flatten((_Shard(data, where, sharding.first_row(len(data))), queries))
    local, queries = jax.tree.unflatten(tree, match_varying_axes(leaves))
    query_rows = local.rows if queries is None else queries
    if 0 in (search.k, len(data), len(query_rows)):
        return local.search(search, queries)
    if queries is not None and sharding.size * len(queries) <= len(data):
        return _search_few_queries(search, sharding, local, queries)
    distances, indices = _search_ring(search, sharding, *lax.stop_gradient((local, queries)))
    return Neighbors(
        _differentiable(search, sharding, distances, indices, local.rows, query_rows), indices
    )


def _search_few_queries(
    search: Search, sharding: RowSharding, local: _Shard, queries: Array
) -> Neighbors:
    """The queries together are no more than one shard, so they are sent instead of the data."""
    found = local.search(search, lax.all_gather(queries, sharding.axes, tiled=True))
    return k_nearest(lax.all_to_all(found, sharding.axes, 0, 1, tiled=True), search.k)


def _search_ring(
    search: Search, sharding: RowSharding, local: _Shard, queries: Array | None
) -> Neighbors:
    """Passes the shards around the ring, and merges each one's neighbours into the best so far."""
    query_rows = local.rows if queries is None else queries
    self_indices = (
        _global_indices(local.start, len(query_rows)) if search.self_rule == Self.FIRST else None
    )

    def ring_step(_: Array, state: tuple[_Shard, Neighbors]) -> tuple[_Shard, Neighbors]:
        shard, best = state[0].from_previous_device(sharding), state[1]
        horizons = best.distances[:, -1] if search.recall_target < 1 else None
        found = shard.search(search, query_rows, horizons)
        return shard, merge_lists(best, found, search.k, self_indices)

    best = local.search(search, queries)
    if sharding.size > 1:
        _, best = lax.fori_loop(1, sharding.size, ring_step, (local, best))
    if queries is None and local.where is not None:
        return mask_slots(best, local.where[:, None])
    return best


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    search: Search,
    sharding: RowSharding,
    distances: Array,
    indices: Array,
    data: Array,
    queries: Array,
) -> Array:
    """Gives ``distances`` their derivative. Differentiating the loop would store every shard."""
    return distances


@_differentiable.defjvp
def _jvp(
    search: Search, sharding: RowSharding, operands: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    _, indices, data, queries = operands

    def recompute(data: Array, queries: Array) -> Array:
        # One column at a time, so that the fetched rows use no more memory than the queries.
        @jax.checkpoint
        def column(wanted: Array) -> Array:
            # Empty slots use zeros, because NaN times a zero gradient is still NaN.
            masked = jnp.where(wanted[:, None] >= 0, queries, 0)
            return distance(search.metric, masked, _gather_rows(sharding, data, wanted))

        return lax.map(column, indices.T).T

    tangent = jax.jvp(recompute, (data, queries), tuple(tangents[2:]))[1]
    return _differentiable(search, sharding, *operands), tangent


def _gather_rows(sharding: RowSharding, data: Array, wanted: Array) -> Array:
    """Gathers rows by global index, with zeros for -1, in one pass around the ring."""

    @jax.checkpoint
    def ring_step(state: tuple[_Shard, Array], _: None) -> tuple[tuple[_Shard, Array], None]:
        shard, fetched = state
        offset = wanted - shard.start
        is_here = ((offset >= 0) & (offset < len(data)))[:, None]
        fetched = jnp.where(is_here, jnp.take(shard.rows, offset, axis=0, mode="clip"), fetched)
        return (shard.from_previous_device(sharding), fetched), None

    zeros = jnp.zeros_like(data, shape=(len(wanted), data.shape[1]))
    local = _Shard(data, None, sharding.first_row(len(data)))
    return lax.scan(ring_step, (local, zeros), length=sharding.size)[0][1]
