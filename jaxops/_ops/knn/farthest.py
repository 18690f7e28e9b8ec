"""``farthest_points``: a greedy sample that covers the rows evenly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.checks import Checks
from jaxops._core.integers import INT32_MAX, saturated
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.distances.points import as_floats, check_points, check_squares, x64_for_points


def farthest_points(
    data: ArrayLike,
    count: int,
    *,
    start: ArrayLike = 0,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Chooses ``count`` rows, each as far as possible from those that were chosen before it.

    Squared Euclidean distances are summed in float64, and ties go to the lower index. No row is
    chosen twice. The ``"xla"`` implementation sums in the precision of the rows.

    Args:
        data: shape ``(n, d)``. Rows that hold NaN or inf are excluded.
        count: the number of rows to choose.
        start: the index of the first row to choose. If that row is excluded, the first one that
            is not takes its place. If a traced index is out of range, no row is chosen.
        where: ``(n,)`` bool. Only these rows can be chosen.

    Returns:
        ``(count,)`` int32 indices in the order of their choice, with -1 once the rows run out.
    """
    check = Checks("farthest_points")
    check.implementation(implementation)
    points, count = check_points(check, "data", data), check.integer("count", count, 0)
    if (rows := len(points)) > INT32_MAX:
        raise check.value_error(
            f"data has {rows} rows, and at most {INT32_MAX} are supported; sample its parts first"
        )
    if isinstance(start, int | np.integer):
        check.integer("start", start, 0, max(rows - 1, 0))
    first = check.indices("start", start)
    check.has_shape("start", first, (), "pass one index, or use vmap for several")
    mask = check.where(where, rows)
    check_squares(check, "data", Metric.EUCLIDEAN, points)
    # The copy narrows a NumPy int64 that vmap has wrapped, which it would not under x64.
    first = jnp.copy(saturated(first))
    with x64_for_points(points):
        (points,) = as_floats(check, Metric.EUCLIDEAN, None, points)
        operands = lax.stop_gradient(points), first, mask
        return sample_farthest(*operands, count=count, implementation=implementation)[0]


def _results(*_operands: Any, count: int, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((count,), jnp.int32)]


def _reference(
    data: Array, start: Array, where: Array | None, *, count: int, **_: Any
) -> list[Array]:
    """A row's score is its squared distance to the nearest sample, or -1 if it is unavailable."""
    rows, steps = jnp.arange(len(data), dtype=jnp.int32), min(count, len(data))
    if steps == 0:
        return [jnp.full(count, -1, jnp.int32)]

    def step(scores: Array, _: None) -> tuple[Array, Array]:
        best = lax.argmax(scores, 0, jnp.int32)
        squares = jnp.sum(jnp.square(data - data[best][None]), axis=1)
        lowered = jnp.where(rows == best, -1, jnp.where(squares < scores, squares, scores))
        return lowered, jnp.where(scores[best] < 0, -1, best)

    usable = jnp.isfinite(data).all(axis=1) & (start >= 0) & (start < len(data))
    if where is not None:
        usable &= where
    scores = jnp.where(rows == start, jnp.inf, jnp.finfo(data.dtype).max)
    indices = lax.scan(step, jnp.where(usable, scores, -1), length=steps)[1]
    return [jnp.pad(indices, (0, count - steps), constant_values=-1)]


sample_farthest = Op("farthest_points", results=_results, reference=_reference)
"""Tests pass ``method``, one of the extension's ``sampling_methods``, to bypass the cost model."""
