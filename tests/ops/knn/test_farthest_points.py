"""farthest_points chooses the rows that a greedy loop in float64 does, by every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from tests.support import hard_data, oracles
from tests.support.compare import assert_close
from tests.support.searching import sample

both_methods = pytest.mark.parametrize("method", ["tree", "scan"])


@pytest.mark.each_instruction_set
@both_methods
@pytest.mark.parametrize(("dims", "dtype"), [(2, "f4"), (3, "f4"), (3, "f8"), (7, "f4")])
def test_every_kind_of_data(device, x64, method, dims, dtype):
    for kind in hard_data.ALL:
        data = hard_data.make(kind, 1200, dims, dtype)
        expected = oracles.farthest_points(data, 150, 7)
        assert_close(sample(data, 150, 7, None, method), expected)


@both_methods
@pytest.mark.parametrize("rows", [1, 33, 1025, 33_000])
def test_trees_of_each_depth_under_vmap(device, method, rows):
    rng = np.random.default_rng(rows)
    data = np.float32(rng.integers(-20, 20, (3, rows, 3)) / 10)
    starts, masks = rng.integers(rows, size=3), rng.random((3, rows)) < [[1], [0.5], [0.001]]
    found = jax.vmap(lambda x, i, where: sample(x, 70, i, where, method))(data, starts, masks)
    expected = map(oracles.farthest_points, data, [70] * 3, starts, masks)
    assert_close(found, np.stack([*expected]))


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dims", [8, 9, 67])
def test_wide_rows(device, dims):
    data = np.random.default_rng(dims).standard_normal((9001, dims), np.float32)
    data[5, -1] = np.inf
    assert_close(jo.farthest_points(data, 40), oracles.farthest_points(data, 40))


@pytest.mark.each_instruction_set
@pytest.mark.parametrize(("dims", "dtype"), [(12, "f4"), (203, "f4"), (64, "f8")])
def test_every_kind_of_wide_data(device, x64, dims, dtype):
    for kind in hard_data.ALL:
        data = hard_data.make(kind, 320, dims).astype(dtype)
        assert_close(jo.farthest_points(data, 120, start=7), oracles.farthest_points(data, 120, 7))


@pytest.mark.parametrize(("dims", "axis"), [(10, 0), (70, 0), (70, None)])
def test_wide_rows_run_out_under_vmap(device, dims, axis):
    rng = np.random.default_rng(0)
    data, masks = np.float32(rng.integers(2, size=(3, 90, dims))), rng.random((3, 90)) < 0.6
    data = data if axis == 0 else data[[0, 0, 0]]
    choose = jax.vmap(lambda x, where: jo.farthest_points(x, 90, where=where), (axis, 0))
    found = choose(data if axis == 0 else data[0], masks)
    assert_close(found, np.stack([*map(oracles.farthest_points, data, [90] * 3, [0] * 3, masks)]))


@pytest.mark.parametrize(
    ("rows", "dims"), [(1, 1), (70, 2), (1200, 7), (4096, 3), (4097, 8), (9001, 3), (32_768, 2)]
)
def test_clouds_that_stay_in_registers(device, rows, dims):
    if device.platform != "gpu" or (rows > 4096 and device.compute_capability != "9.0"):
        with pytest.raises(
            (ValueError, jax.errors.JaxRuntimeError), match="do not fit this device's registers"
        ):
            sample(np.zeros((rows, dims), "f"), 1, method="resident").block_until_ready()
        return
    rng = np.random.default_rng(rows)
    data = np.stack(
        [hard_data.make(kind, rows + -rows % 40, dims)[:rows] for kind in hard_data.ALL]
    )
    starts, masks = rng.integers(rows, size=len(data)), rng.random(data.shape[:2]) < 0.9
    masks[0, 20:] = False
    found = jax.vmap(lambda x, i, where: sample(x, 80, i, where, "resident"))(data, starts, masks)
    expected = map(oracles.farthest_points, data, [80] * len(data), starts, masks)
    assert_close(found, np.stack([*expected]))


def test_the_methods_differ_in_their_scratch():
    def scratch(method):
        program = jax.jit(lambda x: sample(x, 9, method=method))
        return (
            program.lower(np.zeros((10_000, 3), "f")).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch("tree") > 2 * scratch("scan")


@both_methods
def test_copies_are_each_chosen_once(device, method):
    found = sample(np.float32(np.arange(1100) % 2)[:, None], 1103, 4, None, method)
    assert found.tolist() == [4, 1, 0, 2, 3, *range(5, 1100), -1, -1, -1]


def test_the_start(device, implementation):
    data = np.float32([[np.nan], [0], [9], [5], [7]])
    where = np.arange(5) != 4

    def choose(start):
        return jo.farthest_points(data, 4, start=start, where=where, implementation=implementation)

    from_first, nothing = [1, 2, 3, -1], [-1] * 4
    found = jax.jit(jax.vmap(choose))(np.int32([3, 0, 4, 5, -1]))
    assert found.tolist() == [[3, 1, 2, -1], from_first, from_first, nothing, nothing]


@pytest.mark.parametrize(
    ("shape", "count", "expected"),
    [((0, 3), 2, [-1, -1]), ((2, 0), 3, [0, 1, -1]), ((2, 3), 0, [])],
)
def test_empty_inputs(device, implementation, shape, count, expected):
    found = jo.farthest_points(np.zeros(shape, "f"), count, implementation=implementation)
    assert found.tolist() == expected


@pytest.mark.parametrize("offset", [1.7e9, 2**60])
def test_large_values_keep_their_precision(device, offset):
    times = np.array([[0], [50], [3], [52]]) + offset
    assert jo.farthest_points(times, 4).tolist() == [0, 3, 2, 1]


def test_integer_rows_and_64_bit_starts_under_vmap(device):
    def choose(start):
        return jo.farthest_points(np.int32([[0], [1], [5]]), 2, start=start)

    assert jax.vmap(choose)(np.int64([1, 2])).tolist() == [[1, 2], [2, 0]]


def test_gradients_reach_the_chosen_rows(device):
    gradient = jax.grad(lambda x: x[jo.farthest_points(x, 2)].sum())(jnp.array([[0.0], [1], [3]]))
    assert gradient.ravel().tolist() == [1, 0, 1]
