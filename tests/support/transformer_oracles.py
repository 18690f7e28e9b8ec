"""The transformer ops and their gradients, in NumPy float64.

Each oracle takes the op's arguments and returns its results. With `cotangents`, one for each
result, the gradients follow, one for each floating operand that is present.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Exact(NamedTuple):
    """An exact `value`, and the `size` that its rounding errors are relative to.

    `size` is the same expression with the absolute value of each term, so that nothing cancels.
    """

    value: np.ndarray
    size: np.ndarray


def _double(x):
    return np.asarray(x).astype(np.float64)


def _sum_to(shape, terms, sizes=None):
    """Sums over the axes along which an array of this shape was broadcast."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(padded) if n != terms.shape[i])
    sizes = abs(terms) if sizes is None else sizes
    return Exact(terms.sum(axes).reshape(shape), sizes.sum(axes).reshape(shape))


def _mean(x):
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def rms_norm(x, weight=None, *, eps=1e-6, cotangents=None):
    x, factors = _double(x), 1 if weight is None else _double(weight)
    peak = abs(x).max(-1, keepdims=True, initial=np.sqrt(eps))
    peak = np.minimum(peak, np.finfo(np.float64).max)
    root = peak * np.sqrt(_mean((x / peak) ** 2) + eps / peak / peak)
    unit = x / root
    results = [Exact(unit * factors, abs(unit * factors))]
    if cotangents is None:
        return results
    d_out = _double(cotangents[0])
    d_unit = d_out * factors
    d_x = Exact(
        (d_unit - unit * _mean(d_unit * unit)) / root,
        (abs(d_unit) + abs(unit) * _mean(abs(d_unit * unit))) / root,
    )
    return [*results, d_x, *([] if weight is None else [_sum_to(weight.shape, d_out * unit)])]


def add_rms_norm(x, residual, weight=None, *, eps=1e-6, cotangents=None):
    """Normalizes the sum after rounding it to the dtype in which it is returned."""
    compute = np.float64 if np.float64 in (x.dtype, residual.dtype) else np.float32
    total = x.astype(compute) + residual.astype(compute)
    if compute == np.float64 and residual.dtype.itemsize < 4:
        # On a CPU, JAX's astype rounds to float32 on the way, and so differs from NumPy's at ties.
        total = np.asarray(jnp.asarray(total).astype(residual.dtype))
    total = _double(total.astype(residual.dtype))
    normed, *gradients = rms_norm(total, weight, eps=eps, cotangents=cotangents)
    results = [normed, Exact(total, np.zeros_like(total))]
    if cotangents is None:
        return results
    (through_norm, *d_weight), direct = gradients, _double(cotangents[1])
    d_total = Exact(through_norm.value + direct, through_norm.size + abs(direct))
    return [*results, d_total, d_total, *d_weight]


def swiglu(gate, up, *, cotangents=None):
    gate, up = _double(gate), _double(up)
    sigmoid, complement = (np.exp(-np.logaddexp(0, z)) for z in (-gate, gate))
    # An exponential magnifies the rounding of its argument.
    size = sigmoid * (1 + abs(gate) * complement / 8)
    results = [Exact(gate * sigmoid * up, size * abs(gate * up))]
    if cotangents is None:
        return results
    d_out = _double(cotangents[0])
    d_silu = sigmoid * (1 + gate * complement)
    return [
        *results,
        Exact(d_silu * up * d_out, size * (1 + abs(gate)) * abs(up * d_out)),
        Exact(gate * sigmoid * d_out, size * abs(gate * d_out)),
    ]


def rope(x, positions, frequencies=None, *, base=10000.0, interleaved=False, cotangents=None):
    """Treats each pair as a complex number, so that a rotation is a multiplication."""
    dims, is_given = x.shape[-1], frequencies is not None
    exponents = np.arange(dims // 2, dtype=np.longdouble) * 2 / max(dims, 1)
    frequency = _double(frequencies) if is_given else 1 / base**exponents
    position, pairs = _double(positions)[..., None, None], np.arange(len(frequency))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    # For float64 input, a float64 angle would be no more accurate than the op under test.
    angles = position * frequency.astype(np.longdouble if x.dtype == np.float64 else np.float64)
    rotation, frequency = np.exp(1j * angles).astype(complex), _double(frequency)
    # An angle has about 48 bits, and for float64 all 53.
    growth = 1 + abs(position * frequency) * (1 / 8 if x.dtype == np.float64 else 2.0**-24)

    def as_complex(y):
        return _double(y[..., real]) + 1j * _double(y[..., imaginary])

    def rotate(y, by):
        value, size, rotated = _double(y), np.zeros(y.shape), as_complex(y) * by
        value[..., real], value[..., imaginary] = rotated.real, rotated.imag
        size[..., real] = size[..., imaginary] = abs(rotated) * growth
        return Exact(value, size)

    results = [rotate(x, rotation)]
    if cotangents is None:
        return results
    results.append(rotate(cotangents[0], rotation.conj()))
    along = 1j * as_complex(x) * rotation * as_complex(cotangents[0]).conj()
    d_angle, size = along.real, abs(along) * growth
    if positions.dtype.kind not in "iu":
        d_position = _sum_to(position.shape, d_angle * frequency, size * abs(frequency))
        results.append(Exact(*(part.reshape(positions.shape) for part in d_position)))
    if is_given:
        results.append(_sum_to(frequency.shape, d_angle * position, size * abs(position)))
    return results


def _matmul(left, right, added=0):
    return Exact(left @ right + added, abs(left) @ abs(right) + abs(added))


def linear(x, weight, bias=None, *, cotangents=None):
    x, weight = _double(x), _double(weight)
    results = [_matmul(x, weight.T, 0 if bias is None else _double(bias))]
    if cotangents is None:
        return results
    d_out, count = _double(cotangents[0]), int(np.prod(x.shape[:-1]))
    d_weight = _matmul(d_out.reshape(count, len(weight)).T, x.reshape(count, x.shape[-1]))
    d_bias = [] if bias is None else [_sum_to(bias.shape, d_out)]
    return [*results, _matmul(d_out, weight), d_weight, *d_bias]


def quantize(x, dtype, group_size=None):
    """The values and scales, bit for bit. Unlike the other oracles, it computes in float32."""
    dtype, x = jnp.dtype(dtype), np.asarray(x)
    largest = np.float32({"int8": 127, "int4": 7, "float8_e4m3fn": 448}[dtype.name])
    size = group_size or x.shape[-1]
    with np.errstate(all="ignore"):
        groups = np.float32(x).reshape(*x.shape[:-1], x.shape[-1] // size if size else 1, size)
        peaks = abs(groups).max(-1, keepdims=True, initial=0)
        is_finite = np.isfinite(peaks)
        peaks = np.minimum(peaks, np.nextafter(np.finfo(np.float32).max, np.float32(0)))
        scales = np.maximum(peaks / largest, np.float32(2**-116))
        scaled = np.where(is_finite, groups * (1 / scales), 0)
    values = (scaled if largest == 448 else np.rint(scaled)).astype(dtype)
    return values.reshape(x.shape), np.where(is_finite, scales, np.float32("nan"))[..., 0]
