"""``knn``: its checks, and the choice between one device and a ring of them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxops._core.checks import Checks
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import AnyMetric, Metric, MetricFunction, parse_metric
from jaxops._ops.distances.points import (
    as_floats,
    as_stored,
    check_columns,
    check_domain,
    check_points,
    check_range,
    result_dtype,
    x64_for_points,
)
from jaxops._ops.distances.row_sharding import AxisName, find_row_sharding
from jaxops._ops.knn.local import Search, Self, check_recall_target, row_count
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.knn.periodic import as_box, check_box
from jaxops._ops.knn.radius_search import search_tree
from jaxops._ops.knn.ring import search_blocks, search_global


def knn(
    data: ArrayLike,
    k: int,
    *,
    queries: ArrayLike | None = None,
    metric: str | MetricFunction | AnyMetric = "euclidean",
    include_self: bool = False,
    where: ArrayLike | None = None,
    recall_target: float = 1.0,
    box: ArrayLike | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Neighbors:
    """Finds the ``k`` rows of ``data`` nearest to each query.

    By default the search is exact. The result equals that of a brute-force search which computes
    each distance in float64, rounds it to the precision of the rows, and sorts by distance and then
    by index. Rows that hold NaN or inf are excluded, and a distance of NaN or +inf is never
    returned. Distances are differentiable, with the indices held fixed. The ``"xla"``
    implementation is never approximate, but it sums in the precision of the rows, so it may order
    near ties differently.

    Args:
        data: shape ``(n, d)``, floats, integers or bools. No value is rounded before the search.
        k: the number of neighbours. If there are fewer rows, the remaining slots are empty.
        queries: shape ``(m, d)``. By default, each row of ``data`` is a query.
        metric: a name or a function, as in ``pairwise_distances``, or ``"precomputed"``: ``data``
            is then an ``(n, n)`` matrix of distances, or ``(m, n)`` with ``include_self``.
        include_self: without ``queries``, whether each row is its own first neighbour or is left
            out. Under ``"precomputed"``, an included diagonal is ranked like any other distance.
        where: ``(n,)`` bool. Only these rows can be returned. Without ``queries``, the other rows
            also get no neighbours.
        recall_target: below 1, the search may be approximate, which is much faster on large data.
            It measures its recall on a sample of the queries, and works on until it finds at least
            this share of the true neighbours. The distances are still the true ones, and the lists
            are still sorted and free of repeats.
        box: makes space periodic: ``(d,)`` side lengths, with inf for an open axis, or for up to
            three dimensions a ``(d, d)`` matrix whose rows span the cell. Distances are those to
            each row's nearest image, are differentiable in the box, and are always exact. An
            invalid box that is traced or on a device gives distances of NaN and indices of -1.
        mesh: the rows are sharded across its devices, and passed around them in a ring. The result
            is sharded in the same way. Rows with an ``Explicit`` sharding use the ring without
            ``mesh`` or ``axis_name``, and the result is then replicated.
        axis_name: the axis or axes to shard the rows along, by default all those of ``mesh``.
            Without ``mesh``, it names axes of the current mesh. Inside a ``shard_map`` over these
            axes, the arrays hold each device's own rows, and the returned indices are global.
    """
    check = Checks("knn")
    check.implementation(implementation)
    parsed = parse_metric(check, metric)
    sharding = find_row_sharding(check, mesh, axis_name, data, queries)
    points = check_points(check, "data", data)
    k = check.integer("k", k, 0)
    if parsed == Metric.PRECOMPUTED and sharding and sharding.is_manual:
        raise check.value_error(
            f"metric='precomputed' cannot go with axis_name={axis_name!r} inside shard_map; "
            "call knn outside it, on the whole matrix"
        )
    query_rows, self_rule = check_queries(check, parsed, points, queries, include_self)
    if box is not None:
        if sharding and sharding.is_named:
            raise check.value_error(
                "box cannot go with mesh or axis_name; leave them out, or give each device its own "
                "queries with shard_map"
            )
        box, sharding = check_box(check, box, parsed, points, query_rows), None
    rows = row_count(points, parsed)
    check.indexable("data", rows if sharding is None else sharding.global_rows(rows))
    search = Search(k, parsed, self_rule, implementation, check_recall_target(check, recall_target))
    mask = check.where(where, rows, gather=sharding is None)
    check_domain(check, parsed, data=points, queries=query_rows)
    check_range(check, parsed, data=points, queries=query_rows)
    dtype = result_dtype(points, query_rows)
    with x64_for_points(points, query_rows):
        if box is not None and points.shape[1] > 0:
            points, query_rows = as_floats(check, parsed, None, points, query_rows)
            operands = points, query_rows, mask, None, as_box(check, box, points)
            found = Neighbors(*search_tree(search, *operands)[:2])
        elif sharding is None:
            points, query_rows = as_stored(check, parsed, points, query_rows)
            found = search.locally(points, query_rows, mask)
        else:
            points, query_rows = as_floats(check, parsed, sharding, points, query_rows)
            in_ring = search_blocks if sharding.is_manual else search_global
            found = in_ring(search, sharding, points, query_rows, mask)
        return with_dtype(found, dtype)


def with_dtype(found: Neighbors, dtype: Any) -> Neighbors:
    return found if found.distances.dtype == dtype else _rounded(found)


@jax.jit
def _rounded(found: Neighbors) -> Neighbors:
    """Rounds the distances to float32. As in any search, an overflow leaves an empty slot."""
    distances = found.distances.astype(jnp.float32)
    return Neighbors(distances, jnp.where(distances < jnp.inf, found.indices, -1))


def check_queries(
    check: Checks, metric: AnyMetric, data: Any, queries: Any, include_self: Any
) -> tuple[Any, Self]:
    """Returns the queries, if there are any, and what a query does with its own row."""
    include_self = check.flag("include_self", include_self)
    if metric == Metric.PRECOMPUTED:
        _check_precomputed(check, data, queries, include_self)
        return None, Self.COMPETES if include_self else Self.LEFT_OUT
    if queries is None:
        return None, Self.FIRST if include_self else Self.LEFT_OUT
    if include_self:
        raise check.value_error(
            "include_self=True has no meaning with queries; leave one of them out"
        )
    query_rows = check_points(check, "queries", queries)
    check_columns(check, ("data", "queries"), data, query_rows)
    return query_rows, Self.COMPETES


def _check_precomputed(check: Checks, data: Any, queries: Any, include_self: bool) -> None:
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
