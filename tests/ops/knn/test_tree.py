"""The k-d tree against brute force in float64, and how many leaves it opens."""

import jax
import numpy as np
import pytest

from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import TREE_SEARCHED
from tests.support import hard_data, oracles
from tests.support.compare import assert_exact, assert_same_bits
from tests.support.hard_data import make, normal
from tests.support.searching import search

METRICS = [name for name in oracles.METRICS if Metric[name.upper()].traits.tree]


def collinear(rng, rows, dims):
    return normal(rng, rows, 1) @ normal(rng, 1, dims)


def planar(rng, rows, dims):
    return normal(rng, rows, 2) @ normal(rng, 2, dims)


def grid(rng, rows, dims):
    side = int(rows ** (1 / dims)) + 1
    return np.stack(np.unravel_index(np.arange(rows), (side,) * dims), axis=1)


def on_a_floor(rng, rows, dims):
    """Most rows tie in the widest dimension."""
    x = normal(rng, rows, dims)
    x[:, 0] *= 5 * (rng.random(rows) < 0.1)
    return x


def all_equal(rng, rows, dims):
    return np.ones((rows, dims))


def leaves_opened(candidates):
    """Fails unless a tree answered every query."""
    leaves = TREE_SEARCHED - np.asarray(candidates)
    assert leaves.min() >= 0
    return leaves


def check(data, k, **options):
    neighbors, candidates = search(data, k, **options)
    assert_exact(neighbors, oracles.knn(data, k, **options))
    return leaves_opened(candidates)


def check_sample(data, k, queries=None, samples=8):
    """As `check`, for searches too large for the oracle to check every query."""
    neighbors, candidates = search(data, k, queries)
    query_rows = data if queries is None else queries
    for i in np.linspace(0, len(query_rows) - 1, samples).astype(int):
        where = (np.arange(len(data)) != i) | (queries is not None)
        expected = oracles.knn(data, k, np.asarray(query_rows[i : i + 1]), where=where)
        assert_exact(jax.tree.map(lambda y, i=i: y[i : i + 1], neighbors), expected)
    return leaves_opened(candidates)


def check_batch(clouds, k, metric):
    """Checks a sample of the rows, which must have no duplicates."""
    neighbors, candidates = jax.vmap(lambda x: search(x, k, None, metric, True, scans_ties=True))(
        clouds
    )
    leaves_opened(candidates)
    for i, x in enumerate(clouds):
        sampled = jax.tree.map(lambda y, i=i: y[i, ::199], neighbors)
        assert_exact(sampled, oracles.knn(x, k, x[::199], metric))


@pytest.mark.parametrize("kind", [*hard_data.ALL, grid, all_equal])
@pytest.mark.parametrize("metric", METRICS)
def test_hard_data(device, kind, metric):
    check(make(kind, 520, 3), 15, metric=metric)


@pytest.mark.parametrize("kind", [*hard_data.ALL, collinear, planar, grid, on_a_floor, all_equal])
def test_no_data_makes_the_search_quadratic(device, kind):
    leaves = check_sample(make(kind, 40_000, 3), 15, samples=4)
    assert leaves.mean() < 10
    assert leaves.max() < 300  # Of 1,250.


@pytest.mark.parametrize("scale", [1e-160, 1, 1e100, 5e153])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_float64_whose_squares_underflow_or_overflow(device, x64, scale, metric):
    # Small integers times a power of two: any order of summing gives the same bits.
    data = np.round(8 * make(normal, 600, 3, np.float64)) * 2.0 ** int(np.log2(scale) - 3)
    check(data, 10, metric=metric)


def test_float64_keeps_detail_that_float32_lacks(device, x64):
    data = make(normal, 40_000, 2, np.float64) + 1e11 * (np.arange(40_000) % 3)[:, None]
    assert check_sample(data, 15).mean() < 8


def test_distances_that_overflow_leave_empty_slots(device):
    data = np.random.default_rng(0).uniform(-3e38, 3e38, (300, 3)).astype(np.float32)
    check(data, 200)


@pytest.mark.parametrize("dims", range(1, 10))
def test_any_number_of_dimensions(device, dims):
    # In more dimensions the tree is chosen only for a metric that has no products.
    metric = "euclidean" if dims <= (8 if device.platform == "gpu" else 6) else "manhattan"
    check_batch(make(normal, 4 * 5001, dims).reshape(4, -1, dims), 3, metric)


@pytest.mark.parametrize(("dims", "metric"), [(4, "sqeuclidean"), (5, "manhattan"), (6, "cosine")])
def test_float64_in_more_dimensions(device, x64, dims, metric):
    check_batch(make(normal, 4 * 5001, dims, np.float64).reshape(4, -1, dims), 3, metric)


@pytest.mark.parametrize("rows", [12, 31, 32, 33, 65, 1023, 1024, 1025, 2049])
def test_full_and_ragged_leaves_and_nodes(device, rows):
    check(make(normal, rows, 2), 15, queries=make(normal, 300, 2))


@pytest.mark.parametrize("k", [12, 31, 32, 33, 64, 100])
def test_any_k(device, k):
    check(make(hard_data.lattice, 1000, 4), k, queries=make(normal, 300, 4))


@pytest.mark.parametrize("k", [333, 1024])
def test_hundreds_of_neighbours(device, k):
    check_sample(make(grid, 20_000, 3), k, make(normal, 400, 3).round() + 3)


def test_far_queries_tie_by_index_and_stay_cheap(device):
    data = make(hard_data.sorted_line, 40_000, 3)
    queries = make(normal, 4000, 3) * np.geomspace(1, 1e30, 4000, dtype="f4")[:, None]
    assert check_sample(data, 15, queries, samples=31).max() < 150


@pytest.mark.parametrize("metric", METRICS)
def test_queries_that_are_zero_or_not_finite(device, metric):
    queries = make(hard_data.with_bad_rows, 300, 3)
    queries[::7] = 0
    check(make(hard_data.with_zero_rows, 1100, 3), 15, queries=queries, metric=metric)


@pytest.mark.parametrize("k", [15, 900])
def test_zero_rows_tie_at_1_under_cosine(device, k):
    data, queries = make(normal, 1500, 2), make(normal, 300, 2)
    data[5::300] = queries[::10] = 0
    neighbors, candidates = search(data, k, queries, "cosine")
    assert_exact(neighbors, oracles.knn(data, k, queries, "cosine"))
    assert leaves_opened(candidates)[::10].max() < 30 or k == 900


@pytest.mark.parametrize("fraction", [0, 0.004, 0.5])
def test_where(device, fraction):
    data, where = make(normal, 1100, 3), np.random.default_rng(0).random(1100) < fraction
    assert not check(data, 15, where=where)[~where].any()
    check(data, 15, where=where, queries=make(normal, 300, 3))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [1, 6])
def test_self_comes_first_even_among_duplicates(device, metric, k):
    data = make(hard_data.with_bad_rows, 600, 3)
    data[300:] = data[:300]
    check(data, k, metric=metric, include_self=True, where=np.arange(600) % 9 > 0)


@pytest.mark.parametrize("kind", [normal, hard_data.lattice, hard_data.with_bad_rows])
def test_few_queries_search_several_smaller_trees(device, kind):
    data, queries = make(kind, 1_000_001, 1), make(normal, 1200, 1)
    leaves = check_sample(data, 2, queries, samples=3)
    # One tree would answer nearly all from one leaf. With ties, later trees have nothing better.
    assert leaves.mean() > 1.5 or kind is hard_data.lattice


@pytest.mark.parametrize("rows", [20, 100, 1100])
@pytest.mark.parametrize("mapped", [(0, None, None), (0, 0, 0), (None, None, 0), (0, None, 0)])
def test_batches(device, rows, mapped):
    batch = 3
    data = make(hard_data.duplicated, batch * rows, 3).reshape(batch, rows, 3)
    queries = make(normal, batch * 200, 3).reshape(batch, 200, 3)
    where = np.random.default_rng(0).random((batch, rows)) < 0.8
    operands = [
        x if axis == 0 else x[0] for x, axis in zip((data, queries, where), mapped, strict=True)
    ]
    neighbors, candidates = jax.vmap(lambda x, q, w: search(x, 15, q, where=w), mapped)(*operands)
    leaves_opened(candidates)
    for i in range(batch):
        x, q, w = (y[i] if axis == 0 else y for y, axis in zip(operands, mapped, strict=True))
        assert_exact(jax.tree.map(lambda y, i=i: y[i], neighbors), oracles.knn(x, 15, q, where=w))


def test_the_traversal_is_deterministic(device):
    data = make(hard_data.duplicated, 40_000, 3)
    assert_same_bits(search(data, 15), search(data, 15))


@pytest.mark.parametrize(("dtype", "k"), [("float32", 10_240), ("float64", 5120)])
def test_the_largest_k(device, x64, dtype, k):
    data = make(normal, 2_500_000 if device.platform == "gpu" else 600_000, 2, dtype)
    check_sample(data, k, data[: 4000 if device.platform == "gpu" else 300] / 2, samples=2)


@pytest.mark.huge
def test_outputs_beyond_32_bits_of_offset(device):
    if device.platform != "gpu" or device.memory_stats()["bytes_limit"] < 50e9:
        pytest.skip("needs a GPU with 50 GB")
    assert check_sample(make(normal, 30_000_000, 3), 101, samples=2).mean() < 30
