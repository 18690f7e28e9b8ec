"""A radius search where no tree serves: ``knn`` fills the lists, and full ones are recounted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import map_rows
from jaxops._core.primitive import Op
from jaxops._ops.distances.metrics import (
    DIRECT_METRICS,
    FunctionMetric,
    Metric,
    distance,
    usable_rows,
)
from jaxops._ops.distances.pairwise import map_distances
from jaxops._ops.knn.lists import mask_slots, order_keys
from jaxops._ops.knn.local import Search, Self, row_count
from jaxops._ops.knn.neighbors import Neighbors, RadiusNeighbors


@functools.partial(jax.jit, static_argnums=0)
def search_and_count(
    search: Search, data: Array, queries: Array | None, where: Array | None, radii: Array
) -> RadiusNeighbors:
    size, radii = search.k, lax.stop_gradient(radii)
    # Under these metrics a row can be farther from itself than the radius, and must then give way.
    self_may_leave = search.self_rule == Self.FIRST and (
        search.metric == Metric.DOT or isinstance(search.metric, FunctionMetric)
    )
    found = search._replace(k=max(size, 1) + self_may_leave).locally(data, queries, where)
    radii = jnp.broadcast_to(radii, len(found.indices))
    if self_may_leave:
        stays = _is_within(found.distances[:, :1], radii[:, None])
        found = Neighbors(*(jnp.where(stays, x[:, :-1], x[:, 1:]) for x in found))
    kept = _is_within(found.distances, radii[:, None])
    listed, is_full = jnp.sum(kept, axis=1, dtype=jnp.int32), kept[:, -1]
    operands = lax.stop_gradient((data, queries))
    recounted = _count(search, *operands, where, jnp.where(is_full, radii, jnp.nan))
    distances, indices = mask_slots(found, kept)
    # The recount sums in another order, so its last bits may put a listed row outside.
    return RadiusNeighbors(distances[:, :size], indices[:, :size], jnp.maximum(listed, recounted))


def _is_within(distances: Array, radii: Array) -> Array:
    return (order_keys(distances) <= order_keys(radii)) & (distances < jnp.inf) & ~jnp.isnan(radii)


def _count(
    search: Search, data: Array, queries: Array | None, where: Array | None, radii: Array
) -> Array:
    """The number of rows within each radius, or 0 where that is NaN."""
    metric, self_rule = search.metric, search.self_rule
    if isinstance(metric, FunctionMetric) or metric in DIRECT_METRICS:
        usable = usable_rows(metric, data)
        where = usable if where is None else where & usable
    if isinstance(metric, FunctionMetric) or metric == Metric.PRECOMPUTED:
        return _reference(data, queries, where, radii, metric=metric, self_rule=self_rule)[0]
    options: Any = {"metric": metric, "self_rule": self_rule}
    return _recount(data, queries, where, radii, **options, implementation=search.implementation)[0]


def _results(*operands: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(operands[-1].shape, jnp.int32)]


def _reference(
    data: Array,
    queries: Array | None,
    where: Array | None,
    radii: Array,
    *,
    metric: Metric | FunctionMetric,
    self_rule: Self,
) -> list[Array]:
    rows = jnp.arange(row_count(data, metric), dtype=jnp.int32)

    def count(distances: Array, number: Array, radius: Array) -> Array:
        within = _is_within(distances, radius)
        if where is not None:
            within &= where
        if self_rule == Self.LEFT_OUT:
            within &= rows != number
        return jnp.sum(within, dtype=jnp.int32)

    def count_for(query: Array, *others: Array) -> Array:
        return count(distance(metric, query[None], data), *others)

    asking = data if queries is None else queries
    others = jnp.arange(len(asking), dtype=jnp.int32), radii
    if isinstance(metric, FunctionMetric):
        return [map_distances(metric, count, asking, data, *others)]
    if metric == Metric.PRECOMPUTED:
        return [jax.vmap(count)(data, *others)]
    return [map_rows(count_for, asking, *others, row_elements=data.size)]


_recount = Op("radius_count", results=_results, reference=_reference)
