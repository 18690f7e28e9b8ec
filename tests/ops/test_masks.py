"""The masked ops against NumPy, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from tests.support import mask_oracles
from tests.support import random_arrays as random
from tests.support.compare import assert_as_numpy, assert_close, assert_same_bits
from tests.support.cuda_graphs import replayed

pytestmark = pytest.mark.usefixtures("device", "x64")


def check_all(rng, implementation, x, mask, size):
    fill, source = random.bits(rng, (), x.dtype), random.bits(rng, (size,), x.dtype)
    assert_as_numpy("masked_fill", implementation, x, mask, fill)
    assert_as_numpy("masked_select", implementation, x, mask, size=size, fill_value=fill)
    assert_as_numpy("masked_scatter", implementation, x, mask, source)
    assert_as_numpy("masked_prefix_sum", implementation, mask, shape=x.shape)
    assert_as_numpy("masked_count", implementation, mask, shape=x.shape)
    assert_as_numpy("flatnonzero", implementation, mask, size=size)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("seed", range(34))
def test_random_shapes_dtypes_and_broadcasts(seed, implementation):
    rng = np.random.default_rng(seed)
    x = random.bits(rng, random.shape(rng), random.DTYPES[seed % len(random.DTYPES)])
    density, dtype = (
        random.pick(rng, [0, 0.02, 0.5, 0.5, 0.9, 1]),
        random.pick(rng, ["bool"] * 6 + random.INTEGERS),
    )
    mask = random.mask(rng, random.broadcasting_to(rng, x.shape), density, dtype)
    check_all(rng, implementation, x, mask, size=rng.integers(1.2 * x.size + 3))
    assert_as_numpy(
        "masked_fill",
        implementation,
        x,
        mask,
        random.bits(rng, random.broadcasting_to(rng, x.shape), x.dtype),
    )
    axes = tuple(i for i in range(x.ndim) if rng.random() < 0.5)
    assert_as_numpy("masked_count", implementation, mask, shape=x.shape, axis=axes)


@pytest.mark.parametrize("seed", range(20))
def test_random_slices(seed, implementation):
    rng = np.random.default_rng(seed)
    x = random.bits(rng, random.shape(rng, 1), random.DTYPES[seed % len(random.DTYPES)])
    axis = int(rng.integers(-x.ndim, x.ndim))
    mask = random.mask(rng, x.shape[axis], 0.6, random.pick(rng, ["bool", *random.INTEGERS]))
    options = {
        "size": random.pick(rng, [None, rng.integers(mask.size + 3)]),
        "fill_value": random.bits(rng, (), x.dtype),
    }
    assert_as_numpy("masked_select", implementation, x, mask, axis=axis, **options)
    shape = list(x.shape)
    shape[axis] = rng.integers(mask.size + 3)
    assert_as_numpy(
        "masked_scatter", implementation, x, mask, random.bits(rng, shape, x.dtype), axis=axis
    )


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dtype", random.WIDTHS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("fraction", [0.3, 1])
def test_a_long_patchy_row_at_every_width(dtype, fraction):
    rng = np.random.default_rng(0)
    x, mask = random.bits(rng, (300_007,), dtype), random.patchy_mask(rng, 300_007)
    check_all(rng, "native", x, mask, size=int(fraction * x.size))


@pytest.mark.parametrize("size", [0, 700, 2000])
def test_a_long_sparse_row(size):
    rng = np.random.default_rng(0)
    x, mask = random.bits(rng, (100_003,), "float32"), random.mask(rng, (100_003,), 0.01)
    check_all(rng, "native", x, mask, size)


@pytest.mark.parametrize("length", [2**24 + 5, 2**25 + 77], ids=["two rounds", "four rounds"])
def test_rows_long_enough_for_the_larger_tiles(length):
    rng = np.random.default_rng(0)
    x, mask = random.bits(rng, (length,), "uint16"), random.patchy_mask(rng, length)
    check_all(rng, "native", x, mask, size=length * 3 // 4)


# Around the lengths at which rows share a tile, fill one, and need several.
@pytest.mark.parametrize("length", [1, 3, 32, 100, 4080, 4096, 8161, 8162, 8192, 8193, 40_001])
def test_many_rows_under_vmap(length):
    rng = np.random.default_rng(length)
    rows, dtype = max(20_000 // length, 33), random.WIDTHS[length % 5]
    x, fills = random.bits(rng, (rows, length), dtype), random.bits(rng, (rows,), dtype)
    mask = random.mask(rng, x.shape, rng.choice([0, 0.1, 0.5, 1], (rows, 1)))
    for name in ("masked_count", "masked_prefix_sum", "flatnonzero"):
        assert_as_numpy(name, "native", mask, mapped=(0,))
    assert_as_numpy("masked_fill", "native", x, mask, fills, mapped=(0, 0, 0))
    for size, mapped in [(length // 2, (0, 0)), (length, (None, 0)), (length + 2, (0, None))]:
        operands = [y if axis == 0 else y[3] for y, axis in zip((x, mask), mapped, strict=True)]
        assert_as_numpy(
            "masked_select", "native", *operands, size=size, fill_value=fills[0], mapped=mapped
        )
        source = random.bits(rng, (rows, size), dtype)
        assert_as_numpy("masked_scatter", "native", *operands, source, mapped=(*mapped, 0))


@pytest.mark.parametrize("mapped", [(0, 0), (0, None), (None, 0)], ids=str)
def test_slices_of_a_long_axis_under_vmap(mapped):
    rng = np.random.default_rng(0)
    x, mask = random.bits(rng, (3, 2, 20_001, 3), "float32"), random.mask(rng, (3, 20_001), 0.5)
    operands = [y if axis == 0 else y[0] for y, axis in zip((x, mask), mapped, strict=True)]
    assert_as_numpy("masked_select", "native", *operands, axis=1, mapped=mapped)
    assert_as_numpy(
        "masked_scatter", "native", *operands, x[::-1, :, :9000], axis=1, mapped=(*mapped, 0)
    )


@pytest.mark.parametrize(
    "shape",
    [(1, 100_003, 3), (3, 5000, 64), (2, 700, 2049), (9000, 4, 3), (2, 0, 3), (1, 40, 2**17)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_counts_of_columns(shape, dtype):
    rng = np.random.default_rng(0)
    mask = random.mask(rng, shape, np.linspace(1, 0, shape[2]), dtype)
    assert_as_numpy("masked_count", "native", mask, axis=1)


def test_a_broadcast_of_high_rank(implementation):
    rng = np.random.default_rng(0)
    x, mask = random.bits(rng, (2, 3) * 6, "float32"), random.mask(rng, (2, 1) * 6, 0.5)
    check_all(rng, implementation, x, mask, size=x.size)


@pytest.mark.parametrize("name", ["masked_select", "masked_scatter", "masked_fill"])
def test_a_broadcast_mask_is_not_materialised(name):
    x, mask = np.zeros((512, 1024), np.float32), np.zeros((512, 1), np.int32)
    more = {"masked_select": (), "masked_scatter": (x[0],), "masked_fill": (x[0, 0],)}[name]
    function = jax.jit(functools.partial(getattr(jo, name), implementation="native"))
    assert (
        function.lower(x, mask, *more).compile().memory_analysis().temp_size_in_bytes < x.size / 16
    )


def test_a_bool_may_hold_any_nonzero_byte():
    rng = np.random.default_rng(0)
    raw = random.mask(rng, (9001,), 0.5, "uint8")
    assert_same_bits(jo.flatnonzero(jax.device_put(raw.view(bool))), mask_oracles.flatnonzero(raw))


def test_selecting_from_a_transposed_array(implementation):
    x = np.arange(12.0).reshape(3, 4)
    select = jax.jit(lambda x: jo.masked_select(x.T, x.T % 3 > 0, implementation=implementation))
    values, count = select(x)
    assert (values[:count].tolist(), count) == (x.T[x.T % 3 > 0].tolist(), 8)


def test_the_count_shows_an_overflow(implementation):
    values, count = jo.masked_select([1, 2, 3], [1, 0, 1], size=1, implementation=implementation)
    assert (values.tolist(), count) == ([1], 2)
    assert jo.flatnonzero([1, 0, 1], size=0, implementation=implementation).count == 2


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_select_and_scatter_are_each_others_transposes(axis, implementation):
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(6, 6)), rng.random(6) < 0.7
    options = {"axis": axis, "implementation": implementation}

    def select(x):
        return jo.masked_select(x, mask, size=3, **options).values

    def scatter(source):
        return jo.masked_scatter(np.zeros_like(x), mask, source, **options)

    source = rng.normal(size=select(x).shape)
    assert_close(jax.linear_transpose(select, x)(source), scatter(source))
    assert_close(jax.linear_transpose(scatter, source)(x), select(x))
    for function, operand, other in [(select, x, "scatter"), (scatter, source, "select")]:
        gradient = jax.jit(jax.grad(lambda x, f=function: f(x).sum())).lower(operand).as_text()
        assert (f"@jaxops_masked_{other}" in gradient) == (implementation == "native")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_gradient_of_a_value_is_summed_in_float32(dtype, implementation):
    x, mask = np.ones(8192, dtype), np.arange(8192) % 2
    _, pull_back = jax.vjp(
        lambda x, value: jo.masked_fill(x, mask, value, implementation=implementation), x, x[0]
    )
    assert_same_bits(pull_back(x), ((1 - mask).astype(dtype), np.array(4096, dtype)))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 2**53 + 1),
        ("uint64", 2**64 - 1),
        ("int8", -128.0),
        ("bool", 1),
        ("float32", -0.0),
        ("float32", 10**30),
        ("float16", -np.inf),
        ("complex64", 1 - 2j),
        (jnp.bfloat16, 0.1),
        (jnp.float8_e4m3fn, 448),
    ],
)
def test_a_fill_value_is_not_rounded(dtype, value, implementation):
    x, expected = np.zeros(1, dtype), np.array([value], dtype)
    assert_same_bits(jo.masked_fill(x, True, value, implementation=implementation), expected)
    selected = jo.masked_select(x, False, fill_value=value, implementation=implementation)
    assert_same_bits(selected.values, expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 2**63),
        ("int64", -(2**63) - 1),
        ("uint64", -1),
        ("int32", 0.5),
        ("int32", np.nan),
        ("int32", np.inf),
        ("bool", 2),
        ("float16", -1e9),
        ("float32", 1j),
        ("float64", 10**400),
        ("complex64", 1e300j),
        (jnp.float8_e4m3fn, np.inf),
        (jnp.float8_e8m0fnu, 0),
        ("int8", [1, 128]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fill_value_that_does_not_fit_raises(dtype, value):
    with pytest.raises(ValueError, match=f"value is .*which {np.dtype(dtype)} cannot hold"):
        jo.masked_fill(np.zeros(2, dtype), True, value)


def test_a_traced_fill_value_takes_the_dtype_of_x():
    fill = jax.jit(jo.masked_fill)
    assert_same_bits(fill(np.zeros(1, np.uint8), True, 7), np.uint8([7]))
    assert_same_bits(fill(np.zeros(1, np.float16), True, np.float32(0.1)), np.float16([0.1]))
    assert_same_bits(fill(np.zeros(1, np.int64), True, 2**53 + 1), np.int64([2**53 + 1]))


def test_counts_are_int64_only_when_needed(implementation):
    for size, dtype in [(2**31 - 1, np.int32), (2**31, np.int64)]:
        count = jo.masked_count(True, shape=size, implementation=implementation)
        assert_same_bits(count, dtype(size))


def test_each_cuda_graph_replay_clears_the_look_back_states(device):
    if device.platform != "gpu":
        pytest.skip("CUDA graphs need a GPU")
    inputs = [
        (random.mask(np.random.default_rng(seed), (3_000_017,), density, "bool"),)
        for seed, density in enumerate([0.9, 0.01, 0.5, 0.2])
    ]
    expected = [mask_oracles.flatnonzero(*operands) for operands in inputs]
    assert_same_bits(replayed(jo.flatnonzero, inputs), expected)
