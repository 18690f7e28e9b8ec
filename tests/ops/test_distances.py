"""pairwise_distances, and the table of metrics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxops as jo
from jaxops._core import native
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import Self, search_locally
from tests.support import oracles
from tests.support.compare import assert_close

every_metric = pytest.mark.parametrize("metric", oracles.METRICS)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def test_every_metric_of_the_extension_is_tested():
    tested = {*oracles.METRICS, *oracles.OTHER_METRICS, "precomputed"}
    assert set(native.CONSTANTS["distances"]["metrics"]) == tested


@pytest.mark.parametrize("metric", [Metric[name.upper()] for name in oracles.METRICS], ids=repr)
def test_every_metric_agrees_with_the_oracle_and_its_traits(device, implementation, metric):
    def distances(x):
        return jo.pairwise_distances(x, metric=metric.name.lower(), implementation=implementation)

    x = normal(6, 5)
    result = distances(x)
    assert_close(result, oracles.distances(x, x, metric.name.lower()), 1e-5)
    assert_close(distances(4 * x), 4**metric.traits.degree * result, 1e-5)
    assert np.allclose(distances(x + 1), result, atol=1e-4) == metric.traits.translation_invariant


@pytest.mark.parametrize(
    "attribute", [{"metric": -1}, {"metric": len(Metric)}, {"self_rule": len(Self)}], ids=str
)
def test_the_binding_refuses_an_unknown_number(device, attribute):
    options = {"k": 1, "metric": Metric.EUCLIDEAN, "self_rule": Self.LEFT_OUT} | attribute
    with pytest.raises(ValueError, match=f"there is no {next(iter(attribute))} number"):
        search_locally(jnp.ones((4, 2)), None, None, implementation="native", **options)


@pytest.mark.each_instruction_set
@every_metric
@pytest.mark.parametrize(
    ("n", "m", "d"), [(1, 1, 1), (3, 1001, 9), (8, 67, 515), (9, 130, 33), (300, 65, 17)]
)
def test_each_distance_is_the_rounded_float64_one(device, metric, n, m, d):
    x, y = normal(n, d), normal(m, d, seed=1)
    expected = oracles.distances(x, y, metric)
    np.testing.assert_allclose(jo.pairwise_distances(x, y, metric=metric), expected, rtol=6.1e-8)


@every_metric
def test_float64(device, implementation, x64, metric):
    x = np.random.default_rng(0).normal(size=(20, 40))
    result = jo.pairwise_distances(x, x.astype("f4"), metric=metric, implementation=implementation)
    assert result.dtype == np.float64
    assert_close(result, oracles.distances(x, x.astype("f4"), metric), 1e-13)


def test_cosine_is_scipys(device, implementation):
    x = normal(20, 7)
    result = jo.pairwise_distances(x, metric="cosine", implementation=implementation)
    assert_close(result, cdist(x, x, "cosine"), 1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("rows", [5, 70])
def test_symmetric_with_a_zero_diagonal(device, metric, rows):
    result = np.asarray(jo.pairwise_distances(normal(rows, 37) + 1e4, metric=metric))
    np.testing.assert_array_equal(result, result.T)
    np.testing.assert_array_equal(result.diagonal(), 0)


def test_zero_vectors_under_cosine(device, implementation):
    x = np.float32([[0, 0], [3, 4], [0, 0]])
    result = jo.pairwise_distances(x, metric="cosine", implementation=implementation)
    assert_close(result, np.float32([[0, 1, 0], [1, 0, 1], [0, 1, 0]]), 1e-12)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_squares_outside_the_range_of_float32(device, implementation, scale, metric):
    x, y = normal(12, 5) * np.float32(scale), normal(9, 5) * np.float32(scale)
    result = jo.pairwise_distances(x, y, metric=metric, implementation=implementation)
    np.testing.assert_allclose(result, oracles.distances(x, y, metric), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_cosine_with_squares_outside_the_range_of_float64(device, implementation, x64, scale):
    x = normal(12, 5).astype(np.float64)
    result = jo.pairwise_distances(x * scale, metric="cosine", implementation=implementation)
    assert_close(result, oracles.distances(x, x, "cosine"), 1e-13)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "bfloat16"])
def test_small_dtypes_are_read_as_float32(device, dtype):
    x = np.random.default_rng(0).integers(256, size=(10, 600)).astype(dtype)
    result = jo.pairwise_distances(x, metric="sqeuclidean")
    assert_close(result, oracles.distances(x, x, "sqeuclidean").astype(np.float32))


@every_metric
@pytest.mark.parametrize(("n", "m", "d"), [(0, 3, 2), (3, 0, 2), (3, 12, 0), (12, 3, 0)])
def test_empty(device, implementation, metric, n, m, d):
    x, y = normal(n, d), normal(m, d)
    result = jo.pairwise_distances(x, y, metric=metric, implementation=implementation)
    assert_close(result, np.zeros((n, m)))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan"])
def test_zero_distances_have_zero_gradient(device, metric):
    x = np.float32([[1, 0], [1, 0]])
    gradient = jax.grad(lambda x: jo.pairwise_distances(x, metric=metric).sum())(x)
    assert_close(gradient, np.zeros_like(x))


def test_the_gradient_of_many_rows_is_computed_in_row_blocks(device):
    x, y = normal(700, 50), normal(500, 50)
    weights = 1 / oracles.distances(x, y, "euclidean")
    gradient = jax.jit(jax.grad(lambda x: jo.pairwise_distances(x, y, implementation="xla").sum()))(
        x
    )
    assert_close(gradient, weights.sum(axis=1, keepdims=True) * x - weights @ y, 1e-4)
