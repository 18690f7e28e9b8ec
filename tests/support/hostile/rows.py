"""RMSNorm, SwiGLU, RoPE and linear, forward and backward, and quantize.

The bound is that of transformer_checks.py. Extreme values add two things to it, since the ops
compute in float32: a factor may underflow before the others magnify it, and one may overflow.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import transformer_oracles as oracles
from tests.support.compare import assert_same_bits
from tests.support.hostile.draws import double
from tests.support.hostile.problems import Problem, assert_near, kernels_or_default
from tests.support.transformer_checks import ARITHMETIC_ERROR, FLOATS, FP8

ELEMENTS = 150_000


class Intermediates(NamedTuple):
    """How the intermediate values of one result affect its error bound."""

    gain: np.ndarray | float = 1
    """By how much a number that was flushed to zero would have been magnified."""
    peak: np.ndarray | float = 0
    """The largest intermediate value, if it exceeds the result's terms."""
    drift: np.ndarray | float = 0
    """The error of a long sum that a few terms dominate, in units of the last place."""


def _dtypes(draw, count):
    first = draw.dtype([*FLOATS * 4, *["float64"] * 8, FP8])
    return [first, *(draw.dtype(FLOATS) if draw.chance(0.2) else first for _ in range(count - 1))]


def _floats(draw, shape, dtype, probability=0.2):
    return lambda _: draw.floats(shape, dtype, probability)


def _at_least_one(*factors):
    return math.prod(np.fmax(abs(double(x)), 1) for x in factors)


def _problem(
    draw, name, operands, cotangents, intermediates, options, constants=(), rounded_to=None
):
    """`intermediates` maps the operands and cotangents to an Intermediates for each result."""
    differentiated = [each for each in operands if each not in constants]

    def both_passes(**arguments):
        given = tuple(arguments.pop(each) for each in cotangents)

        def forward(*arrays):
            return tuple(
                jax.tree.leaves(
                    getattr(jo, name)(**arguments | dict(zip(differentiated, arrays, strict=True)))
                )
            )

        results, pull_back = jax.vjp(forward, *(arguments[each] for each in differentiated))
        return [*results, *pull_back(given)]

    def make_check(**arrays):
        given = [arrays[each] for each in cotangents]
        inputs = {each: arrays[each] for each in operands}
        exact = getattr(oracles, name)(**inputs, cotangents=given, **options)
        labels = [*(each[2:] for each in cotangents), *(f"d_{each}" for each in differentiated)]
        dtypes = [x.dtype for x in (*given, *(arrays[each] for each in differentiated))]
        compute = np.float64 if dtypes[0] == np.float64 else np.float32
        bounds = [
            _bound(x, intermediate, dtype, compute, rounded_to if label.startswith("d_") else None)
            for x, intermediate, dtype, label in zip(
                exact, intermediates(**arrays), dtypes, labels, strict=False
            )
        ]

        # A matmul keeps the sign of an infinity, if its dtype has one.
        is_signed = name == "linear" and dtypes[0] != FP8

        def check(results, _):
            assert [x.dtype for x in results] == dtypes
            for label, result, bound in zip(labels, results, bounds, strict=True):
                assert_near(label, result, *bound, same_infinity=is_signed and label == "out")

        return check

    return Problem(both_passes, operands | cotangents, options, make_check)


def _bound(exact, intermediate, dtype, compute, rounded_to):
    """The value, the error allowed, and where an intermediate value overflows."""
    result, compute = jnp.finfo(dtype), jnp.finfo(compute)
    allowed = float(result.eps) / 2 * abs(exact.value) + float(result.smallest_subnormal) / 2
    allowed += float(compute.eps) * (ARITHMETIC_ERROR * exact.size + intermediate.drift)
    allowed += float(compute.tiny) * intermediate.gain
    if dtype != np.float64:
        allowed += float(np.finfo(np.float32).tiny)
    peak = np.fmax(np.where(np.isfinite(exact.value), exact.size, 0), intermediate.peak)
    exempt = peak > float(compute.max) * (1 - 2.0**-20)
    if rounded_to:
        rounded = jnp.finfo(rounded_to)
        allowed += float(rounded.eps) * exact.size + float(rounded.smallest_subnormal)
        exempt |= peak > float(rounded.max) * (1 - float(rounded.eps))
    return exact.value, allowed, exempt


def _for_dtypes(draw, problem, *dtypes):
    covered = FLOATS if draw.on_gpu else [*FLOATS, "float64"]
    has_kernels = all(dtype.name in covered for dtype in dtypes)
    return problem._replace(implementations=kernels_or_default(has_kernels))


def _finite(x):
    return abs(np.nan_to_num(double(x), posinf=0, neginf=0))


def _norm(draw, name):
    *leading, width = draw.extents(
        draw.budget(ELEMENTS), *[math.inf] * draw.pick([0, 1, 1, 1, 2]), 70_000
    )
    shape, (dtype, of_sum, of_weight) = (*leading, width), _dtypes(draw, 3)
    operands, cotangents = (
        {"x": _floats(draw, shape, dtype)},
        {"d_out": _floats(draw, shape, dtype, 0.1)},
    )
    eps, rounded_to = draw.pick([1e-6, 1e-6, 1e-5, 0.0, 1e-50, 0.25]), None
    if name == "add_rms_norm":
        operands["residual"] = _floats(draw, shape, of_sum)
        cotangents["d_sum"] = _floats(draw, shape, of_sum, 0.1)
        # The gradient of the sum has the sum's dtype.
        rounded_to = (
            of_sum if of_sum != dtype and (of_sum != "float32" or dtype == "float64") else None
        )
    operands |= draw.some(0.8, weight=_floats(draw, (width,), of_weight, 0.1))

    def intermediates(x, d_out, residual=None, weight=1, d_sum=None):
        total = double(x) if residual is None else oracles.add_rms_norm(x, residual)[1].value
        peak = _finite(total).max(-1, keepdims=True, initial=math.sqrt(eps))
        inverse = _at_least_one(math.sqrt(width) / peak)
        max_cotangent = _at_least_one(
            (_finite(d_out) * _finite(weight)).max(-1, keepdims=True, initial=0)
        )
        rows = tuple(range(len(leading)))
        normed = Intermediates(math.sqrt(width) * _at_least_one(weight))
        d_x = Intermediates(4 * width * inverse * max_cotangent, width * inverse * max_cotangent)
        d_weight = Intermediates(math.sqrt(width) * _at_least_one(d_out).sum(rows))
        return (
            [normed, d_x, d_weight]
            if residual is None
            else [normed, Intermediates(), d_x, d_x, d_weight]
        )

    problem = _problem(
        draw, name, operands, cotangents, intermediates, {"eps": eps}, rounded_to=rounded_to
    )
    return _for_dtypes(draw, problem, dtype)


def rms_norm(draw):
    return _norm(draw, "rms_norm")


def add_rms_norm(draw):
    return _norm(draw, "add_rms_norm")


def swiglu(draw):
    shape, (dtype, of_up) = draw.shape(ELEMENTS), _dtypes(draw, 2)

    def gate(_):
        if draw.chance(0.5):
            return draw.with_special_values(draw.normal(shape, dtype, draw.pick([4, 50])))
        return draw.floats(shape, dtype)

    def intermediates(gate, up, d_out):
        factors = 2 * _at_least_one(_finite(gate), _finite(up), _finite(d_out))
        return [Intermediates(2 * _at_least_one(gate, up)), *[Intermediates(factors, factors)] * 2]

    operands = {"gate": gate, "up": _floats(draw, shape, of_up)}
    cotangents = {"d_out": _floats(draw, shape, dtype, 0.1)}
    return _for_dtypes(
        draw, _problem(draw, "swiglu", operands, cotangents, intermediates, {}), dtype
    )


def rope(draw):
    limits = [*[8] * draw.pick([0, 1, 1, 2]), math.inf, 70, draw.pick([130, 130, 2600])]
    *tokens, heads, pairs = draw.extents(draw.budget(ELEMENTS) // 2, *limits)
    (dtype,), is_given = _dtypes(draw, 1), draw.chance(0.4)
    shape = (*tokens, heads, 2 * pairs + is_given * draw.pick([0, 0, 1, 8, 2 * pairs]))
    positions_shape = (*(draw.pick([1, n, n]) for n in tokens[:-1]), tokens[-1])[
        draw.between(0, len(tokens) - 1) :
    ]
    float_dtype = draw.dtype(["float32", "float32", "float64"]) if draw.chance(0.3) else None
    integer = draw.integer_dtype()

    def positions(_):
        if float_dtype:
            return draw.with_special_values(
                draw.normal(positions_shape, float_dtype, draw.pick([1, 1e3, 1e6]))
            )
        return draw.integers(positions_shape, integer, 0, draw.pick([10, 5000, 10**6]))

    def frequencies(_):
        return draw.with_special_values(np.float32(1e-4 ** draw.rng.random(pairs)), 0.1)

    def intermediates(x, positions, d_out, frequencies=1):
        angles = _finite(positions)[..., None, None] * _finite(frequencies).max(initial=0)
        return [Intermediates(4, angles)] * 2

    operands = {"x": _floats(draw, shape, dtype), "positions": positions}
    operands |= {"frequencies": frequencies} if is_given else {}
    options = {"interleaved": draw.chance(0.5), "base": draw.pick([1e4, 5e5, 1.0])}
    cotangents, constants = {"d_out": _floats(draw, shape, dtype)}, ("positions", "frequencies")
    problem = _problem(draw, "rope", operands, cotangents, intermediates, options, constants)
    return _for_dtypes(draw, problem, dtype)


def _matmul_intermediates(draw, left, right, shape, added=0):
    left, right, depth = _finite(left), _finite(right), left.shape[1]
    peak = left @ right + _finite(added)
    # Each addition rounds the sum so far, and tensor cores round every 16th toward zero.
    steps = math.sqrt(depth) + draw.on_gpu * depth / 16
    drift = steps * np.fmin(np.sqrt(left**2 @ right**2 + _finite(added) ** 2), peak)
    gain = depth + 1 + left.sum(1)[:, None] + right.sum(0)
    return Intermediates(*(x.reshape(shape) for x in (gain, peak, drift)))


def linear(draw):
    rows = draw.extent(draw.pick([17, 17, 300]))
    columns, depth = draw.extents(draw.budget(2 * ELEMENTS) // (1 + rows // 32), 20_000, 20_000)
    leading = draw.pick([(rows,), (rows,), (1, rows), (2, rows // 2), ()])
    rows, (dtype, of_weight, of_bias) = math.prod(leading), _dtypes(draw, 3)
    operands = {
        "x": _floats(draw, (*leading, depth), dtype, 0.15),
        "weight": _floats(draw, (columns, depth), of_weight, 0.15),
        **draw.some(0.5, bias=_floats(draw, (columns,), of_bias)),
    }

    def intermediates(x, weight, d_out, bias=0):
        flat, d_flat = x.reshape(rows, depth), d_out.reshape(rows, columns)
        return [
            _matmul_intermediates(draw, flat, weight.T, d_out.shape, bias),
            _matmul_intermediates(draw, d_flat, weight, x.shape),
            _matmul_intermediates(draw, d_flat.T, flat, weight.shape),
            _matmul_intermediates(draw, np.ones((1, rows)), d_flat, (columns,)),
        ]

    cotangents = {"d_out": _floats(draw, (*leading, columns), dtype, 0.1)}
    problem = _for_dtypes(
        draw, _problem(draw, "linear", operands, cotangents, intermediates, {}), dtype
    )
    # The default joins the kernel to XLA's gradients.
    return problem._replace(implementations=tuple(dict.fromkeys([*problem.implementations, None])))


def quantize(draw):
    *leading, groups, size = draw.extents(
        draw.budget(ELEMENTS), *[math.inf] * draw.pick([0, 1, 1, 2]), draw.pick([1, 64]), 300_000
    )
    (source,), dtype = _dtypes(draw, 1), draw.pick(["int8", "int4", "float8_e4m3fn"])
    options = {"dtype": dtype, "group_size": size if size and groups != 1 else None}

    def make_check(x):
        expected = oracles.quantize(x, **options)
        return lambda results, _: assert_same_bits(results, expected)

    operands = {"x": _floats(draw, (*leading, groups * size), source, 0.4)}
    return Problem(jo.quantize, operands, options, make_check)
