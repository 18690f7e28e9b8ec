"""Checks and converts the rows that distances are computed from.

A distance is a difference, so it can depend on any bit of a row: in float32, all the Unix
timestamps of two minutes are one number. Rows therefore keep their precision, with or without
``jax_enable_x64``, and only the distances are rounded.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import native
from jaxops._core.batches import replicated
from jaxops._core.checks import Checks
from jaxops._core.floats import compute_dtype
from jaxops._core.narrowing import (
    HostArray,
    borrowed_x64,
    exactly_as,
    is_too_wide,
    losslessly,
    magnitude,
    narrowed_dtype,
    on_host,
)
from jaxops._ops.distances.metrics import AnyMetric, FunctionMetric, Metric
from jaxops._ops.distances.row_sharding import RowSharding

Points = Any
"""A matrix with a row for each point. It is a NumPy array if it came from the host."""

STORAGES: dict[str, int] = native.CONSTANTS["knn"]["storages"]
"""The dtypes that the search reads as they are stored, and its numbers for them."""

_MAX_SQUARED = 1e140
"""The largest value to square. It leaves room for long sums and for tiny differences."""
_MAX_COUNTED: int = native.CONSTANTS["distances"]["max_counted_dims"]


def check_points(check: Checks, name: str, value: Any) -> Points:
    """Checks that ``value`` is a matrix. Host data may become float32, if that is lossless."""
    x: Any = on_host(value)
    if x is None or x.dtype.kind == "c":
        x = check.array(name, value)
        x = check.numbers(name, x.astype(np.uint8) if x.dtype == np.bool_ else x)
    check.is_matrix(name, x)
    if isinstance(x, np.ndarray) and _needs_float64(x.dtype) and result_dtype(x) == np.float32:
        return float32_if_lossless(x)
    return x


def float32_if_lossless(x: HostArray) -> HostArray:
    """Converts ``x`` to float32 if that changes no value."""
    narrowed = x if x.dtype == np.float32 else losslessly(x, np.float32)
    return x if narrowed is None else narrowed


def check_columns(check: Checks, names: tuple[str, str], x: Points, y: Points) -> None:
    if x.shape[1] != y.shape[1]:
        raise check.value_error(
            f"{names[0]} has shape {x.shape} and {names[1]} has shape {y.shape}; "
            "give them the same number of columns"
        )


def check_domain(check: Checks, metric: AnyMetric, **matrices: Points | None) -> None:
    """Refuses rows for which the metric is not defined. Only values on the host are read."""
    for name, x in matrices.items():
        if x is None:
            continue
        if isinstance(metric, FunctionMetric):
            _check_function(check, metric, name, x)
        elif metric == Metric.HAVERSINE and x.shape[1] != 2:
            raise check.value_error(
                f"metric='haversine' needs 2 columns, and {name} has shape {x.shape}; "
                "pass latitudes and longitudes in radians"
            )
        elif metric in (Metric.HAMMING, Metric.JACCARD) and x.shape[1] > _MAX_COUNTED:
            raise check.value_error(
                f"metric={metric.name.lower()!r} counts at most {_MAX_COUNTED} columns, and {name} "
                f"has shape {x.shape}; drop the columns that are always zero"
            )
        elif metric == Metric.HELLINGER and isinstance(x, np.ndarray):
            check_not_negative(check, "hellinger", name, x)


def check_not_negative(check: Checks, metric: str, name: str, values: HostArray) -> None:
    smallest = np.fmin.reduce(values, None, initial=0)
    if smallest == -np.inf:  # Such a row is excluded, as under any metric.
        smallest = values.min(initial=0, where=np.isfinite(values))
    if smallest < 0:
        raise check.value_error(
            f"metric={metric!r} is not defined for negative values, and {name} holds {smallest}; "
            "pass counts or probabilities, or use another metric"
        )


def _check_function(check: Checks, metric: FunctionMetric, name: str, x: Points) -> None:
    row = jax.ShapeDtypeStruct(x.shape[1:], result_dtype(x))
    try:
        result = jax.eval_shape(lambda q, x: jnp.asarray(metric.function(q, x)), row, row)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise check.type_error(
            f"JAX cannot trace the metric on two rows of {name}, of shape {row.shape} "
            f"({type(error).__name__}: {cause}); write it with jax.numpy instead of NumPy or "
            "numba and with jnp.where instead of if, or use metric='precomputed'"
        ) from error
    if result.shape or jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise check.type_error(
            f"the metric must return one real number for two rows, got {result.dtype} of shape "
            f"{result.shape}; reduce over the columns"
        )


def check_range(check: Checks, metric: AnyMetric, **matrices: Points | None) -> None:
    """Refuses float64 rows whose distances would all underflow or overflow in float32."""
    degree = metric.traits.degree
    if degree == 0:
        return
    for name, x in matrices.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and is_too_wide(x.dtype):
            check.in_float32_range(name, magnitude(x), degree, "its distances")


def check_squares(check: Checks, name: str, metric: AnyMetric, x: Points) -> None:
    """Refuses float64 rows from the host if their squares would underflow or overflow."""
    squares = metric.traits.sums_squares and not metric.traits.normalizes_rows
    largest = magnitude(x) if squares and isinstance(x, np.ndarray) and x.dtype == "d" else 0
    if largest and not 1 / _MAX_SQUARED <= largest <= _MAX_SQUARED:
        raise check.value_error(
            f"{name} reaches a magnitude of {largest:.3g}, too "
            f"{'large' if largest > 1 else 'small'} to square in float64; rescale it"
        )


def result_dtype(*matrices: Points | None) -> np.dtype[Any]:
    """The dtype of the distances. It is float64 only under x64, unlike that of the rows."""
    return compute_dtype(*(narrowed_dtype(x.dtype) for x in matrices if x is not None))


def x64_for_points(*matrices: Points | None) -> contextlib.AbstractContextManager[Any]:
    """Enables x64 if the rows need float64. Call ``as_floats`` and use its result inside it."""
    needs_x64 = any(_needs_float64(x.dtype) for x in matrices if x is not None)
    return borrowed_x64() if needs_x64 else contextlib.nullcontext()


def as_floats(
    check: Checks, metric: AnyMetric | None, sharding: RowSharding | None, *matrices: Points | None
) -> list[Any]:
    """Converts the matrices to a common floating dtype that preserves their distances.

    With a ``sharding``, rows stay on the host or the devices that hold them.
    """
    given = [x for x in matrices if x is not None]
    dtype = np.float64 if any(_needs_float64(x.dtype) for x in given) else np.float32
    is_invariant = metric is not None and metric.traits.translation_invariant
    # The devices of a shard_map would each choose a different origin.
    may_shift = is_invariant and not (sharding and sharding.is_manual)
    if may_shift and all(x.dtype == given[0].dtype and is_64_bit_integer(x.dtype) for x in given):
        given = shift_to_origin(given)

    def convert(x: Points) -> Any:
        if not isinstance(x, np.ndarray):
            return (x if sharding else replicated(x)).astype(dtype)
        if metric is not None and may_round_off(metric, x.dtype):
            check_float64_holds(check, x)
        x = x.astype(dtype, copy=False)
        return x if sharding else jnp.asarray(x)

    rest = map(convert, given)
    return [None if x is None else next(rest) for x in matrices]


def as_stored(check: Checks, metric: AnyMetric, *matrices: Points | None) -> list[Any]:
    """Like ``as_floats`` on one device, but keeps the dtypes in ``STORAGES`` for the search."""
    is_named = isinstance(metric, Metric) and metric != Metric.PRECOMPUTED
    if not is_named or any(_needs_float64(x.dtype) for x in matrices if x is not None):
        return as_floats(check, metric, None, *matrices)

    def convert(x: Points) -> Any:
        if x.dtype.name in STORAGES:
            return replicated(jnp.asarray(x))
        return as_floats(check, metric, None, x)[0]

    return [None if x is None else convert(x) for x in matrices]


def may_round_off(metric: AnyMetric, dtype: np.dtype[Any]) -> bool:
    """Whether a conversion to float64 could drop low bits on which the distances depend."""
    tolerant = Metric.COSINE, Metric.DOT, Metric.HELLINGER, Metric.JACCARD, Metric.PRECOMPUTED
    return is_64_bit_integer(dtype) and metric not in tolerant


def check_float64_holds(check: Checks, x: HostArray) -> None:
    """Refuses integers that float64 would round."""
    if exactly_as(x, np.float64) is None:
        raise check.value_error(
            f"the rows hold integers from {x.min()} to {x.max()}, which float64 would round; "
            "use a coarser unit, subtract an offset, or convert them with "
            "astype(np.float64) to accept that"
        )


def _needs_float64(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize >= (4 if jnp.issubdtype(dtype, jnp.integer) else 8)


def is_64_bit_integer(dtype: np.dtype[Any]) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 8


def shift_to_origin(matrices: list[Points]) -> list[Points]:
    """Shifts each column of integers until its range includes 0, as float64 holds only 53 bits."""
    filled = [x for x in matrices if len(x)]
    if not filled:
        return matrices
    xp: Any = jnp if any(isinstance(x, Array) for x in matrices) else np
    lowest = functools.reduce(xp.minimum, (x.min(axis=0) for x in filled))
    highest = functools.reduce(xp.maximum, (x.max(axis=0) for x in filled))
    origin = xp.clip(xp.zeros_like(lowest), lowest, highest)
    return [xp.subtract(x, origin[None]) for x in matrices]
