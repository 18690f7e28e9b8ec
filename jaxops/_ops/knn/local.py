"""The kNN primitive, which searches the rows on one device."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import native
from jaxops._core.batches import in_mesh_of, map_rows
from jaxops._core.checks import Checks
from jaxops._core.floats import compute_dtype
from jaxops._core.integers import index_dtype
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.distances.metrics import AnyMetric, FunctionMetric, Metric, distance
from jaxops._ops.distances.points import STORAGES
from jaxops._ops.gather import gather_rows, gather_selected
from jaxops._ops.knn.by_function import search_by_function
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.top_k import leading

_CONSTANTS = native.CONSTANTS["knn"]

SCANNED: int = _CONSTANTS["scanned"]
"""The candidate count that marks a query which was compared with every row."""
TREE_SEARCHED: int = _CONSTANTS["tree_searched"]
"""After a tree search, the candidate count is this minus the number of leaves opened."""
APPROXIMATED: int = _CONSTANTS["approximated"]
"""The candidate count that marks a query whose answer is approximate."""


class Self(enum.IntEnum):
    """Whether the row with a query's own index is ranked like any other, left out, or put first."""

    COMPETES = _CONSTANTS["self_competes"]
    LEFT_OUT = _CONSTANTS["self_left_out"]
    FIRST = _CONSTANTS["self_first"]


_SELF_KEYS = {Self.COMPETES: None, Self.LEFT_OUT: jnp.inf, Self.FIRST: -jnp.inf}


class RowCounts(NamedTuple):
    """For each padded operand, a deferred scalar with the number of rows before the padding.

    The result equals that for the unpadded operands, followed by an empty list for each padding
    query. The padding is less than half of an operand's rows, or at most 32 of them. A precomputed
    matrix cannot be padded.
    """

    data_rows: Any = None
    query_rows: Any = None


UNPADDED = RowCounts()


class Search(NamedTuple):
    """The static arguments of a search."""

    k: int
    metric: AnyMetric
    self_rule: Self
    implementation: Implementation
    recall_target: float = 1.0

    def locally(
        self,
        data: Array,
        queries: Array | None,
        where: Array | None,
        horizons: Array | None = None,
        *,
        counts: RowCounts = UNPADDED,
    ) -> Neighbors:
        """An approximate search need not find rows at a query's horizon, or farther."""
        if isinstance(self.metric, FunctionMetric):
            with in_mesh_of(data, queries, where):
                return search_by_function(
                    *(data, queries, where, *counts),
                    metric=self.metric,
                    k=self.k,
                    self_key=_SELF_KEYS[self.self_rule],
                    implementation=self.implementation,
                )
        operands = [data, queries, where]
        options = self._asdict() | {k: n for k, n in counts._asdict().items() if n is not None}
        # An exact search has neither in its jaxpr, which is in the keys of stored choices.
        if self.recall_target == 1:
            del options["recall_target"]
        else:
            operands.append(horizons)
        return Neighbors(*search_locally(*operands, **options, **storages(data, queries))[:2])


def storages(data: Array, queries: Array | None) -> dict[str, Any]:
    """The static arguments that name the dtypes of fewer than 32 bits."""
    operands = {"data_storage": data, "query_storage": queries}
    return {
        name: STORAGES[x.dtype.name]
        for name, x in operands.items()
        if x is not None and x.dtype.itemsize < 4
    }


def _widened(data: Array, queries: Array | None) -> tuple[Array, Array | None]:
    return jax.tree.map(lambda x: x.astype(compute_dtype(x.dtype)), (data, queries))


def check_recall_target(check: Checks, value: Any) -> float:
    target = check.real("recall_target", value, positive=True)
    if target > 1:
        raise check.value_error(
            f"recall_target must be at most 1, got {value}; pass a share, such as 0.99"
        )
    return target


def row_count(data: Any, metric: AnyMetric) -> int:
    """The number of rows that can be neighbours. A precomputed matrix has a column for each."""
    return data.shape[1 if metric == Metric.PRECOMPUTED else 0]


def _results(
    data: Any, queries: Any, *_operands: Any, k: int, metric: Metric, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    count = (data if queries is None else queries).shape[0]
    return [
        jax.ShapeDtypeStruct((count, k), compute_dtype(data.dtype)),
        jax.ShapeDtypeStruct((count, k), index_dtype(row_count(data, metric))),
        jax.ShapeDtypeStruct((count,), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.float32),
    ]


def _reference(
    data: Array,
    queries: Array | None,
    where: Array | None,
    *_horizons: Array | None,
    k: int,
    metric: Metric,
    self_rule: Self,
    data_rows: Array | None = None,
    query_rows: Array | None = None,
    **_: Any,
) -> list[Array]:
    """Brute force: sorts all of each query's distances."""
    data, queries = _widened(data, queries)
    rows = row_count(data, metric)
    asking, count = (data, data_rows) if queries is None else (queries, query_rows)
    columns = jnp.arange(rows, dtype=index_dtype(rows))
    query_indices = jnp.arange(len(asking), dtype=columns.dtype)
    data_mask = jnp.ones(rows, bool) if where is None else where
    if data_rows is not None:
        data_mask &= columns < data_rows
    is_self_search = queries is None and len(data) == rows
    query_mask = data_mask if is_self_search else jnp.ones(len(asking), bool)
    if count is not None:
        query_mask &= query_indices < count

    def nearest(query: Array, query_index: Array, is_active: Array) -> list[Array]:
        distances = query if metric == Metric.PRECOMPUTED else distance(metric, query[None], data)
        is_self = (columns == query_index) & (self_rule != Self.COMPETES)
        found = (
            is_active
            & data_mask
            & (distances < jnp.inf)
            & ~(is_self & (self_rule == Self.LEFT_OUT))
        )
        distances = jnp.where(found, distances, jnp.inf)
        _, distances, indices = jax.lax.sort(
            (~(is_self & found), distances, jnp.where(found, columns, -1)), num_keys=2
        )
        padding = (0, max(k - rows, 0))
        return [
            jnp.pad(leading(distances, min(k, rows)), padding, constant_values=jnp.inf),
            jnp.pad(leading(indices, min(k, rows)), padding, constant_values=-1),
            jnp.int32(SCANNED),
        ]

    size = rows if metric == Metric.PRECOMPUTED else data.size
    return [
        *map_rows(nearest, asking, query_indices, query_mask, row_elements=size),
        jnp.float32(0),
    ]


def _recompute(
    results: Sequence[Array],
    data: Array,
    queries: Array | None,
    where: Array | None,
    *_horizons: Array | None,
    k: int,
    metric: Metric,
    **_: Any,
) -> list[Array]:
    """Computes the distances to the neighbours that were found, to differentiate them."""
    data, queries = _widened(data, queries)

    def distances_to(query: Array, indices: Array) -> Array:
        if metric == Metric.PRECOMPUTED:
            return gather_selected(query, indices)
        found = indices >= 0
        others = gather_rows(data, indices)
        # Empty slots use zeros, because NaN times a zero gradient is still NaN.
        pair = (jnp.where(found[:, None], side, 0) for side in (query[None], others))
        return distance(metric, *pair)

    if row_count(data, metric) == 0:
        return [results[0]]
    query_rows = data if queries is None else queries
    size = k if metric == Metric.PRECOMPUTED else k * data.shape[1]
    return [map_rows(distances_to, query_rows, results[1], row_elements=size)]


search_locally = Op("knn", results=_results, reference=_reference, recompute=_recompute)
"""Returns distances, indices and two diagnostics, which are undefined if ``k`` is 0.

The first diagnostic is each query's *candidate count*: the number of candidates that the filter or
a screen left, or ``SCANNED``, or ``APPROXIMATED``, or ``TREE_SEARCHED`` minus the leaves opened.
The second is the fraction of the pairs that were pruned or never probed.
docs/internals/exact-knn.md and approximate-knn.md describe the methods.

Tests pass ``prefers_filter`` or ``prefers_screen`` to use that method where another would be
faster, ``scans_ties`` to leave the filter only its first pass by products, and ``leaf_rows`` to
approximate a small search with leaves of that size.
"""
