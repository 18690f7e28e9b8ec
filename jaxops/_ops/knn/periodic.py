"""Periodic boxes: their checks, and the nearest image in plain JAX.

A *box* is a vector of side lengths, or a *cell*: a matrix whose rows span it. A cell's *lattice* is
a ``(3, d, d)`` array: a reduced basis, its dual, and the basis's coefficients in the cell's rows.
"""

import itertools
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import native
from jaxops._core.batches import replicated
from jaxops._core.checks import Checks
from jaxops._core.narrowing import on_host
from jaxops._ops.distances.metrics import AnyMetric, Metric

_CONSTANTS = native.CONSTANTS["knn"]
MAX_TREE_ROWS: int = _CONSTANTS["max_tree_positions"]
_MAX_BOX_DIMS: int = _CONSTANTS["max_box_dims"]
_MAX_CELL_DIMS: int = _CONSTANTS["max_cell_dims"]
_FLAT_CELL: float = _CONSTANTS["flat_cell"]

_CELL_METRICS = Metric.EUCLIDEAN, Metric.SQEUCLIDEAN
BOX_METRICS = (*_CELL_METRICS, Metric.MANHATTAN, Metric.CHEBYSHEV)

Lengths = Any
"""Radii or a box. They are a NumPy array if they came from the host."""


def check_lengths(check: Checks, name: str, value: Any) -> Lengths:
    """Keeps values from the host as they are, since the rows may need all of their bits."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    host = np.asarray(value, np.float64) if is_number else on_host(value)
    return check.numbers(name, value) if host is None or host.dtype.kind == "c" else host


def in_precision_of(rows: Array, lengths: Lengths) -> Any:
    if not isinstance(lengths, np.ndarray):
        return replicated(lengths).astype(rows.dtype)
    with np.errstate(over="ignore"):
        return lengths.astype(rows.dtype)


def check_box(check: Checks, value: Any, metric: AnyMetric, data: Any, queries: Any) -> Lengths:
    """Checks all but the values, which ``as_box`` reads once their precision is known."""
    box, dims = check_lengths(check, "box", value), data.shape[1]
    if box.shape not in ((dims,), (dims, dims)):
        raise check.value_error(
            f"box must have shape {(dims,)} or {(dims, dims)} to match data, got {box.shape}; pass "
            "a side length for each column, or the vectors that span the cell as rows"
        )
    if box.ndim == 2 and dims > _MAX_CELL_DIMS:
        raise check.value_error(
            f"a box of shape {box.shape} is a cell, which may have at most {_MAX_CELL_DIMS} "
            "dimensions; pass side lengths"
        )
    if metric not in (supported := _CELL_METRICS if box.ndim == 2 else BOX_METRICS):
        named = f"metric={metric.name.lower()!r}" if isinstance(metric, Metric) else "a function"
        raise check.value_error(
            f"a box of shape {box.shape} cannot go with {named}; use one of the metrics "
            + ", ".join(repr(x.name.lower()) for x in supported)
        )
    for name, x in (("data", data), ("queries", queries)):
        if x is not None and (len(x) > MAX_TREE_ROWS or dims > _MAX_BOX_DIMS):
            raise check.value_error(
                f"{name} has shape {x.shape}, and a box takes at most {MAX_TREE_ROWS} rows of "
                f"{_MAX_BOX_DIMS} columns; search it in parts"
            )
    return box


def as_box(check: Checks, box: Lengths, rows: Array) -> Array:
    """Converts the box to the precision of the rows. Only values on the host are checked."""
    box = in_precision_of(rows, box)
    if not isinstance(box, np.ndarray):
        return box
    if box.ndim == 1 and not (box > 0).all():
        raise check.value_error(
            f"the side lengths of box must be above 0, got {box[~(box > 0)][0]}; "
            "pass inf for an axis that is not periodic"
        )
    if box.ndim == 2:
        with np.errstate(all="ignore"):
            wide = box.astype(np.float64)
            volume = np.linalg.det(wide / np.linalg.norm(wide, axis=1, keepdims=True))
        if not abs(volume) >= _FLAT_CELL:
            raise check.value_error(
                f"the rows of box must be finite and linearly independent, got {box.tolist()}; "
                "for an axis that is not periodic, pass a row that is much longer than the data"
            )
    return jnp.asarray(box)


def lattice_of(cell: Array) -> Array:
    """The reference for the kernels' reduction. It gives zeros for an invalid cell."""
    dims = len(cell)
    units = cell / jnp.linalg.norm(cell, axis=1, keepdims=True)
    is_valid = jnp.abs(jnp.linalg.det(units)) >= _FLAT_CELL
    identity = jnp.eye(dims, dtype=cell.dtype)

    def shortened(row: Array, by: Array) -> Array:
        along, square = (jnp.sum(x[:dims] * by[:dims]) for x in (row, by))
        # The margin ends ties, which rounding could turn into a cycle.
        noise = 16 * jnp.finfo(cell.dtype).eps * jnp.linalg.norm(row[:dims]) * jnp.sqrt(square)
        times = jnp.where(jnp.abs(along) > square / 2 + noise, jnp.round(along / square), 0)
        return row - times * by

    def reduce_once(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each row is a basis vector, followed by its coefficients."""
        before = state[0][jnp.argsort(jnp.sum(jnp.square(state[0][:, :dims]), axis=1))]
        rows = list(before)
        for j, i in itertools.combinations(range(dims), 2):
            rows[i] = shortened(rows[i], rows[j])
        if dims == 3:
            rows[2] = shortened(shortened(rows[2], rows[0] + rows[1]), rows[0] - rows[1])
        after = jnp.stack(rows)
        return after, (jnp.abs(after - before) > 0).any()

    start = jnp.hstack([jnp.where(is_valid, cell, identity), identity])
    basis, coefficients = jnp.hsplit(
        lax.while_loop(lambda state: state[1], reduce_once, (start, is_valid))[0], 2
    )
    lattice = jnp.stack([basis, jnp.linalg.inv(basis).T, coefficients])
    return jnp.where(is_valid & jnp.isfinite(lattice).all(), lattice, 0)


def nearest_images(differences: Array, box: Array, lattice: Array) -> Array:
    """The shortest image of each row. It is differentiable in the differences and in the box."""
    fixed = lax.stop_gradient(differences)
    # Zeros replace an open axis and an invalid box, whose gradient would otherwise be NaN.
    box = jnp.where(jnp.isfinite(box), box, 0)
    if box.ndim == 1:
        sides = lax.stop_gradient(jnp.where(box > 0, box, jnp.inf))
        return differences - jnp.round(fixed / sides[None]) * box[None]
    basis, dual, coefficients = lattice
    cells = jnp.round(_product(fixed, dual.T))
    cells += _steps_to_nearest(fixed - _product(cells, basis), basis)
    varying = basis + _product(coefficients, box - lax.stop_gradient(box))
    return differences - _product(cells, varying)


def _steps_to_nearest(wrapped: Array, basis: Array) -> Array:
    """With a reduced basis, the shortest image is in the same cell or in one that touches it."""
    dims = len(basis)
    # The second half of these are the opposites of the first, so a cell's number has a sign.
    offsets = list(itertools.product((-1, 0, 1), repeat=dims))[3**dims // 2 + 1 :]
    steps = _product(np.array(offsets, basis.dtype), basis)
    half_squares = jnp.sum(jnp.square(steps), axis=1) / 2
    best_gain, best = jnp.zeros_like(wrapped[:, :1]), jnp.zeros_like(wrapped[:, :1], jnp.int32)
    # Unrolled, because XLA would store the operand of an argmax.
    for i in range(len(offsets)):
        along = _product(wrapped, steps[i, :, None])
        gain = jnp.abs(along) - half_squares[i]
        best = jnp.where(gain > best_gain, jnp.where(along > 0, np.int32(i + 1), -i - 1), best)
        best_gain = jnp.maximum(gain, best_gain)
    places = 3 ** np.arange(dims, dtype=np.int32)[None, ::-1]
    return ((best + 3**dims // 2) // places % 3 - 1).astype(basis.dtype)


def _product(a: Any, b: Array) -> Array:
    """``a @ b`` over a few columns, which XLA fuses and never rounds to TensorFloat-32."""
    return sum((a[:, j, None] * b[None, j] for j in range(1, len(b))), a[:, :1] * b[:1])
