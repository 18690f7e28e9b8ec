"""In a periodic box, knn and radius_neighbors find each row once, at its nearest image."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.spatial import KDTree

import jaxops as jo
from tests.support import oracles
from tests.support.compare import assert_close, assert_exact, assert_exact_within

CELLS = {
    "fcc": [[0, 1, 1], [1, 0, 1], [1, 1, 0]],
    "bcc": [[-1, 1, 1], [1, -1, 1], [1, 1, -1]],
    "hexagonal": [[1, 0, 0], [-0.5, 0.875, 0], [0, 0, 1.625]],
    "needle": [[0.25, 0, 0], [0.125, 0.25, 0], [0.0625, 0.125, 1]],
    "rhombus": [[1, 0], [0.5, 0.875]],
    "line": [[-1.5]],
}


def check(data, box, size, equivalent=None, **options):
    """Tests both searches. The oracle gets an ``equivalent`` box, which may be less skewed."""
    every = oracles.knn(data, len(data), box=box if equivalent is None else equivalent, **options)
    assert_exact(jo.knn(data, size, box=box, **options), [x[:, :size] for x in every])
    rows = np.arange(len(every[0]))
    # These radii reach from no row to all of them, far beyond half of the box.
    radii = every[0][rows, rows % len(data)] * data.dtype.type(1 + 1e-9)
    within = (every[0] <= radii[:, None]) & (every[1] >= 0)
    lists = (
        np.where(within, x, empty)[:, :size] for x, empty in zip(every, (np.inf, -1), strict=True)
    )
    found = jo.radius_neighbors(data, radii, size=size, box=box, **options)
    assert_exact_within(found, (*lists, within.sum(axis=1)))


def skewing(rng, dims):
    """An integer matrix of determinant 1, which changes a cell's basis and keeps its lattice."""
    shears = rng.integers(-9, 10, (2, dims, dims))
    return (np.eye(dims) + np.tril(shears[0], -1)) @ (np.eye(dims) + np.triu(shears[1], 1))


def test_a_deep_tree_agrees_with_scipy(device, x64):
    box = np.array([3.0, 2, 5])
    data = np.random.default_rng(0).random((33_000, 3)) * box
    tree = KDTree(data, boxsize=box)
    distances, indices = tree.query(data, 10)
    assert_close(jo.knn(data, 10, box=box, include_self=True), (distances, indices), 1e-14)
    found = jo.radius_neighbors(data, 0.12, size=10, box=box, include_self=True)
    assert_close(found.counts, tree.query_ball_point(data, 0.12, return_length=True))
    assert_close(found.indices, np.where(distances <= 0.12, indices, -1))


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize(("dims", "dtype"), [(2, "f8"), (3, "f4"), (21, "f4")])
def test_side_lengths_with_open_axes_and_points_outside(device, x64, metric, dims, dtype):
    rng = np.random.default_rng(dims)
    data = (rng.normal(size=(200, dims)) * rng.choice([1, 30], (200, 1))).astype(dtype)
    data[5, -1], data[6, 0] = np.nan, np.inf
    box = np.where(np.arange(dims) == 1, np.inf, rng.uniform(0.5, 3, dims)).astype(dtype)
    check(data, box, 35, metric=metric, where=rng.random(200) < 0.9)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("name", CELLS)
def test_cells_in_a_strongly_skewed_basis(device, name):
    cell, rng = np.float32(CELLS[name]), np.random.default_rng(len(name))
    data = np.float32(rng.normal(size=(150, len(cell))) * 4)
    for _ in range(3):
        check(data, np.float32(skewing(rng, len(cell)) @ cell), 20, cell, queries=data[:40] + 1)


def test_random_cells(device, x64):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        cell = np.eye(3) + rng.uniform(-0.35, 0.35, (3, 3))
        check(rng.normal(size=(70, 3)), cell * rng.uniform(0.6, 1.5, (3, 1)), 9)


@pytest.mark.parametrize(
    "box", [[6, 6, 6], [[6, 0, 0], [12, 6, 0], [-6, 6, 6]]], ids=["sides", "cell"]
)
def test_a_crystal_breaks_its_ties_by_index(device, box):
    sites = np.float32(np.indices((6, 6, 6)).reshape(3, -1).T)
    check(np.concatenate([sites, sites[:50] - 12]), box, 20, [6, 6, 6], include_self=True)


def test_a_huge_side_acts_as_an_open_axis(device):
    data = np.random.default_rng(0).standard_normal((300, 3), np.float32)
    for box in ([1, 2, 1e30], np.diag([1, 2, 1e30])):
        check(data, np.float32(box), 8, [1, 2, np.inf])


def test_a_million_copies_do_not_compare_all_pairs(device):
    found = jo.knn(np.zeros((1_000_000, 2), "f"), 2, box=[1, 1])
    assert np.asarray(found.indices)[[0, 1, -1]].tolist() == [[1, 2], [0, 2], [0, 1]]


def test_the_reference_reduces_a_skewed_cell(device, x64):
    rng, cell = np.random.default_rng(0), np.float64(CELLS["fcc"])
    data, box = rng.normal(size=(60, 3)), skewing(rng, 3) @ cell
    assert_exact(jo.knn(data, 59, box=box, implementation="xla"), oracles.knn(data, 59, box=cell))


@pytest.mark.parametrize(
    "boxes",
    [
        [[2, 2], [0, 2], [2, -1], [np.nan, 2]],
        [[[2, 0], [0, 2]], [[1, 2], [2, 4]], [[2, 0], [0, 0]], [[np.inf, 0], [0, 2]]],
    ],
    ids=["sides", "cell"],
)
def test_invalid_traced_boxes_show_in_the_result(device, implementation, boxes):
    data = np.float32([[0.25, 0], [1.75, 0]])

    def search(x, box):
        found = jo.radius_neighbors(x, 1, size=2, box=box, implementation=implementation)
        return jnp.where(found.indices >= 0, found.distances, 0).sum(), found

    gradient = jax.vmap(jax.grad(search, (0, 1), has_aux=True), (None, 0))
    gradients, found = jax.jit(gradient)(data, np.float32(boxes))
    assert_close(found.distances[0], np.float32([[0.5, np.inf]] * 2), 1e-6)
    assert np.isnan(found.distances[1:]).all()
    assert (found.indices[1:] == -1).all()
    assert found.counts.tolist() == [[1, 1], *[[-1, -1]] * 3]
    assert all(x[0].any() and not x[1:].any() for x in gradients)


@pytest.mark.parametrize("kind", ["open", "skewed"])
def test_derivatives_in_the_box(device, x64, kind):
    rng = np.random.default_rng(1)
    cell = np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3))
    data, box = (
        rng.normal(size=(12, 3)),
        skewing(rng, 3) @ cell if kind == "skewed" else cell[0, :1],
    )

    def distances(x, box):
        box = box if kind == "skewed" else jnp.concatenate([box, jnp.array([np.inf]), 2 * box])
        return jo.knn(x, 11, box=box).distances

    check_grads(jax.jit(distances), (data, box), order=1, eps=1e-10, atol=1e-3, rtol=1e-3)


def test_gradients_of_a_box_around_64_bit_rows(device):
    seconds = np.array([[1.0], [59]]) + 1.8e9

    def gap(period):
        return jo.knn(seconds - 1.8e9 + 1e-9, 1, box=period).distances[0, 0]

    assert jo.knn(seconds, 1, box=[60]).distances.tolist() == [[2], [2]]
    assert_close(jax.value_and_grad(gap)(jnp.array([60.0])), (2.0, np.ones(1)), 1e-6)
