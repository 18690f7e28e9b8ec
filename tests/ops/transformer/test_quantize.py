"""``quantize`` and ``Quantized``. Every implementation must give the bits of NumPy's float32."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops as jo
from tests.support import transformer_oracles as oracles
from tests.support.compare import assert_close, assert_same_bits
from tests.support.meshes import both_axis_types, collectives, two_by_two
from tests.support.transformer_checks import FLOATS, normal

LARGEST = {"int8": 127, "int4": 7, "float8_e4m3fn": 448}
each_dtype = pytest.mark.parametrize("dtype", LARGEST)


def checked(x, dtype, implementation, group_size=None):
    options = {"group_size": group_size, "implementation": implementation}
    found = jax.jit(functools.partial(jo.quantize, dtype=dtype, **options))(x)
    assert_same_bits(found, oracles.quantize(x, dtype, group_size))
    return found


@each_dtype
def test_the_error_is_at_most_half_a_step(dtype, device, implementation):
    x = normal((5, 3, 96), "float32") * np.float32(10.0 ** np.arange(-30, 40, 15))[:, None, None]
    found = checked(x, dtype, implementation, 32)
    peaks = abs(np.float64(x)).reshape(5, 3, 3, 32).max(-1)
    np.testing.assert_allclose(found.scales, peaks / LARGEST[dtype], rtol=2**-24)
    steps = np.repeat(peaks / LARGEST[dtype], 32, -1)
    if dtype == "float8_e4m3fn":
        steps = np.maximum(steps * 2**-9, abs(x) / 8)
    assert (abs(np.float64(found.dequantize()) - x) <= steps * 0.5001).all()


@pytest.mark.optimized
@pytest.mark.each_instruction_set
@each_dtype
def test_every_half_precision_number_and_every_tie(dtype, device, implementation):
    patterns = np.arange(2**16, dtype=np.uint16)
    for source in ("float16", "bfloat16"):
        checked(patterns.view(jnp.dtype(source)).reshape(256, 256).T, dtype, implementation, 4)
        checked(patterns.view(jnp.dtype(source)), dtype, implementation, 512)
    # The scale is 1, so these are the midpoints between values, and their neighbours.
    codes = np.unique(np.float32(np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn)))
    codes = codes if dtype == "float8_e4m3fn" else np.arange(LARGEST[dtype] + 1, dtype="f")
    ties = (codes[1:] + codes[:-1]) / 2
    x = np.concatenate([codes, ties, *(np.nextafter(ties, np.float32(y)) for y in (0, 999))])
    assert checked(np.concatenate([x, -x] * 4), dtype, implementation).scales == 1


@pytest.mark.optimized
@each_dtype
def test_scales_are_correctly_rounded_at_every_magnitude(dtype, device, implementation):
    bits = np.random.default_rng(0).integers(2**32, size=(50_000, 1), dtype=np.uint32)
    peaks = (bits % 0x7F800000).view(np.float32)
    checked(peaks * np.float32([1, 0.37, -0.011, 0.5]), dtype, implementation)


@each_dtype
def test_extreme_groups(dtype, device, implementation):
    huge = np.finfo(np.float32).max
    x = np.float32([[0, -0.0, 1e-39, -1e-45, huge, -huge, np.nan, 1, 2, -np.inf, 0, -3]])
    (restored,) = np.asarray(checked(x, dtype, implementation, 2).dequantize())
    np.testing.assert_allclose(restored, [0] * 4 + [huge, -huge] + [np.nan] * 4 + [0, -3], 2e-7)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [
        ((3, 1, 8, 128), None),
        ((301, 7), None),
        ((9, 24), 1),
        ((67, 303), 101),
        ((131, 4096), 32),
        ((70, 4095), None),
        ((5, 70_000), None),
        ((2, 270_001), None),
    ],
)
def test_sizes(shape, group_size, device):
    pairs = list(itertools.product(FLOATS, ["int8", "float8_e4m3fn"]))
    # The CPU kernel widens first, so the dtype of x does not choose its path.
    for source, dtype in pairs if device.platform == "gpu" else pairs[::5]:
        checked(normal(shape, source), dtype, "native", group_size)


@pytest.mark.parametrize("source", ["float64", "float8_e5m2"])
def test_other_floats_go_through_float32(source, device, x64):
    checked(normal((3, 40), source), "int8", "native")


@pytest.mark.parametrize(("shape", "group_size"), [((0, 8), 4), ((3, 0), None), ((3, 0), 4)])
def test_empty_arrays(shape, group_size, device, implementation):
    found = checked(np.zeros(shape, np.float32), "int4", implementation, group_size)
    assert found.dequantize().shape == shape


def test_dequantize_rounds_once_and_has_a_gradient(device):
    values, scales = np.int8([[1, -2, 3, 127]]), np.float32([[0.3, 1.7]])
    exact = values * np.repeat(scales, 2, -1)
    assert_same_bits(jo.Quantized(values, scales).dequantize("bfloat16"), exact.astype("bfloat16"))
    gradient = jax.grad(lambda scales: jo.Quantized(values, scales).dequantize().sum())(scales)
    assert_close(gradient, np.float32([[-1, 130]]))


def test_the_straight_through_estimator(device):
    def rounded(x):
        constant = lax.stop_gradient(x)
        return x - constant + jo.quantize(constant, jnp.int4).dequantize()

    x = np.float32([7, 2.2, -0.6])
    assert_close(jax.jvp(rounded, [x], [x]), [np.float32([7, 2, -1]), x])


@both_axis_types
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, ("a", "b")), P("a", None, "b")], ids=str)
def test_leading_axes_stay_sharded(spec, axis_type, implementation):
    def function(x):
        found = jo.quantize(x, jnp.int4, group_size=8, implementation=implementation)
        return found, found.dequantize()

    x = normal((4, 8, 16), "bfloat16")
    with jax.set_mesh(two_by_two(axis_type)):
        placed = jax.device_put(x, spec)
        compiled = jax.jit(function).lower(placed).compile()
        found, restored = compiled(placed)
    values, scales = oracles.quantize(x, "int4", 8)
    assert_same_bits((found, restored), (values, scales, np.float32(values) * scales.repeat(8, -1)))
    if len(spec) == 2:
        assert not collectives(compiled)
        assert all(y.sharding.is_equivalent_to(placed.sharding, 3) for y in (*found, restored))
