"""``kmeans``: its arguments and its result."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.batches import replicated
from jaxops._core.checks import Checks
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import on_host
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.distances.points import (
    as_floats,
    check_float64_holds,
    check_points,
    check_range,
    check_squares,
    is_64_bit_integer,
    result_dtype,
    x64_for_points,
)
from jaxops._ops.kmeans.primitives import Settings, first_centers, lloyd
from jaxops._ops.umap.noise import seed_of

MAX_ROWS = INT32_MAX - 1024
MAX_CLUSTERS = 1 << 24
INITS = "k-means++", "random"


class KMeansResult(NamedTuple):
    centers: Array
    """``(k, d)``."""
    labels: Array
    """``(n,)`` int32: each row's nearest center, or -1 if the row is excluded."""
    inertia: Array
    """The weighted sum of the squared distances of the rows from their centers."""


def kmeans(
    x: ArrayLike,
    k: int,
    key: Array,
    *,
    init: str | ArrayLike = "k-means++",
    max_iter: int = 300,
    tol: float = 1e-4,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    implementation: Implementation = None,
) -> KMeansResult:
    """Divides the rows into ``k`` clusters with Lloyd's algorithm.

    Each label is exactly that of the nearest center, and ties go to the lower index. No cluster is
    empty unless there are fewer than ``k`` distinct rows.

    Args:
        x: shape ``(n, d)``. Rows that hold NaN or inf are excluded.
        k: the number of clusters.
        key: a random key, for the first centers and for those of clusters that become empty.
        init: ``"k-means++"``, ``"random"`` for ``k`` random rows, or ``(k, d)`` centers.
        max_iter: how often the centers may move to the means of their rows.
        tol: the centers stop once the sum of their squared moves is at most this times the mean
            variance of the columns, as in scikit-learn.
        where: ``(n,)`` bool. The other rows are excluded.
        weights: ``(n,)``. A row of weight 0 gets a label, but has no effect. A row is excluded if
            its traced weight is negative or not finite.
    """
    check = Checks("kmeans")
    check.implementation(implementation)
    points, k = check_points(check, "x", x), check.integer("k", k, 1, MAX_CLUSTERS)
    rows, dims = points.shape
    if rows > MAX_ROWS:
        raise check.value_error(
            f"x has {rows} rows, and at most {MAX_ROWS} are supported; cluster a sample of them"
        )
    max_iter = check.integer("max_iter", max_iter, 0, INT32_MAX)
    settings = Settings(max_iter, check.real("tol", tol), implementation=implementation)
    seed, mask = seed_of(check.random_key("key", key)), check.where(where, rows)
    start = check_init(check, init, k, dims)
    weights = check_weights(check, "weights", weights, rows)
    check_squares(check, "x", Metric.EUCLIDEAN, points)
    check_range(check, Metric.SQEUCLIDEAN, x=points)
    if isinstance(points, np.ndarray) and is_64_bit_integer(points.dtype):
        check_float64_holds(check, points)
    dtype = result_dtype(points)
    if rows == 0 or dims == 0:
        # One excluded row, or one column of zeros, changes no result.
        padding = (0, int(rows == 0)), (0, int(dims == 0))
        points = jnp.pad(jnp.zeros(points.shape, dtype), padding)
        start = start if isinstance(start, str) else jnp.pad(start, ((0, 0), padding[1]))
        mask, weights = (mask, weights) if rows else (jnp.zeros(1, bool), None)
    with x64_for_points(points):
        (points,) = as_floats(check, None, None, points)
        if weights is not None:
            weights = replicated(jnp.asarray(weights, points.dtype))
        centers = first_centers(start, points, weights, mask, seed, k, implementation)
        fit = lloyd(settings, points, weights, centers, mask, seed)
        centers, inertia = fit.centers[:, :dims].astype(dtype), fit.inertia.astype(dtype)
        return KMeansResult(centers, fit.labels[:rows], inertia)


def check_init(check: Checks, init: Any, k: int, dims: int) -> Any:
    if init is None or isinstance(init, str):
        check.choice("init", init, INITS)
        return init
    centers = check_points(check, "init", init)
    check.has_shape("init", centers, (k, dims), "give one center for each cluster")
    if isinstance(centers, np.ndarray) and not np.isfinite(centers).all():
        raise check.value_error("init holds NaN or inf; give finite centers")
    return centers


def check_weights(check: Checks, name: str, weights: Any, rows: int) -> Any:
    if weights is None:
        return None
    host = on_host(weights)
    values: Any = (
        host if host is not None and host.dtype.kind in "biuf" else check.numbers(name, weights)
    )
    check.has_shape(name, values, (rows,), "give one weight for each row")
    if isinstance(values, np.ndarray):
        if not ((values >= 0) & (values < np.inf)).all():
            raise check.value_error(
                f"{name} holds a negative number, NaN or inf; give it 0 instead"
            )
        check.in_float32_range(name, float(values.max(initial=0)))
    return values
