"""The matrix of distances between two sets of rows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.batches import in_mesh_of, map_rows
from jaxops._core.checks import Checks
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.matrix import pairwise
from jaxops._ops.distances.metrics import (
    DIRECT_METRICS,
    ROW_METRICS,
    AnyMetric,
    FunctionMetric,
    MetricFunction,
    distance,
    parse_metric,
)
from jaxops._ops.distances.points import (
    as_floats,
    check_columns,
    check_domain,
    check_points,
    check_range,
    result_dtype,
    x64_for_points,
)

_STEP_ELEMENTS = 1 << 24
"""The most pairs times columns in a step of ``map_distances``. ``map_rows`` has the same limit."""
_MAX_STEP_QUERIES = 256


def pairwise_distances(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    metric: str | MetricFunction = "euclidean",
    implementation: Implementation = None,
) -> Array:
    """Computes the distance from each row of ``x`` to each row of ``y``.

    Each distance is the float64 sum of direct differences, rounded, so close rows lose no precision
    and equal rows are at exactly 0. They are differentiable, with zero gradient at zero distance.
    The ``"xla"`` implementation and the derivatives have the precision of the rows.

    Args:
        x: shape ``(n, d)``.
        y: shape ``(m, d)``; ``x`` by default.
        metric: ``"euclidean"``, ``"sqeuclidean"``, ``"cosine"``, ``"manhattan"``, ``"dot"``,
            ``"correlation"``, ``"hellinger"``, ``"haversine"``, ``"chebyshev"``, ``"hamming"`` or
            ``"jaccard"``; or a pure JAX function that takes two rows and returns their distance.

    Returns:
        Shape ``(n, m)``: float64 if an input is, and otherwise float32.
    """
    check = Checks("pairwise_distances")
    check.implementation(implementation)
    parsed = parse_metric(check, metric, ROW_METRICS)
    x = check_points(check, "x", x)
    if y is not None:
        y = check_points(check, "y", y)
        check_columns(check, ("x", "y"), x, y)
    check_domain(check, parsed, x=x, y=y)
    check_range(check, parsed, x=x, y=y)
    dtype = result_dtype(x, y)
    with x64_for_points(x, y):
        left, right = as_floats(check, parsed, None, x, y)
        right = left if right is None else right
        return distance_matrix(parsed, left, right, dtype, implementation)


def distance_matrix(
    metric: AnyMetric, x: Array, y: Array, dtype: Any, implementation: Implementation
) -> Array:
    """``pairwise_distances`` of rows that ``as_floats`` has converted."""
    if isinstance(metric, FunctionMetric):
        with in_mesh_of(x, y):
            return _by_function(metric, x, y, dtype)
    # These kernels compute in the precision of the rows, and write it too.
    is_direct = metric in DIRECT_METRICS
    bits = 8 * (x.dtype if is_direct else dtype).itemsize
    return pairwise(x, y, metric=metric, bits=bits, implementation=implementation)[0].astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _by_function(metric: FunctionMetric, x: Array, y: Array, dtype: Any) -> Array:
    return map_distances(metric, lambda distances: distances.astype(dtype), x, y)


def map_distances(
    metric: FunctionMetric, use: Callable[..., Any], queries: Array, data: Array, *others: Array
) -> Any:
    """Maps ``use(distances to all of data, *others)`` over the queries, in bounded memory.

    A step compares a block of queries with a block of rows. XLA then turns a dot product in the
    metric into a GEMM, and computes what depends on only one of the two rows once in each step.
    """
    rows, dims = data.shape
    row_elements = max(rows, dims, _STEP_ELEMENTS // _MAX_STEP_QUERIES)
    step_queries = max(min(len(queries), _STEP_ELEMENTS // row_elements), 1)
    count = math.ceil(rows / max(_STEP_ELEMENTS // (step_queries * max(dims, 1)), 1))
    if count > 1:
        # The padding repeats a row, because zeros could give NaN gradients.
        size = math.ceil(rows / count)
        data = jnp.pad(data, ((0, count * size - rows), (0, 0)), "edge").reshape(count, size, dims)

    def for_query(query: Array, *others: Array) -> Any:
        def to_block(block: Array) -> Array:
            return distance(metric, query[None], block)

        if count <= 1:
            return use(to_block(data), *others)
        return use(lax.map(jax.checkpoint(to_block), data).ravel()[:rows], *others)

    return map_rows(for_query, queries, *others, row_elements=row_elements)
