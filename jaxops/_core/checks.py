"""Argument checks, whose messages name the op, the argument, its value and the remedy."""

import contextlib
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.batches import replicated
from jaxops._core.floats import compute_dtype
from jaxops._core.integers import INT32_MAX, INT64_MAX, count_dtype, index_dtype
from jaxops._core.narrowing import (
    HostArray,
    holds_jax_arrays,
    is_too_wide,
    losslessly,
    magnitude,
    narrowed_dtype,
    on_host,
)

To32Bits = Callable[[HostArray], HostArray]
"""Converts a 64-bit host array to 32 bits, in a way that keeps the meaning of the operand."""

_ASTYPE = "convert it with astype"


class Checks:
    """The argument checks of one public function.

    Methods that take a raw ``value`` return it in canonical form. The others only validate.
    """

    def __init__(self, op: str) -> None:
        self._op = op

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"jaxops.{self._op}: {message}.")

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"jaxops.{self._op}: {message}.")

    def array(self, name: str, value: Any, to_32_bits: To32Bits | None = None) -> Array:
        """``value`` as a JAX array.

        Without x64, a 64-bit input goes through ``to_32_bits``. By default, values that do not fit
        raise an error.
        """
        if isinstance(value, tuple) and hasattr(value, "dequantize"):
            raise self.type_error(
                f"{name} must be an array, got {type(value).__name__}; pass {name}.dequantize()"
            )
        if isinstance(value, list | tuple) and holds_jax_arrays(value):
            value = [self.array(name, part, to_32_bits) for part in value]
        elif (host := on_host(value)) is not None:
            value = host
            if is_too_wide(host.dtype):
                value = to_32_bits(host) if to_32_bits else self.narrowed(name, host)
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

    def narrowed(self, name: str, x: HostArray) -> HostArray:
        """Converts ``x`` to 32 bits. Floats may be rounded, but values out of range raise."""
        dtype = narrowed_dtype(x.dtype)
        if x.dtype.kind in "iu":
            if (integers := losslessly(x, dtype)) is None:
                farthest = max(int(x.min()), int(x.max()), key=abs)
                raise self.value_error(
                    f"{name} holds {farthest}, which {dtype} cannot hold; "
                    "set jax_enable_x64, or number the values as np.unique's inverse does"
                )
            return integers
        # The CPU flags overflow and underflow, so the common case needs no separate range check.
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            return x.astype(dtype)
        self.in_float32_range(name, magnitude(np.abs(x) if x.dtype.kind == "c" else x))
        with np.errstate(under="ignore"):
            return x.astype(dtype)

    def in_float32_range(
        self, name: str, largest: float, power: int = 1, results: str = "its values"
    ) -> None:
        """Raises if the ``largest`` magnitude, to the ``power``, overflows or underflows float32.

        Smaller values may underflow, since they are negligible next to the largest.
        """
        info = np.finfo(np.float32)
        minimum, maximum = (float(limit) ** (1 / power) for limit in (info.tiny, info.max))
        if largest and not minimum <= largest <= maximum:
            raise self.value_error(
                f"{name} reaches a magnitude of {largest:.3g}, so {results} would "
                f"{'overflow' if largest > 1 else 'vanish'} in float32; "
                "set jax_enable_x64, or rescale it"
            )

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

    def exact_numbers(self, name: str, value: Any) -> Any:
        """Like ``numbers``, but returns a 64-bit NumPy array if 32 bits would change a value."""
        host = on_host(value)
        if host is None or host.dtype.kind == "c" or not is_too_wide(host.dtype):
            return self.numbers(name, value)
        narrowed = losslessly(host, narrowed_dtype(host.dtype))
        return host if narrowed is None else jnp.asarray(narrowed)

    def floats(self, name: str, value: Any) -> Array:
        x = self.movable(name, value)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise self.type_error(f"{name} must hold floats, got {x.dtype}; convert it with astype")
        return x

    def rows(self, name: str, value: Any) -> Array:
        """An array of floats with at least one axis. Rows lie along the last."""
        x = self.floats(name, value)
        self.has_axis(name, x)
        return x

    def vector(self, name: str, value: Any, length: int, like: str) -> Array | None:
        """An optional vector of floats. ``like`` names the argument that sets its length."""
        if value is None:
            return None
        x = self.floats(name, value)
        if x.shape != (length,):
            raise self.value_error(
                f"{name} must have shape {(length,)} to match {like}, got {x.shape}; "
                "reshape it, or use jax.vmap for several"
            )
        return x

    def movable(self, name: str, value: Any, to_32_bits: To32Bits | None = None) -> Array:
        """An array that a kernel can copy: any numeric or bool dtype of at least one byte."""
        x = self.array(name, value, to_32_bits)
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

    def integers(
        self, name: str, value: Any, remedy: str = _ASTYPE, to_32_bits: To32Bits | None = None
    ) -> Array:
        x = self.movable(name, _typed_if_empty(value), to_32_bits)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise self.type_error(f"{name} must have an integer dtype, got {x.dtype}; {remedy}")
        return x

    def indices(self, name: str, value: Any, remedy: str = _ASTYPE) -> Array:
        """Indices or lengths. Values beyond int32 saturate, so they stay out of bounds."""
        return self.integers(name, value, remedy, _saturated_on_host)

    def mask(self, value: Any) -> Array:
        mask = self.movable("mask", _typed_if_empty(value), _flags_on_host)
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

    def has_axis(self, name: str, x: Array) -> None:
        if not x.ndim:
            raise self.value_error(f"{name} must have an axis, got shape (); reshape it to (1,)")

    def same_slices(self, names: tuple[str, str], x: Array, like: Array, axis: int) -> None:
        """Checks that ``x`` has the shape of ``like``, except along ``axis``."""
        if x.ndim != like.ndim or any(
            x.shape[i] != like.shape[i] for i in range(x.ndim) if i != axis
        ):
            wanted = ", ".join("any" if i == axis else str(n) for i, n in enumerate(like.shape))
            raise self.value_error(
                f"{names[0]} has shape {x.shape} and {names[1]} has shape {like.shape}; "
                f"with axis={axis}, give {names[0]} the shape ({wanted})"
            )

    def broadcasts(self, name: str, x: Array, shape: tuple[int, ...], for_rows: str = "") -> None:
        """``for_rows`` is the remedy to suggest if ``x`` looks like one entry per row."""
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

    def axis(self, value: Any, shape: tuple[int, ...], array: str = "x") -> int:
        described = f"shape {shape}" + (f" of {array}" if array != "x" else "")
        if not shape:
            raise self.value_error(
                f"axis={value} needs an array with an axis, got {described}; reshape it to (1,)"
            )
        rank = len(shape)
        return self.integer(f"axis, for {described},", value, -rank, rank - 1) % rank

    def matrix(self, name: str, value: Any) -> Array:
        """A replicated 2-D array. float64 is kept, and any other dtype becomes float32."""
        x = self.numbers(name, value)
        self.is_matrix(name, x)
        return replicated(x).astype(compute_dtype(x.dtype))

    def is_matrix(self, name: str, x: Array | HostArray) -> None:
        if x.ndim != 2:
            raise self.value_error(
                f"{name} must have two dimensions, got shape {x.shape}; "
                "reshape it to one row for each point, or use jax.vmap for a batch"
            )

    def where(self, value: Any, rows: int, *, gather: bool = True) -> Array | None:
        if value is None:
            return None
        mask = self.array("where", value)
        if mask.dtype != jnp.bool_:
            raise self.type_error(f"where must be bool, got {mask.dtype}; pass a comparison")
        self.has_shape("where", mask, (rows,), "give one flag for each row")
        return replicated(mask) if gather else mask

    def integer(self, name: str, value: Any, minimum: int, maximum: int = INT32_MAX) -> int:
        self._static(name, value)
        try:
            number = None if isinstance(value, bool) else operator.index(value)
        except TypeError:
            number = None
        if number is None:
            raise self.type_error(f"{name} must be an integer, got {value!r}; pass an int")
        if not minimum <= number <= maximum:
            bound = f"at least {minimum}" if number < minimum else f"at most {maximum}"
            raise self.value_error(f"{name} must be {bound}, got {number}")
        return number

    def real(self, name: str, value: Any, *, positive: bool = False) -> float:
        """A finite, non-negative number."""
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

    def dtype(self, name: str, value: Any) -> np.dtype[Any]:
        # NumPy would read None as float64.
        if value is not None and not isinstance(value, Array):
            with contextlib.suppress(TypeError):
                return jnp.dtype(value)
        raise self.type_error(
            f"{name} must be a dtype, got {reprlib.repr(value)}; pass one of jax.numpy's"
        )

    def random_key(self, name: str, value: Any) -> Array:
        """One typed key. A raw key is wrapped."""
        dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
        if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
            return value
        if dtype == jnp.uint32 and shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return jax.random.wrap_key_data(jnp.asarray(value))
        got = repr(value) if dtype is None else f"{dtype} of shape {shape}"
        raise self.type_error(
            f"{name} must be one random key, got {got}; pass jax.random.key(seed)"
        )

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
    """Makes an empty list int32, since NumPy would make it float."""
    return np.zeros(0, np.int32) if isinstance(value, list | tuple) and not value else value


def _saturated_on_host(x: HostArray) -> HostArray:
    """Clips integers to int32. Floats pass through, for the dtype check to reject."""
    if x.dtype.kind not in "iu":
        return x
    minimum = 0 if x.dtype.kind == "u" else -INT32_MAX - 1
    return np.clip(x, minimum, INT32_MAX, out=np.empty(x.shape, np.int32), casting="unsafe")


def _flags_on_host(x: HostArray) -> HostArray:
    return x != 0 if x.dtype.kind in "iu" else x


def can_broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
