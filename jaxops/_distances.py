"""The matrix of distances between two sets of rows."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxops._batches import map_rows
from jaxops._checks import Checks
from jaxops._metrics import Metric, distance, parse_metric
from jaxops._primitive import Implementation, Op, from_operands


def pairwise_distances(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    metric: str = "euclidean",
    implementation: Implementation = None,
) -> Array:
    """Computes the distance from each row of ``x`` to each row of ``y``.

    Distances are summed in float64 from direct differences, so close rows lose no precision and
    equal rows are at exactly 0. They are differentiable, with zero gradient at zero distance.
    The ``"xla"`` implementation and the derivatives sum in the result type.

    Args:
        x: shape ``(n, d)``.
        y: shape ``(m, d)``; ``x`` by default.
        metric: ``"euclidean"``, ``"sqeuclidean"``, ``"cosine"``, ``"manhattan"`` or ``"dot"``.

    Returns:
        Shape ``(n, m)``: float64 if an input is, and otherwise float32.
    """
    check = Checks("pairwise_distances")
    check.implementation(implementation)
    parsed = parse_metric(check, metric, refuse=Metric.PRECOMPUTED)
    x = check.matrix("x", x)
    x, y = check.alike(("x", "y"), x, x if y is None else check.matrix("y", y))
    return _pairwise(x, y, metric=parsed, implementation=implementation)[0]


def _reference(x: Array, y: Array, *, metric: Metric) -> list[Array]:
    return [map_rows(lambda row: distance(metric, row[None], y), x, row_elements=y.size)]


_pairwise = Op(
    "pairwise_distances",
    results=lambda x, y, metric: [jax.ShapeDtypeStruct((x.shape[0], y.shape[0]), x.dtype)],
    reference=_reference,
    recompute=from_operands(_reference),
)
