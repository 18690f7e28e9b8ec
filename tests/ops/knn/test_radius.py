"""radius_neighbors in open space lists and counts what brute force in float64 does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxops as jo
from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_exact_within

TREE_METRICS = ("euclidean", "sqeuclidean", "manhattan", "chebyshev")


def check(data, radius, size, **options):
    found = jo.radius_neighbors(data, radius, size=size, **options)
    options.pop("implementation", None)
    assert_exact_within(found, oracles.radius_neighbors(data, radius, size=size, **options))
    return found


def radii_that_overflow_some_lists(data, size, **options):
    """Each is midway between two distances, so that no last bit decides a count."""
    nearest = oracles.knn(data, 2 * size + 1, **options)[0]
    rows = np.arange(len(nearest))
    slots = rows % (2 * size)
    return np.nan_to_num(nearest[rows, slots] / 2 + nearest[rows, slots + 1] / 2, posinf=1)


def targets(data, **options):
    lowered = jax.jit(lambda x: jo.radius_neighbors(x, 1.0, size=4, **options)).lower(data)
    names = "radius_search", "knn", "radius_count"
    return [name for name in names if f"custom_call @jaxops_{name}(" in lowered.as_text()]


def test_the_shapes_choose_the_method(device):
    cloud, by_knn = np.zeros((5000, 3), "f"), ["knn", "radius_count"]
    assert all(targets(cloud, metric=metric) == ["radius_search"] for metric in TREE_METRICS)
    assert targets(cloud, metric="cosine") == targets(cloud, queries=cloud[:1]) == by_knn
    assert targets(np.zeros((5000, 9), "f")) == by_knn


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dims", [3, 19])
def test_every_kind_of_data(device, dims):
    for kind in hard_data.ALL:
        data = hard_data.make(kind, 360, dims)
        # Each radius is one of the query's distances, so rows lie exactly on the boundary.
        radii = oracles.knn(data, 90)[0][np.arange(360), np.arange(360) % 90]
        check(data, radii, 40)


@pytest.mark.parametrize(
    ("metric", "p"), [("euclidean", 2), ("manhattan", 1), ("chebyshev", np.inf)]
)
def test_a_deep_tree_agrees_with_scipy(device, x64, metric, p):
    data = np.random.default_rng(0).random((33_000, 2))
    found = jo.radius_neighbors(data, 0.01, size=40, metric=metric, include_self=True)
    expected = KDTree(data).query_ball_point(data, 0.01, p=p, return_sorted=True)
    assert found.counts.tolist() == list(map(len, expected))
    rows = np.sort(found.indices, axis=1)
    np.testing.assert_array_equal(rows[rows >= 0], np.concatenate(expected))


@pytest.mark.parametrize("metric", [*oracles.METRICS, *oracles.OTHER_METRICS])
def test_every_metric(device, metric):
    rng = np.random.default_rng(1)
    is_discrete = metric in ("hamming", "jaccard", "haversine")
    data = np.float32(
        hard_data.tied(rng, metric, 150, 21, 3) if is_discrete else rng.random((150, 21))
    )
    data[7, 0], data[9], where = np.inf, 0, rng.random(150) < 0.9
    for options in ({"include_self": True, "where": where}, {"queries": data[:40:2] * 2}):
        radii = radii_that_overflow_some_lists(data, 6, metric=metric, **options)
        assert check(data, radii, 6, metric=metric, **options).counts.max() > 6


@pytest.mark.parametrize("include_self", [False, True])
def test_precomputed_distances_and_a_function(device, include_self):
    data = np.float32(np.random.default_rng(2).integers(9, size=(50, 3)))
    data[3, 0] = np.inf
    options = {"include_self": include_self, "where": np.arange(50) % 7 > 0}
    check(
        np.float32(oracles.distances(data, data, "dot")), -40.5, 9, metric="precomputed", **options
    )
    found = jo.radius_neighbors(data, -40.5, size=9, metric=lambda q, x: -q @ x, **options)
    assert_exact_within(
        found, oracles.radius_neighbors(data, -40.5, size=9, metric="dot", **options)
    )


@pytest.mark.parametrize("dims", [2, 12])
def test_a_padded_batch_with_its_own_radii(device, implementation, dims):
    rng = np.random.default_rng(dims)
    data = np.float32(rng.integers(4, size=(5, 70, dims)))
    masks = np.arange(70) < np.array([70, 33, 2, 1, 0])[:, None]
    radii = np.float32([(dims + 0.5) ** 0.5, np.inf, -0.0, np.nan, 1])[:, None].repeat(70, axis=1)
    radii[0, :9] = -1
    data[~masks] = np.nan

    def search(function, x, radius, where):
        return function(x, radius, size=8, where=where, include_self=True)

    ours = functools.partial(jo.radius_neighbors, implementation=implementation)
    found = jax.vmap(functools.partial(search, ours))(data, radii, masks)
    expected = map(functools.partial(search, oracles.radius_neighbors), data, radii, masks)
    assert_close(found, [*map(np.stack, zip(*expected, strict=True))], 1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "haversine"])
def test_single_queries_under_vmap(device, metric):
    data = np.random.default_rng(3).random((1100, 2), np.float32)

    def search(query):
        return jo.radius_neighbors(data, 0.05, size=3, queries=query[None], metric=metric)

    found = jax.tree.map(lambda x: x[:, 0], jax.vmap(search)(data[:90]))
    expected = oracles.radius_neighbors(data, 0.05, size=3, queries=data[:90], metric=metric)
    assert_exact_within(found, expected)


@pytest.mark.parametrize("size", [0, 1, 700, 11_000])
def test_lists_of_any_size(device, size):
    data = np.random.default_rng(size).random((10_500, 3), np.float32)
    check(data, np.linspace(0, 2, 32), size, queries=data[:32])


@pytest.mark.parametrize(
    ("shape", "size"), [((0, 3), 2), ((3, 0), 1), ((1, 3), 1), ((3, 20), 0), ((3, 20), 5)]
)
def test_degenerate_shapes(device, implementation, shape, size):
    data, options = np.ones(shape, "f"), {"implementation": implementation}
    check(data, 1, size, include_self=True, **options)
    check(data, 1, size, queries=np.ones((2, shape[1]), "f"), **options)


def test_64_bit_rows_and_radii_keep_their_precision(device):
    seconds = np.array([[0.0], [50], [3], [52]]) + 1.7e9
    assert jo.radius_neighbors(seconds, 3, size=2).counts.tolist() == [1, 1, 1, 1]
    assert jo.radius_neighbors(seconds, 3 - 1e-12, size=2).counts.tolist() == [0, 1, 0, 1]
    counts = jax.vmap(lambda r: jo.radius_neighbors(seconds, r, size=2).counts)(np.array([1, 49.0]))
    assert counts.tolist() == [[0, 0, 0, 0], [1, 2, 3, 2]]


@pytest.mark.parametrize("dims", [1, 9])
def test_empty_slots_and_padded_rows_keep_gradients_finite(device, dims):
    data = np.float32([[0], [1], [5], [np.nan]]) * np.eye(1, dims, dtype="f")

    def energy(x, stiffness, replaces):
        distances, indices, _ = jo.radius_neighbors(x, 2.0, size=3)
        if replaces:
            distances = jnp.where(indices >= 0, distances, 2.0)
        return jnp.where(indices >= 0, stiffness * (2 - distances) ** 2, 0).sum()

    forces, by_stiffness = jax.grad(energy, (0, 1))(data, 3.0, True)
    assert_close((forces[:, 0], by_stiffness), (np.float32([12, -12, 0, 0]), 2.0), 1e-6)
    assert_close(jax.grad(energy)(data, 3.0, False), forces, 1e-6)
