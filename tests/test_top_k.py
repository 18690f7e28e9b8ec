import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from tests import oracles

FLOATS = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def check(x, k, implementation="native", **options):
    values, indices = jo.top_k(x, k, implementation=implementation, **options)
    expected_values, expected_indices = oracles.top_k(x, k, **options)
    assert (values.dtype, indices.dtype) == (x.dtype, np.int32)
    np.testing.assert_array_equal(indices, expected_indices)
    values = np.asarray(values)
    if x.dtype.kind not in "iu":
        values, expected_values = values.astype(np.float64), expected_values.astype(np.float64)
    np.testing.assert_array_equal(values, expected_values)
    zeros = expected_values == 0
    np.testing.assert_array_equal(np.signbit(values[zeros]), np.signbit(expected_values[zeros]))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("largest", [True, False])
def test_every_dtype_with_its_extremes(device, implementation, x64, dtype, largest):
    rng = np.random.default_rng(0)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, (3, 700), dtype, endpoint=True)
        extremes = np.array([limits.min, limits.max, 0], dtype)
    else:
        x = rng.normal(size=(3, 700)).astype(dtype)
        biggest = float(jnp.finfo(dtype).max)
        extremes = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, biggest, -biggest]).astype(dtype)
    x[:, rng.permutation(700)[: 3 * len(extremes)]] = np.tile(extremes, 3)
    for k in (30, 700):
        check(x, k, implementation, largest=largest)


def test_a_negative_nan_is_greatest_too(device, implementation):
    check(np.float32([1, -np.nan, np.inf, np.nan, -np.inf]), 3, implementation)


@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [
        (1, 1, 1),
        (5000, 7, 3),
        (70, 513, 32),
        (70, 4097, 33),
        (9, 20_001, 100),
        (1, 1_000_003, 15),  # Many runs, and two rounds of merges.
        (3, 200_003, 2048),  # The largest k that a warp buffers.
        (3, 2048, 2048),
        (3, 70_001, 2049),
        (2, 70_001, 70_001),
        (2100, 4100, 2100),  # More rows than the scratch sorts at once.
    ],
)
def test_shapes_on_each_side_of_the_kernels_limits(device, rows, length, k):
    rng = np.random.default_rng(length)
    check(rng.integers(length, size=(rows, length)).astype(np.float32), k)


@pytest.mark.parametrize("k", [1, 15, 1500, 2500])
def test_sorted_and_constant_rows(device, k):
    ramp = np.arange(30_000, dtype=np.float32)
    check(np.stack([ramp, -ramp, 0 * ramp, ramp // 1000, ramp * np.nan]), k)


def test_a_row_whose_samples_make_bad_pivots(device):
    # With k = 32 the GPU's first cut has 128 entries, and looks for its pivot in every fourth.
    x = np.random.default_rng(0).random(500, np.float32)
    x[:120:4] += 1
    x[120:128:4] -= 1
    check(x, 32)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_axes_and_ties(device, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(1, 6000), *rng.integers(1, 5, rng.integers(3))])
    axis = int(rng.integers(-len(shape), len(shape)))
    x = rng.integers(rng.choice([3, 10**6]), size=shape).astype(rng.choice(["i4", "f4"]))
    k = int(shape[axis] ** rng.random())
    check(x, k, axis=axis, largest=bool(rng.integers(2)))


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((4, 0), 0), ((4, 5), 0)])
def test_empty(device, implementation, shape, k):
    check(np.zeros(shape, np.float32), k, implementation)


def test_indices_widen_only_where_they_must(x64):
    def indices(length):
        x = jax.ShapeDtypeStruct((length,), jnp.uint8)
        return jax.eval_shape(lambda x: jo.top_k(x, 1), x).indices.dtype

    assert (indices(2**31), indices(2**31 + 1)) == (np.int32, np.int64)


def test_a_row_longer_than_32_bits_can_count(device, x64):
    if device.platform != "gpu":
        pytest.skip("too large for a CPU test")
    places = np.array([2**32 + 5, 3, 2**31 + 7])
    x = jax.jit(lambda: jnp.zeros(2**32 + 9, jnp.uint8).at[places].set(np.uint8([9, 8, 7])))()
    np.testing.assert_array_equal(jo.top_k(x, 4).indices, [*places, 0])
