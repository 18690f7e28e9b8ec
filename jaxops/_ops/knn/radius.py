"""``radius_neighbors``: its checks, and the choice between the tree and ``knn``."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.batches import in_mesh_of
from jaxops._core.checks import Checks
from jaxops._core.integers import INT32_MAX
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import (
    AnyMetric,
    FunctionMetric,
    Metric,
    MetricFunction,
    parse_metric,
)
from jaxops._ops.distances.points import (
    as_floats,
    check_domain,
    check_points,
    check_range,
    result_dtype,
    x64_for_points,
)
from jaxops._ops.knn.local import Search, row_count
from jaxops._ops.knn.neighbors import Neighbors, RadiusNeighbors
from jaxops._ops.knn.periodic import (
    BOX_METRICS,
    MAX_TREE_ROWS,
    Lengths,
    as_box,
    check_box,
    check_lengths,
    in_precision_of,
)
from jaxops._ops.knn.radius_count import search_and_count
from jaxops._ops.knn.radius_search import search_tree
from jaxops._ops.knn.search import check_queries, with_dtype

_MAX_TREE_DIMS, _MAX_UNFILTERED_TREE_DIMS = 8, 16
"""The second is for the metrics under which ``knn`` cannot use products."""
_MIN_TREE_QUERIES = 32
_SMALL_TREE_ROWS = 1024


def radius_neighbors(
    data: ArrayLike,
    radius: ArrayLike,
    *,
    size: int,
    queries: ArrayLike | None = None,
    metric: str | MetricFunction = "euclidean",
    include_self: bool = False,
    where: ArrayLike | None = None,
    box: ArrayLike | None = None,
    implementation: Implementation = None,
) -> RadiusNeighbors:
    """Finds the rows of ``data`` that are at most ``radius`` away from each query, nearest first.

    The search is exact in the sense of ``knn``, and the distances are differentiable in the rows,
    the queries and the box. Before you apply a function that is not finite at +inf, replace the
    empty slots: ``jnp.where(indices >= 0, distances, radius)``.

    Args:
        data: shape ``(n, d)``. Rows that hold NaN or inf are excluded.
        radius: a scalar, or one for each query. It is converted to the precision of the rows.
        size: the length of each list. If more rows are within the radius, the nearest are listed.
        queries: shape ``(m, d)``. By default, each row of ``data`` is a query.
        metric: a name, a function or ``"precomputed"``, as in ``knn``.
        include_self: without ``queries``, whether each row is its own first neighbour or is left
            out.
        where: ``(n,)`` bool. Only these rows can be found. Without ``queries``, the other rows also
            get no neighbours.
        box: makes space periodic, as in ``knn``. An invalid box that is traced or on a device gives
            distances of NaN, and indices and counts of -1.

    Returns:
        The lists, and the true number of rows within the radius. A list is incomplete where
        ``counts > size``.
    """
    check = Checks("radius_neighbors")
    check.implementation(implementation)
    parsed = parse_metric(check, metric)
    points, size = check_points(check, "data", data), check.integer("size", size, 0)
    query_rows, self_rule = check_queries(check, parsed, points, queries, include_self)
    if (rows := row_count(points, parsed)) > INT32_MAX:
        raise check.value_error(
            f"data has {rows} rows, and at most {INT32_MAX} are supported; search it in parts"
        )
    radii = check_radius(check, radius, parsed, len(points if query_rows is None else query_rows))
    periods = None if box is None else check_box(check, box, parsed, points, query_rows)
    mask = check.where(where, rows)
    check_domain(check, parsed, data=points, queries=query_rows)
    check_range(check, parsed, data=points, queries=query_rows)
    search, dtype = (
        Search(size, parsed, self_rule, implementation),
        result_dtype(points, query_rows),
    )
    with x64_for_points(points, query_rows):
        points, query_rows = as_floats(check, parsed, None, points, query_rows)
        radii = lax.stop_gradient(jnp.asarray(in_precision_of(points, radii)))
        if periods is not None and periods.size:
            periods = as_box(check, periods, points)
            found = search_tree(search, points, query_rows, mask, radii, periods)
        else:
            found = search_within(search, points, query_rows, mask, radii)
        return RadiusNeighbors(*with_dtype(Neighbors(*found[:2]), dtype), found.counts)


def check_radius(check: Checks, value: Any, metric: AnyMetric, queries: int) -> Lengths:
    radii = check_lengths(check, "radius", value)
    if radii.shape not in ((), (queries,)):
        raise check.value_error(
            f"radius must have shape () or {(queries,)}, got {radii.shape}; "
            "pass one for all queries, or one for each"
        )
    is_signed = metric in (Metric.DOT, Metric.PRECOMPUTED) or isinstance(metric, FunctionMetric)
    if isinstance(radii, np.ndarray):
        is_valid = radii >= (-np.inf if is_signed else 0)
        if not is_valid.all():
            wanted = "a number" if is_signed else "at least 0"
            raise check.value_error(f"radius must be {wanted}, got {radii[~is_valid][0]}")
    return radii


def tree_serves(metric: AnyMetric, rows: int, dims: int, queries: int) -> bool:
    """Whether a tree is faster than ``knn``, which scans for a few queries and builds nothing."""
    return (
        metric in BOX_METRICS
        and 0 < dims <= (_MAX_TREE_DIMS if metric.traits.filter else _MAX_UNFILTERED_TREE_DIMS)
        and (queries >= _MIN_TREE_QUERIES or rows <= _SMALL_TREE_ROWS)
        and max(rows, queries) <= MAX_TREE_ROWS
    )


def search_within(
    search: Search, data: Array, queries: Array | None, where: Array | None, radii: Array
) -> RadiusNeighbors:
    """The search in open space, of operands that are converted already."""
    rows, dims = data.shape
    if tree_serves(search.metric, rows, dims, len(data if queries is None else queries)):
        return search_tree(search, data, queries, where, radii, None)
    with in_mesh_of(data, queries, where, radii):
        return search_and_count(search, data, queries, where, radii)
