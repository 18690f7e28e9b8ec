"""Each path of the scan: for a few queries, for many, and as the fallback of the filter."""

import jax
import numpy as np
import pytest

import jaxops as jo
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import SCANNED
from tests.support import hard_data, oracles
from tests.support.compare import assert_exact, assert_same_bits
from tests.support.hard_data import make
from tests.support.searching import search

every_metric = pytest.mark.parametrize("metric", oracles.METRICS)


def check(data, k, **options):
    """Returns how many queries were scanned."""
    neighbors, candidates = search(data, k, scans_ties=True, **options)
    assert_exact(neighbors, oracles.knn(data, k, **options))
    return np.sum(np.asarray(candidates) == SCANNED)


def fused_scan_rows(device, queries):
    """Enough rows for the fused scan, which only a GPU has, for more than four queries."""
    return 100_000 if device.platform == "gpu" and queries > 4 else 2000


def with_duplicates(rows, count, dims=24, dtype=np.float32):
    """The last `count` rows are equal and far from the others, so they fall back to the scan."""
    data = make(hard_data.normal, rows, dims, dtype)
    data[-count:] = data[-1] + 20
    return data


@pytest.mark.parametrize("dims", [2, 8, 50, 127, 784])
@pytest.mark.parametrize(("queries", "metric"), [(1, "euclidean"), (1, "cosine"), (3, "dot")])
def test_a_few_queries_in_any_number_of_dimensions(device, dims, queries, metric):
    data = make(hard_data.normal, 1003, dims)
    assert check(data, 9, queries=data[:queries] + 0.25, metric=metric) == queries


@every_metric
@pytest.mark.parametrize("queries", [4, 7])
def test_hard_data(device, metric, queries):
    rows = fused_scan_rows(device, queries)
    for kind in hard_data.ALL:
        data = make(kind, rows, 18)
        check(data, 5, queries=data[:queries], metric=metric, where=np.arange(rows) % 7 > 0)


PREFILTER_DIMS = 37


@pytest.mark.parametrize("metric", [m.name.lower() for m in Metric if m.traits.prefilter])
@pytest.mark.parametrize("kind", hard_data.ALL)
def test_the_prefilter_drops_no_neighbor(device, metric, kind):
    data, where = make(kind, 520, PREFILTER_DIMS), np.arange(520) % 7 > 0
    assert check(data, 5, queries=data[:7], metric=metric, where=where) == 7
    for include_self in (False, True):
        assert check(data, 1 + include_self, metric=metric, include_self=include_self) == 520


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("scale", [1, 3e17, 3e18])
def test_rows_that_only_float64_tells_apart(device, metric, scale):
    """The rows are nearly permutations of one row, so rounding decides their float32 order."""
    rng = np.random.default_rng(0)
    rows = rng.permuted(np.tile(rng.normal(size=1000), (500, 1)), axis=1)
    data = np.float32(scale * rows * (1 + 1e-6 * rng.normal(size=rows.shape)))
    check(
        data, 3, queries=np.float32(scale * np.ones((3, 1000)) * [[0.1], [1], [3]]), metric=metric
    )


def test_squares_that_are_subnormal_in_float32(device):
    data = make(hard_data.normal, 500, PREFILTER_DIMS) * np.float32(3e-23)
    check(data, 3, queries=data[:20])


def test_nearly_parallel_rows(device):
    """Rounding them to unit vectors moves them about as far as they are apart."""
    rng = np.random.default_rng(0)
    data = np.float32(rng.normal(size=PREFILTER_DIMS) * rng.uniform(1, 2, (500, 1)))
    check(data, 3, queries=data[:20], metric="cosine")


@pytest.mark.parametrize("searchable", [0, 3])
def test_fewer_searchable_rows_than_neighbors(device, searchable):
    data, where = make(hard_data.normal, 300, PREFILTER_DIMS), np.arange(300) >= 300 - searchable
    check(data, 5, where=where)
    check(data, 5, queries=data[:4], where=where)


@every_metric
@pytest.mark.parametrize("queries", [2, 12])
def test_float64(device, x64, metric, queries):
    for scale in (1, 1e140, 1e-140):
        data = (
            make(hard_data.with_bad_rows, fused_scan_rows(device, queries), 17, np.float64) * scale
        )
        data[5:9] = 0
        check(data, 4, queries=np.roll(data, -7, axis=0)[:queries] * 2, metric=metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("queries", "k"), [(1, 2), (4, 2), (20, 2), (20, 1500)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equal_rows_are_at_exactly_0(device, x64, dtype, queries, k, metric):
    data = np.tile(make(hard_data.shifted, 1001, 67, dtype), (2, 1))
    distances, indices = jo.knn(data, k, queries=data[:queries], metric=metric)
    np.testing.assert_array_equal(distances[:, :2], 0)
    np.testing.assert_array_equal(indices[:, :2], np.arange(queries)[:, None] + [0, 1001])


@pytest.mark.parametrize("fallbacks", [1, 12, 100])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_any_number_of_fallback_queries(device, fallbacks, metric):
    data = with_duplicates(5000, 1500)
    queries = data[:700] - 1
    queries[:fallbacks] = data[-1] + data[:fallbacks] / 8
    assert fallbacks <= check(data, 15, queries=queries, metric=metric) < 700


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize(("k", "metric"), [(1, "euclidean"), (15, "cosine"), (15, "dot")])
def test_fallback_in_a_self_search(device, include_self, k, metric):
    data, where = with_duplicates(2000, 1200), np.arange(2000) % 11 > 0
    assert check(data, k, metric=metric, include_self=include_self, where=where) > 1000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_k_that_falls_back(device, x64, dtype):
    data = with_duplicates(25_000, 12_000, 17, dtype)
    queries = np.concatenate([data[:200] - 1, data[-3:] + 0.5])
    assert 3 <= check(data, 1024, queries=queries) < 203


@pytest.mark.parametrize("queries", [5, 17, 70])
@pytest.mark.parametrize(("k", "metric"), [(1, "manhattan"), (100, "euclidean")])
def test_many_queries_in_sorted_rows(device, queries, k, metric):
    data = make(hard_data.sorted_line, fused_scan_rows(device, queries) + 3001, 17)
    check(data, k, queries=data[-queries:] + 1, metric=metric)


@pytest.mark.parametrize("queries", [2, 11])
@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
@pytest.mark.parametrize("dims", [17, PREFILTER_DIMS])
def test_a_batch(device, queries, metric, dims):
    data = make(hard_data.normal, 3 * fused_scan_rows(device, queries), dims).reshape(3, -1, dims)
    batched = jax.vmap(lambda x: jo.knn(x, 4, queries=x[:queries] + 1, metric=metric))(data)
    for i, x in enumerate(data):
        expected = oracles.knn(x, 4, x[:queries] + 1, metric)
        assert_exact(jax.tree.map(lambda y, i=i: y[i], batched), expected)


@pytest.mark.parametrize("queries", [2, 11])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_bits_do_not_depend_on_the_memory_address(device, x64, queries, metric):
    data = make(hard_data.normal, fused_scan_rows(device, queries), 33, np.float64)
    first = jo.knn(data[1:], 4, queries=data[:queries] + 1, metric=metric)
    where = np.arange(len(data)) > 0
    second = jo.knn(data, 4, queries=data[:queries] + 1, metric=metric, where=where)
    assert_same_bits((first.distances, first.indices + 1), tuple(second))
