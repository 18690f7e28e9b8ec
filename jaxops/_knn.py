"""Exact nearest neighbours."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._checks import Checks, index_dtype
from jaxops._metrics import Metric, distance, map_rows, parse_metric
from jaxops._primitive import Implementation, Op
from jaxops._top_k import leading

SCANNED = -1
"""The count of candidates of a query that was compared with every row."""


class Neighbors(NamedTuple):
    """Each query's neighbours, nearest first. An empty place has distance +inf and index -1."""

    distances: Array
    indices: Array

    def packed(self) -> Array:
        """One float32 array, with each query's k indices and then its k distances.

        An index above 2**24, which float32 might round to another, becomes NaN.
        """
        indices = jnp.where(self.indices > 2**24, jnp.nan, self.indices.astype(jnp.float32))
        return jnp.concatenate([indices, self.distances.astype(jnp.float32)], axis=-1)


class Self(enum.IntEnum):
    """What a query does with the row of its own index. As Self in cuda/ops/knn/search.h."""

    COMPETES = 0
    LEFT_OUT = 1
    FIRST = 2


def knn(
    data: ArrayLike,
    k: int,
    *,
    queries: ArrayLike | None = None,
    metric: str = "euclidean",
    include_self: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Neighbors:
    """Finds the ``k`` rows of ``data`` nearest to each query, exactly.

    The result is that of brute force which computes each distance in float64, rounds it to the
    result type and orders by distance and then index. Rows that hold NaN or inf are excluded, and a
    distance of NaN or +inf is never returned. Distances are differentiable with the indices fixed.
    The ``"xla"`` implementation sums in the result type, so near ties may fall otherwise there.

    Args:
        data: shape ``(n, d)``. Any dtype but float64 is read as float32.
        k: may exceed the rows there are; the further places stay empty.
        queries: shape ``(m, d)``. By default the rows of ``data`` search each other.
        metric: ``"euclidean"``, ``"sqeuclidean"``, ``"cosine"``, ``"manhattan"``, ``"dot"`` (the
            negated inner product), or ``"precomputed"``: ``data`` is then an ``(n, n)`` matrix of
            distances, or ``(m, n)`` with ``include_self``.
        include_self: without ``queries``, whether a row stands in its own column 0 or is left out.
            Under ``"precomputed"`` the diagonal just competes.
        where: ``(n,)`` bool. Only these rows are found, and without ``queries`` only they search.
    """
    return search_in_detail(data, k, queries, metric, include_self, where, implementation)[0]


def search_in_detail(
    data: ArrayLike,
    k: int,
    queries: ArrayLike | None = None,
    metric: str = "euclidean",
    include_self: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[Neighbors, Array, Array]:
    """``knn``, and two signs of how it went, which mean nothing if ``k`` is 0.

    For each query: how many candidates the filter left, or ``SCANNED``, or -2 less the leaves that
    a tree opened. And the share of the pairs of tiles that the filter ruled out.
    """
    check = Checks("knn")
    check.implementation(implementation)
    parsed = parse_metric(check, metric)
    data = check.matrix("data", data)
    k = check.integer("k", k, 0)
    self_rule = Self.FIRST if check.flag("include_self", include_self) else Self.LEFT_OUT
    if parsed == Metric.PRECOMPUTED:
        _check_precomputed(check, data, queries, include_self)
        self_rule = Self.COMPETES if include_self else Self.LEFT_OUT
    elif queries is not None:
        if include_self:
            raise check.value_error(
                "include_self=True has no meaning with queries; leave one of them out"
            )
        data, queries = check.alike(("data", "queries"), data, check.matrix("queries", queries))
        self_rule = Self.COMPETES
    rows = _row_count(data, parsed)
    check.indexable("data", rows)
    distances, indices, candidates, pruned = _knn(
        data,
        None if queries is None else jnp.asarray(queries),
        check.where(where, rows),
        k=k,
        metric=parsed,
        self_rule=self_rule,
        implementation=implementation,
    )
    return Neighbors(distances, indices), candidates, pruned


def _check_precomputed(check: Checks, data: Array, queries: Any, include_self: bool) -> None:
    if queries is not None:
        raise check.value_error(
            "queries cannot go with metric='precomputed'; "
            "pass their (m, n) distances as data, with include_self=True"
        )
    if not include_self and data.shape[0] != data.shape[1]:
        raise check.value_error(
            f"precomputed data must be square, got shape {data.shape}; "
            "pass include_self=True if its rows are separate queries"
        )


def _row_count(data: Any, metric: Metric) -> int:
    return data.shape[1 if metric == Metric.PRECOMPUTED else 0]


def _results(
    data: Any, queries: Any, where: Any, *, k: int, metric: Metric, self_rule: Self
) -> list[jax.ShapeDtypeStruct]:
    count = (data if queries is None else queries).shape[0]
    return [
        jax.ShapeDtypeStruct((count, k), data.dtype),
        jax.ShapeDtypeStruct((count, k), index_dtype(_row_count(data, metric))),
        jax.ShapeDtypeStruct((count,), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.float32),
    ]


def _reference(
    data: Array,
    queries: Array | None,
    where: Array | None,
    *,
    k: int,
    metric: Metric,
    self_rule: Self,
) -> list[Array]:
    rows = _row_count(data, metric)
    searchers = data if queries is None else queries
    searchable = jnp.ones(rows, bool) if where is None else where
    rows_search = queries is None and len(data) == rows
    searching = searchable if rows_search else jnp.ones(len(searchers), bool)
    columns = jnp.arange(rows, dtype=index_dtype(rows))

    def nearest(query: Array, number: Array, searches: Array) -> list[Array]:
        distances = query if metric == Metric.PRECOMPUTED else distance(metric, query[None], data)
        own = (columns == number) & (self_rule != Self.COMPETES)
        found = (
            searches & searchable & (distances < jnp.inf) & ~(own & (self_rule == Self.LEFT_OUT))
        )
        distances = jnp.where(found, distances, jnp.inf)
        _, distances, indices = jax.lax.sort(
            (~(own & found), distances, jnp.where(found, columns, -1)), num_keys=2
        )
        padding = (0, max(k - rows, 0))
        return [
            jnp.pad(leading(distances, min(k, rows)), padding, constant_values=jnp.inf),
            jnp.pad(leading(indices, min(k, rows)), padding, constant_values=-1),
            jnp.int32(SCANNED),
        ]

    numbers = jnp.arange(len(searchers), dtype=columns.dtype)
    size = rows if metric == Metric.PRECOMPUTED else data.size
    return [*map_rows(nearest, searchers, numbers, searching, row_elements=size), jnp.float32(0)]


def _recompute(
    results: Sequence[Array],
    data: Array,
    queries: Array | None,
    where: Array | None,
    *,
    k: int,
    metric: Metric,
    self_rule: Self,
) -> list[Array]:
    def measure(query: Array, indices: Array) -> Array:
        found = indices >= 0
        if metric == Metric.PRECOMPUTED:
            return jnp.where(found, query[indices], 0)
        # Zeros take the place of what is not found, as NaN would pass through a zero gradient.
        pair = (jnp.where(found[:, None], side, 0) for side in (query[None], data[indices]))
        return distance(metric, *pair)

    if _row_count(data, metric) == 0:
        return [results[0]]
    searchers = data if queries is None else queries
    size = k if metric == Metric.PRECOMPUTED else k * data.shape[1]
    return [map_rows(measure, searchers, results[1], row_elements=size)]


_knn = Op("knn", results=_results, reference=_reference, recompute=_recompute)
