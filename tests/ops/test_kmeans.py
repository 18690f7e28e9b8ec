"""kmeans against NumPy in float64, and against scikit-learn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxops as jo
from tests.support.compare import assert_close, assert_same_bits

KEY = jax.random.key(0)


def assert_consistent(result, x, weights=None, takes_part=None):
    """The labels are those of the nearest centers, and the inertia is theirs."""
    centers, labels, inertia = jax.device_get(result)
    weights = np.ones(len(x)) if weights is None else weights
    takes_part = np.isfinite(x).all(1) if takes_part is None else takes_part
    squares = cdist(x[takes_part], centers, "sqeuclidean")
    np.testing.assert_array_equal(labels[takes_part], squares.argmin(1))
    assert (labels[~takes_part] == -1).all()
    with np.errstate(over="ignore"):
        expected = inertia.dtype.type(squares.min(1) @ weights[takes_part])
    np.testing.assert_allclose(inertia, expected, rtol=1e-6, atol=2e-38)


def sizes(result):
    labels = np.asarray(result.labels)
    return np.bincount(labels[labels >= 0], minlength=len(result.centers))


def blobs(rng, counts, dims, spread=100):
    truth = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    means = spread * rng.normal(size=(len(counts), dims))
    return np.float32(means[truth] + rng.normal(size=(len(truth), dims))), truth


def with_outliers(rng, x):
    x[rng.choice(len(x), 9)] *= 10.0 ** np.arange(1, 18, 2)[:, None]
    return x


def with_holes(rng, x):
    x[rng.choice(len(x), 30), rng.choice(x.shape[1], 30)] = np.tile([np.nan, np.inf, -np.inf], 10)
    return x


HARD_DATA = {
    "normal": lambda rng, x: x,
    "far from the origin": lambda rng, x: x + 1e4,
    "tight clusters": lambda rng, x: x[rng.choice(5, len(x))] + 1e-4 * x,
    "ties": lambda rng, x: np.round(3 * x),
    "outliers": with_outliers,
    "every scale": lambda rng, x: x * np.exp(5 * rng.normal(size=(len(x), 1))),
    "one long column": lambda rng, x: x * np.where(np.arange(x.shape[1]), 1, 1e4),
    "tiny": lambda rng, x: 1e-30 * x,
    "huge": lambda rng, x: 1e30 * x,
    "not finite": with_holes,
}


@functools.partial(jax.jit, static_argnames=["k", "max_iter", "tol", "implementation"])
def fit(x, k, key=KEY, init=None, **options):
    return jo.kmeans(x, k, key, init="k-means++" if init is None else init, **options)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize(("rows", "dims", "k"), [(3001, 3, 300), (1500, 37, 129), (700, 200, 5)])
def test_labels_are_exact_and_no_cluster_is_empty(any_gpu, rows, dims, k):
    for seed, make in enumerate(HARD_DATA.values()):
        rng = np.random.default_rng(seed)
        x = np.float32(make(rng, rng.normal(size=(rows, dims))))
        result = fit(x, k, max_iter=12, tol=0)
        assert_consistent(result, x)
        assert sizes(result).all(), list(HARD_DATA)[seed]


def test_millions_of_rows_and_many_that_the_products_cannot_settle(device):
    rng = np.random.default_rng(0)
    x, _ = blobs(rng, [7000] * 2, 2, spread=1e5)
    assert_consistent(fit(x, 500, init=x[:500], max_iter=1), x)
    x, truth = blobs(rng, [1_500_000, 700_001], 1)
    centers = np.sort(fit(x, 2).centers, axis=0)
    assert_close(centers, np.sort([np.float64(x[truth == i]).mean(0) for i in (0, 1)], 0), 1e-7)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_next_to_the_boundary_between_two_centers(any_gpu, x64, dtype):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(400, 70)).astype(dtype)
    first = rng.choice(400, 4000)
    second = np.argsort(cdist(centers, centers))[first, 1]
    shares = 0.5 + rng.choice([-1, 1], (4000, 1)) * 10 ** rng.uniform(-7, -2, (4000, 1))
    x = np.concatenate([centers, shares * centers[first] + (1 - shares) * centers[second]])
    result = fit(x.astype(dtype), 400, init=centers, max_iter=0)
    assert_same_bits(result.centers, centers)
    assert_consistent(result, x.astype(dtype))


@pytest.mark.parametrize(("max_iter", "tol"), [(2, 0), (300, 0), (300, 3e-3)])
def test_it_takes_the_steps_of_scikit_learn(device, x64, implementation, max_iter, tol):
    cluster = pytest.importorskip("sklearn.cluster")
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(5000, 4)) + 1e6, rng.uniform(0.5, 2, 5000)
    options = {"init": x[:20], "max_iter": max_iter, "tol": tol}
    peer = cluster.KMeans(20, **options).fit(x, sample_weight=weights)
    assert peer.n_iter_ > 30 or tol or max_iter < 30, "a GPU must need more than one call"
    result = jo.kmeans(x, 20, KEY, weights=weights, implementation=implementation, **options)
    np.testing.assert_array_equal(result.labels, peer.labels_)
    np.testing.assert_allclose(result.centers, peer.cluster_centers_, rtol=0, atol=1e-8)
    np.testing.assert_allclose(result.inertia, peer.inertia_, rtol=1e-9)


def test_the_seeding_finds_separate_clusters_of_any_size(device, implementation):
    counts = np.geomspace(2, 2000 if implementation == "native" else 20, 60).astype(int)
    x, truth = blobs(np.random.default_rng(0), counts, 10, spread=3000)
    for seed in range(3):
        result = fit(x, 60, jax.random.key(seed), implementation=implementation)
        assert len(set(zip(truth, np.asarray(result.labels), strict=True))) == 60
        np.testing.assert_array_equal(np.sort(sizes(result)), counts)


@pytest.mark.parametrize("k", [10, 200])
def test_the_seeds_are_as_good_as_those_of_scikit_learn(device, k):
    cluster, datasets = (pytest.importorskip(f"sklearn.{x}") for x in ("cluster", "datasets"))
    x, seeds = np.float32(datasets.load_digits().data), range(16 if k < 100 else 3)
    ours = [fit(x, k, jax.random.key(seed), max_iter=0).inertia for seed in seeds]
    peer = [cluster.kmeans_plusplus(x, k, random_state=seed)[0] for seed in seeds]
    assert len(set(map(float, ours))) == len(seeds)
    assert np.mean(ours) < 1.02 * np.mean([cdist(x, c, "sqeuclidean").min(1).sum() for c in peer])


@pytest.mark.parametrize("max_iter", [0, 1, 300])
def test_a_bad_start_leaves_no_cluster_empty(device, implementation, max_iter):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32).repeat(3, axis=0)
    for value in (0, 1e20, np.nan):
        init = np.full((40, 3), value, np.float32)
        result = fit(x, 40, init=init, max_iter=max_iter, implementation=implementation)
        assert (sizes(result) == 3).all()
        assert_consistent(result, x)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_masks_weights_and_duplicates(device, implementation, init):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(300, 5)))
    weights, where = np.float32(rng.uniform(size=300)), np.arange(300) < 250
    x[:10], weights[:13], x[250:] = 1e6, [0] * 10 + [-1, np.nan, np.inf], -1e6
    run = jax.jit(functools.partial(jo.kmeans, k=6, init=init, implementation=implementation))
    result = run(x, key=KEY, where=where, weights=weights)
    assert_consistent(result, x, weights, where & (weights >= 0) & (weights < np.inf))
    assert np.abs(result.centers).max() < 5

    everything = {"key": KEY, "where": np.ones(300, bool), "weights": np.ones(300, np.float32)}
    for distinct in (1, 4, 6):
        result = run(x[20 + np.arange(300) % distinct], **everything)
        assert np.count_nonzero(sizes(result)) == distinct
        assert result.inertia == 0
        assert np.isfinite(result.centers).all()
    centers, labels, inertia = run(x, **everything | {"where": np.zeros(300, bool)})
    assert np.isnan(centers).all()
    assert (labels == -1).all()
    assert inertia == 0


@pytest.mark.parametrize(("rows", "dims", "k"), [(0, 3, 2), (5, 0, 2), (1, 1, 1), (3, 2, 7)])
def test_small_and_empty_inputs(device, rows, dims, k):
    x = np.random.default_rng(0).normal(size=(rows, dims)).astype(np.float32)
    centers, labels, inertia = fit(x, k)
    assert (centers.shape, labels.shape, inertia) == ((k, dims), (rows,), 0)
    np.testing.assert_array_equal(centers[labels], x)


def test_problems_of_a_batch_end_on_their_own(device):
    rng = np.random.default_rng(0)
    batch = np.float32([blobs(rng, [300] * 9, 2, spread)[0] for spread in (1000, 0, 3)])
    function = jax.jit(lambda x: jo.kmeans(x, 9, KEY, init=x[:9], tol=0))
    looped = jax.tree.map(lambda *parts: np.stack(parts), *map(function, batch))
    assert_same_bits(jax.vmap(function)(batch), looped)


def test_64_bit_rows_keep_their_precision_without_x64(device):
    seconds = 1_700_000_000 + np.array([[0], [50], [3], [52]])
    for x in (seconds, seconds + 0.0):
        for call in (jax.jit(lambda x=x: jo.kmeans(x, 2, KEY)), lambda x=x: jo.kmeans(x, 2, KEY)):
            centers, labels, inertia = call()
            assert (centers.dtype, inertia) == (np.float32, 6.5)
            assert labels[0] == labels[2] != labels[1] == labels[3]


def test_the_gradient_of_the_inertia(device):
    x = with_holes(rng := np.random.default_rng(0), blobs(rng, [100] * 3, 4)[0])
    centers, labels, _ = fit(x, 3)
    gradient = jax.jit(jax.grad(lambda x, w: fit(x, 3, weights=w).inertia, (0, 1)))
    offsets = np.where(labels[:, None] < 0, 0, x - np.asarray(centers)[labels])
    assert_close(gradient(x, jnp.ones(300)), (2 * offsets, np.square(offsets).sum(1)), 1e-4)
