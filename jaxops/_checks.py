"""Checks of arguments, with messages that name the op, the argument, its value and the remedy."""

import math
import numbers
import operator
import reprlib
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._batches import whole
from jaxops._floats import wide_dtype
from jaxops._integers import INT32_MAX, INT64_MAX, count_dtype, index_dtype


class Checks:
    """The checks of one public function. Those of a raw ``value`` give its canonical form."""

    def __init__(self, op: str) -> None:
        self._op = op

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"jaxops.{self._op}: {message}.")

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"jaxops.{self._op}: {message}.")

    def array(self, name: str, value: Any) -> Array:
        try:
            x = jnp.asarray(value)
        except OverflowError as error:
            raise self.value_error(
                f"{name} holds an integer that is too large, got {reprlib.repr(value)}; "
                "use a NumPy array under jax_enable_x64"
            ) from error
        except (TypeError, ValueError) as error:
            got = getattr(value, "dtype", "")
            raise self.type_error(
                f"{name} must be a dense numeric array, got {type(value).__name__} {got}".strip()
                + "; convert it to a JAX or NumPy array of numbers"
            ) from error
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise self.type_error(f"{name} has the symbolic shape {x.shape}; give it a fixed one")
        return x

    def numbers(self, name: str, value: Any) -> Array:
        """An array of floats or integers of at least a byte each."""
        x = self.array(name, value)
        real = jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)
        if not real or jax.dtypes.itemsize_bits(x.dtype) < 8:
            raise self.type_error(
                f"{name} must hold floats or integers of at least 8 bits, got {x.dtype}; "
                "convert it with astype"
            )
        return x

    def floats(self, name: str, value: Any) -> Array:
        x = self.movable(name, value)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise self.type_error(f"{name} must hold floats, got {x.dtype}; convert it with astype")
        return x

    def rows(self, name: str, value: Any) -> Array:
        """Floats, whose last axis is a row."""
        x = self.floats(name, value)
        self.has_axis(name, x)
        return x

    def vector(self, name: str, value: Any, length: int, like: str) -> Array | None:
        """Optional floats. ``like`` names what their length comes from."""
        if value is None:
            return None
        x = self.floats(name, value)
        if x.shape != (length,):
            raise self.value_error(
                f"{name} must have shape {(length,)} to match {like}, got {x.shape}; "
                "reshape it, or use jax.vmap for several"
            )
        return x

    def movable(self, name: str, value: Any) -> Array:
        """An array of any dtype whose elements are whole bytes."""
        x = self.array(name, value)
        if jnp.issubdtype(x.dtype, jax.dtypes.extended):
            raise self.type_error(
                f"{name} must hold numbers, got {x.dtype}; use jax.random.key_data"
            )
        if x.dtype != jnp.bool_ and jax.dtypes.itemsize_bits(x.dtype) < 8:
            raise self.type_error(
                f"{name} must have elements of at least 8 bits, got {x.dtype}; "
                "convert it with astype"
            )
        return x

    def integers(self, name: str, value: Any, remedy: str = "convert it with astype") -> Array:
        x = self.movable(name, _typed_if_empty(value))
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise self.type_error(f"{name} must have an integer dtype, got {x.dtype}; {remedy}")
        return x

    def mask(self, value: Any) -> Array:
        mask = self.movable("mask", _typed_if_empty(value))
        if jnp.issubdtype(mask.dtype, jnp.inexact):
            raise self.type_error(
                f"mask must be bool or of an integer dtype, got {mask.dtype}; pass a comparison"
            )
        return mask

    def same_dtype(self, names: tuple[str, str], x: Array, like: Array) -> None:
        if x.dtype != like.dtype:
            raise self.type_error(
                f"{names[0]} must have the dtype of {names[1]}, {like.dtype}, got {x.dtype}; "
                "convert it with astype"
            )

    def same_shape(self, names: tuple[str, str], x: Array, like: Array) -> None:
        if x.shape != like.shape:
            raise self.value_error(
                f"{names[0]} must have the shape of {names[1]}, {like.shape}, got {x.shape}; "
                "reshape it, or use jnp.broadcast_to"
            )

    def has_shape(self, name: str, x: Array, shape: tuple[int, ...], remedy: str) -> None:
        if x.shape != shape:
            raise self.value_error(f"{name} must have shape {shape}, got {x.shape}; {remedy}")

    def has_axis(self, name: str, x: Array, remedy: str = "reshape it to (1,)") -> None:
        if not x.ndim:
            raise self.value_error(f"{name} must have an axis, got shape (); {remedy}")

    def same_slices(self, names: tuple[str, str], x: Array, like: Array, axis: int) -> None:
        """``x`` has the shape of ``like``, with any length along ``axis``."""
        if x.ndim != like.ndim or any(
            x.shape[i] != like.shape[i] for i in range(x.ndim) if i != axis
        ):
            wanted = ", ".join("any" if i == axis else str(n) for i, n in enumerate(like.shape))
            raise self.value_error(
                f"{names[0]} has shape {x.shape} and {names[1]} has shape {like.shape}; "
                f"with axis={axis}, give {names[0]} the shape ({wanted})"
            )

    def broadcasts(self, name: str, x: Array, shape: tuple[int, ...], for_rows: str = "") -> None:
        """``for_rows`` is the remedy for an ``x`` that was meant to have one entry for each row."""
        if can_broadcast(x.shape, shape):
            return
        remedy = "dimensions line up from the last, and each must match or be 1"
        if x.ndim == 1 and len(shape) > 1:
            column = f"pass {name}[:{', None' * (len(shape) - 1)}]"
            remedy += f". To pick rows, {for_rows or column}"
        raise self.value_error(f"{name} of shape {x.shape} does not broadcast to {shape}; {remedy}")

    def shape(self, value: Any) -> tuple[int, ...]:
        extents = value if isinstance(value, tuple | list) or np.ndim(value) else (value,)
        return tuple(self.integer("each entry of shape", n, 0, INT64_MAX) for n in extents)

    def axis(self, value: Any, shape: tuple[int, ...]) -> int:
        if not shape:
            raise self.value_error(
                f"axis={value} needs an array with an axis, got shape (); reshape it to (1,)"
            )
        rank = len(shape)
        return self.integer(f"axis, for shape {shape},", value, -rank, rank - 1) % rank

    def matrix(self, name: str, value: Any, *, gather: bool = True) -> Array:
        """Two dimensions, as float64 if they are, and otherwise as float32."""
        x = self.numbers(name, value)
        if x.ndim != 2:
            raise self.value_error(
                f"{name} must have two dimensions, got shape {x.shape}; "
                "reshape it to one row for each point, or use jax.vmap for a batch"
            )
        return (whole(x) if gather else x).astype(wide_dtype(x.dtype))

    def alike(self, names: tuple[str, str], x: Array, y: Array) -> tuple[Array, Array]:
        """Two matrices with the same columns, in their common dtype."""
        if x.shape[1] != y.shape[1]:
            raise self.value_error(
                f"{names[0]} has shape {x.shape} and {names[1]} has shape {y.shape}; "
                "give them the same number of columns"
            )
        dtype = wide_dtype(x.dtype, y.dtype)
        return x.astype(dtype, copy=False), y.astype(dtype, copy=False)

    def where(self, value: Any, rows: int, *, gather: bool = True) -> Array | None:
        if value is None:
            return None
        mask = self.array("where", value)
        if mask.dtype != jnp.bool_:
            raise self.type_error(f"where must be bool, got {mask.dtype}; pass a comparison")
        self.has_shape("where", mask, (rows,), "give one flag for each row")
        return whole(mask) if gather else mask

    def integer(self, name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
        self._static(name, value)
        try:
            number = None if isinstance(value, bool) else operator.index(value)
        except TypeError:
            number = None
        if number is None:
            raise self.type_error(f"{name} must be an integer, got {value!r}; pass an int")
        if not least <= number <= most:
            bound = f"at least {least}" if number < least else f"at most {most}"
            raise self.value_error(f"{name} must be {bound}, got {number}")
        return number

    def real(self, name: str, value: Any, *, positive: bool = False) -> float:
        """A finite number that is not negative."""
        self._static(name, value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            shown = f"{value!r} of type {type(value).__name__}"
            raise self.type_error(f"{name} must be a number, got {shown}; pass a float")
        if not math.isfinite(value) or value < 0 or (positive and value == 0):
            bound = "above 0" if positive else "at least 0"
            raise self.value_error(f"{name} must be finite and {bound}, got {value}")
        return float(value)

    def fits(self, name: str, number: float, dtype: DTypeLike) -> float:
        if abs(number) > float(jnp.finfo(dtype).max):
            raise self.value_error(
                f"{name} is {number}, too large for {jnp.dtype(dtype)}; pass a smaller one"
            )
        return number

    def flag(self, name: str, value: Any) -> bool:
        self._static(name, value)
        if not isinstance(value, bool | np.bool_):
            raise self.type_error(f"{name} must be True or False, got {value!r}")
        return bool(value)

    def choice(self, name: str, value: Any, choices: Collection[str | None]) -> None:
        if not isinstance(value, str | None) or value not in choices:
            listed = ", ".join(map(repr, choices))
            raise self.value_error(f"{name} must be one of {listed}, got {value!r}")

    def implementation(self, value: Any) -> None:
        self.choice("implementation", value, ("native", "xla", None))

    def function(self, name: str, value: Any) -> None:
        if not callable(value):
            raise self.type_error(
                f"{name} must be a function, got {type(value).__name__}; pass it without calling it"
            )

    def indexable(self, name: str, count: int) -> None:
        if index_dtype(count) == np.int64 and not jax.config.read("jax_enable_x64"):
            raise self.value_error(
                f"{name} has {count} entries, too many for int32 indices; set jax_enable_x64"
            )

    def countable(self, name: str, count: int) -> None:
        if count_dtype(count) == np.int64 and not jax.config.read("jax_enable_x64"):
            raise self.value_error(
                f"{name} has {count} entries, too many to count in int32; set jax_enable_x64"
            )

    def _static(self, name: str, value: Any) -> None:
        if isinstance(value, jax.core.Tracer):
            raise self.type_error(
                f"{name} must be static, got a traced value; "
                "list it in static_argnames or bind it with functools.partial"
            )


def _typed_if_empty(value: Any) -> Any:
    """An empty list would otherwise count as floats."""
    return np.zeros(0, np.int32) if isinstance(value, list | tuple) and not value else value


def can_broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(own in (1, wanted) for own, wanted in pairs)
