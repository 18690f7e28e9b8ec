"""The primitives of ``pairwise_distances`` and of its derivatives.

Only ``euclidean`` and ``sqeuclidean`` have a backward kernel. Cosine and the metrics that map to it
use that kernel on unit vectors, and the derivatives of ``dot`` are XLA's own products.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import batch_shape, map_rows, over_batch
from jaxops._core.derivative import Derivative
from jaxops._core.primitive import Op, from_operands, tangents_of
from jaxops._ops.distances.metrics import Metric, distance, unit_vectors
from jaxops._ops.distances.vectors import as_vectors

_BY_UNIT_VECTORS = (Metric.COSINE, Metric.CORRELATION, Metric.HELLINGER)


def _reference(x: Array, y: Array, *, metric: Metric, bits: int = 32) -> list[Array]:
    def distances_from(row: Array) -> Array:
        return distance(metric, row[None], y).astype(f"float{bits}")

    return [map_rows(distances_from, x, row_elements=y.size)]


def _dot_by_matmul(x: Array, y: Array, *, bits: int) -> list[Array]:
    finite = jnp.isfinite(x).all(axis=1)[:, None] & jnp.isfinite(y).all(axis=1)[None]
    products = jnp.matmul(-x, y.T, precision=lax.Precision.HIGHEST)
    return [jnp.where(finite, products, jnp.nan).astype(f"float{bits}")]


def _tangents(
    operands: Any, results: Any, tangents: Any, *, metric: Metric, bits: int, **call: Any
) -> Sequence[Array]:
    # A constant may be a NumPy array, which traced indices could not index.
    x, y = map(jnp.asarray, operands)
    distances = lax.stop_gradient(results[0])

    def by_problem(function: Callable[..., Any]) -> Callable[..., Any]:
        return over_batch(function, call["batch_rank"])

    # Float64 products are accurate enough only for float32 rows.
    has_kernel = x.dtype == jnp.float32 and bits == 32 and call["implementation"] != "xla"
    if has_kernel and metric in (Metric.EUCLIDEAN, Metric.SQEUCLIDEAN):
        return _derivative(x, y, distances, *tangents, metric=metric, **call)
    if has_kernel and metric in _BY_UNIT_VECTORS:
        to_unit = unit_vectors if metric == Metric.COSINE else functools.partial(as_vectors, metric)
        # The distance is |u - v|^2 / 2, or its root. From a zero row it is constant, as is |u|.
        share = math.sqrt(0.5) if metric == Metric.HELLINGER else 0.5
        (u, du), (v, dv) = (
            (by_problem(to_unit)(rows), None)
            if tangent is None
            else jax.jvp(by_problem(to_unit), [rows], [tangent * share])
            for rows, tangent in zip((x, y), tangents, strict=True)
        )
        if metric != Metric.HELLINGER:
            return _derivative(u, v, distances, du, dv, metric=Metric.SQEUCLIDEAN, **call)
        # The kernel divides by the distances, so they must be those of the rounded vectors.
        chords = functools.partial(pairwise, metric=Metric.EUCLIDEAN, bits=bits, **call)
        return tangents_of(chords, [u, v], [du, dv])
    formula = (
        _dot_by_matmul if metric == Metric.DOT else functools.partial(_reference, metric=metric)
    )
    return tangents_of(by_problem(functools.partial(formula, bits=bits)), [x, y], tangents)


def _tangent_reference(x: Array, y: Array, _: Array, *tangents: Any, metric: Metric) -> Any:
    return tangents_of(functools.partial(_reference, metric=metric), [x, y], tangents)


def _gradients(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> list[Any]:
    return [
        None if aval is None else _backward(*saved, *cotangents, of_y=of_y, **keywords)[0]
        for of_y, aval in zip((False, True), wanted, strict=True)
    ]


def _backward_reference(
    x: Array, y: Array, _: Array, cotangent: Array, *, metric: Metric, of_y: bool
) -> Sequence[Array]:
    def distances(own: Array) -> list[Array]:
        return _reference(*((x, own) if of_y else (own, y)), metric=metric)

    return jax.vjp(distances, y if of_y else x)[1]([cotangent])


def _xla_is_faster(platform: str, *avals: Any, batch_rank: int, **_: Any) -> bool:
    """XLA fuses the differences of a few rows, and of fewer pairs than pay for GPU launches."""
    (n, dims), (m, _dims) = (aval.shape[batch_rank:] for aval in avals[:2])
    terms = math.prod(batch_shape(avals, batch_rank)) * n * m * dims
    return min(n, m) < 4 or (platform == "cuda" and terms < 1 << 20)


pairwise = Op(
    "pairwise_distances",
    results=lambda x, y, metric, bits: [
        jax.ShapeDtypeStruct((x.shape[0], y.shape[0]), f"float{bits}")
    ],
    reference=_reference,
    tangents=_tangents,
)
_derivative = Derivative(
    "pairwise_distances_tangent",
    results=lambda _x, _y, distances, *_, metric: [distances],
    reference=_tangent_reference,
    saved=3,
    gradients=_gradients,
)
_backward = Op(
    "pairwise_distances_backward",
    results=lambda x, y, *_, metric, of_y: [y if of_y else x],
    reference=_backward_reference,
    recompute=from_operands(_backward_reference),
    xla_is_faster=_xla_is_faster,
)
"""Under ``sqeuclidean`` the distances only tell which pairs are close, so they may be rough."""
