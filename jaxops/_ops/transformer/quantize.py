"""Symmetric quantization, with a scale for each group of elements along the last axis."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.batches import call_sharded, call_sharded_many, spec_of
from jaxops._core.checks import Checks
from jaxops._core.floats import compute_dtype, converted
from jaxops._core.native import CONSTANTS
from jaxops._core.primitive import Implementation
from jaxops._ops.transformer.row_op import RowOp

_LARGEST_VALUES = {"int8": 127, "int4": 7, "float8_e4m3fn": 448}
_MIN_SCALE: float = CONSTANTS["transformer"]["min_quantized_scale"]
_MAX_PEAK: float = CONSTANTS["transformer"]["max_quantized_peak"]
_MANTISSA_BITS = 23


class Quantized(NamedTuple):
    """An array in a narrow dtype, and the scales that restore it. ``quantize`` returns one.

    Attributes:
        values: int8, int4 or float8_e4m3fn, of shape (..., D).
        scales: float32, of shape (..., groups). Each multiplies ``D // groups`` adjacent values.
    """

    values: Array
    scales: Array

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The values times their scales, computed in float32 or float64 and rounded once."""
        check = Checks("Quantized.dequantize")
        dtype = check.dtype("dtype", dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise check.type_error(f"dtype must be floating, got {dtype}; pass jnp.float32")
        values, scales = check.array("values", self.values), check.rows("scales", self.scales)
        check.has_axis("values", values)
        *leading, width = values.shape
        groups = scales.shape[-1]
        size = width // max(groups, 1)
        if scales.shape != (*leading, groups) or groups * size != width:
            raise check.value_error(
                f"values of shape {values.shape} cannot have scales of shape {scales.shape}; "
                f"give them the same leading axes, and a number of groups that divides {width}"
            )
        compute = compute_dtype(dtype, scales.dtype)

        def run(values: Array, scales: Array) -> Array:
            grouped = values.astype(compute).reshape(*leading, groups, size)
            products = grouped * jnp.expand_dims(scales.astype(compute), -1)
            return converted(products.reshape(values.shape), dtype)

        return call_sharded(spec_of(values), run, values, scales)


def quantize(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    group_size: int | None = None,
    implementation: Implementation = None,
) -> Quantized:
    """Rounds ``x`` to a narrow dtype, with a scale for each group of elements of the last axis.

    A group's largest magnitude becomes 127, 7 or 448. A group that holds NaN or an infinity gets
    the scale NaN. Every device and implementation gives the same bits. There is no derivative.

    Args:
        x: floats of shape (..., D). They are rounded to float32 first.
        dtype: int8, int4 or float8_e4m3fn.
        group_size: static, and a divisor of D. By default a row is one group.
    """
    check = Checks("quantize")
    check.implementation(implementation)
    x, dtype = check.rows("x", x), check.dtype("dtype", dtype)
    if dtype.name not in _LARGEST_VALUES:
        raise check.type_error(
            f"dtype must be int8, int4 or float8_e4m3fn, got {dtype}; "
            "for a dtype that needs no scales, use astype"
        )
    width = x.shape[-1]
    groups = 1
    if group_size is not None:
        groups, rest = divmod(width, check.integer("group_size", group_size, 1))
        if rest:
            raise check.value_error(
                f"group_size must divide the last axis of x, {width}, got {group_size}; "
                "choose a divisor, or pad x with zeros"
            )

    def run(x: Array) -> list[Array]:
        values, scales = _quantize(
            x if x.dtype.itemsize == 2 else x.astype(jnp.float32),
            groups=groups,
            largest=_LARGEST_VALUES[dtype.name],
            batch_rank=x.ndim - 1,
            implementation=implementation,
        )
        # How XLA packs int4 is its own affair, so the op gives those values as int8.
        return [values.astype(dtype), scales]

    return Quantized(*call_sharded_many([spec_of(x), (*spec_of(x)[:-1], None)], run, x))


def _stored_dtype(largest: int) -> DTypeLike:
    return jnp.float8_e4m3fn if largest == _LARGEST_VALUES["float8_e4m3fn"] else jnp.int8


def _results(x: Any, *, groups: int, largest: int) -> list[ShapeDtypeStruct]:
    values = ShapeDtypeStruct(x.shape, _stored_dtype(largest))
    return [values, ShapeDtypeStruct((groups,), jnp.float32)]


def _reference(x: Array, *, groups: int, largest: int) -> list[Array]:
    grouped = x.astype(jnp.float32).reshape(groups, len(x) // max(groups, 1))
    # As integers, NaN is above infinity, whatever a backend's maximum does with it.
    peaks = _float(jnp.max(_bits(grouped) & 0x7FFFFFFF, -1, keepdims=True, initial=0))
    is_finite = jnp.isfinite(peaks)
    peaks = jnp.clip(jnp.where(is_finite, peaks, 0), largest * _MIN_SCALE, _MAX_PEAK)
    scales = _divide(peaks, jnp.full_like(peaks, largest))
    scaled = jnp.where(is_finite, grouped * _divide(jnp.ones_like(scales), scales), 0)
    dtype = _stored_dtype(largest)
    rounded = jnp.round(scaled) if dtype == jnp.int8 else _round_to_float8(scaled)
    return [rounded.astype(dtype).reshape(x.shape), jnp.where(is_finite, scales, jnp.nan)[:, 0]]


def _round_to_float8(x: Array) -> Array:
    """Rounds once. A cast may pass through float16, and so round twice."""
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3)
    return jnp.where(jnp.abs(x) < 2.0**-6, jnp.round(x * 2.0**9) * 2.0**-9, normal)


def _divide(a: Array, b: Array) -> Array:
    """The correctly rounded quotient, where all three are positive, normal float32 numbers.

    XLA's own is approximate on a GPU, and wherever it multiplies by a constant's reciprocal.
    """
    (a_exponent, top), (b_exponent, bottom) = _split(a), _split(b)
    doubles = (top < bottom).astype(jnp.int32)
    top <<= doubles
    guess = (top.astype(a.dtype) / bottom.astype(a.dtype) * 2.0**_MANTISSA_BITS).astype(jnp.int32)
    # Both terms wrap around, but their difference is small.
    remainder = (top << _MANTISSA_BITS) - guess * bottom
    mantissa = guess + (2 * remainder + bottom) // (2 * bottom)
    return _float(((a_exponent - b_exponent - doubles + 126) << _MANTISSA_BITS) + mantissa)


def _split(x: Array) -> tuple[Array, Array]:
    """The biased exponent, and the mantissa with its leading 1."""
    one = 1 << _MANTISSA_BITS
    return _bits(x) >> _MANTISSA_BITS, _bits(x) & (one - 1) | one


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _xla_is_faster(platform: str, x: Any, *, batch_rank: int, groups: int, **_: Any) -> bool:
    """A GPU block takes a whole group, so a few long ones would leave most of the GPU idle."""
    count = math.prod(x.shape[:batch_rank]) * groups
    return platform == "cuda" and count < 32 and x.size > count * 2**17


_quantize = RowOp("quantize", results=_results, reference=_reference, xla_is_faster=_xla_is_faster)
