"""The native search against brute force in float64, on inputs that use the filter.

The inputs are large enough for the filter, and have too many dimensions for the tree.
"""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxops as jo
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import SCANNED
from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_exact
from tests.support.hard_data import make
from tests.support.searching import search


def check(data, k, **options):
    """Returns the fraction of the queries that the filter answered."""
    neighbors, candidates = search(data, k, **options)
    assert_exact(neighbors, oracles.knn(data, k, **options))
    return np.mean(np.asarray(candidates) >= 0)


@pytest.mark.parametrize("kind", hard_data.ALL)
@pytest.mark.parametrize("metric", oracles.METRICS)
def test_hard_data(any_gpu, kind, metric):
    filtered = check(make(kind, 2000, 32), 15, metric=metric)
    if kind in hard_data.FILTERABLE and metric in ("euclidean", "cosine"):
        assert filtered > 0.97
    if kind is hard_data.normal and Metric[metric.upper()].traits.filter:
        assert filtered == 1


@pytest.mark.parametrize("kind", [hard_data.shifted, hard_data.near_tied, hard_data.duplicated])
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_float64(any_gpu, x64, kind, metric):
    data = make(kind, 1200, 20, np.float64)
    # Rows this far apart have the same order however the terms are summed.
    assert check(data * 1e100, 10, metric=metric) > 0.5


@pytest.mark.parametrize("dims", [17, 31, 33, 64, 65, 130, 192, 193, 256, 785])
def test_any_number_of_dimensions(any_gpu, dims):
    assert check(make(hard_data.normal, 2500, dims), 7) == 1


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_few_dimensions_under_dot(any_gpu, dims):
    assert check(make(hard_data.normal, 1100, dims), 7, metric="dot") == 1


@pytest.mark.parametrize("kind", hard_data.ALL)
def test_hard_data_of_many_dimensions(any_gpu, kind):
    filtered = check(make(kind, 2200, 200), 15)
    assert filtered > 0.97 or kind not in hard_data.FILTERABLE


def test_tens_of_thousands_of_dimensions(any_gpu):
    data = make(hard_data.normal, 760, 8) @ make(hard_data.normal, 8, 20_001)
    assert check(data[50:], 3, queries=data[:50]) == 1


@pytest.mark.parametrize("rows", [1023, 1024, 1025, 1152, 1281, 2560])
def test_odd_and_even_numbers_of_tiles(any_gpu, rows):
    assert check(make(hard_data.normal, rows, 18), 5) == 1


@pytest.mark.parametrize(("k", "filtered"), [(1, 1), (48, 1), (200, 1), (3000, 0), (5003, 0)])
def test_any_k(any_gpu, k, filtered):
    assert check(make(hard_data.clustered, 5000, 18), k) == filtered


def test_the_largest_k_that_is_filtered(device):
    data = make(hard_data.normal, 22_000, 18)
    assert check(data, 1024, queries=data[:50] + 0.5) == 1


@pytest.mark.parametrize("queries", [1, 9, 47, 48, 129, 3000])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_any_number_of_queries(any_gpu, queries, metric):
    data = make(hard_data.clustered, 1500 + queries, 19)
    check(data[queries:], 15, queries=data[:queries], metric=metric)


@pytest.mark.parametrize("k", [1, 15])
@pytest.mark.parametrize("kind", [hard_data.sorted_line, hard_data.clustered])
def test_few_queries_in_many_rows(any_gpu, kind, k):
    data = make(kind, 30_000, 70)
    assert check(data, k, queries=data[::500] * 1.01) == 1


def test_queries_near_the_centre_of_a_sphere(device):
    data = make(hard_data.normal, 5000, 32)
    data /= np.linalg.norm(data, axis=1, keepdims=True)
    check(data, 15, queries=data[:200] * np.geomspace(1e-9, 1e-1, 200, dtype="f4")[:, None])


def test_queries_far_from_the_data_or_not_finite(any_gpu):
    queries = make(hard_data.unequal_rows, 200, 18)
    queries[:3, 0], queries[3] = [np.nan, np.inf, 3e38], 0
    for metric in oracles.METRICS:
        check(make(hard_data.normal, 2000, 18), 15, queries=queries, metric=metric)


@pytest.mark.parametrize("fraction", [0, 0.002, 0.05, 0.5])
def test_where(any_gpu, fraction):
    data = make(hard_data.shifted, 3000, 18)
    where = np.random.default_rng(0).random(3000) < fraction
    data[~where] = 0
    assert check(data, 15, where=where) == 1
    filtered = check(data, 15, where=where, queries=make(hard_data.shifted, 50, 18))
    assert filtered == 1 or not where.any()


@pytest.mark.parametrize("metric", oracles.METRICS)
@pytest.mark.parametrize("k", [1, 6])
def test_self_comes_first_even_among_duplicates(any_gpu, metric, k):
    data = make(hard_data.with_bad_rows, 1000, 17)
    data[500:] = data[:500]
    check(data, k, metric=metric, include_self=True)


def test_parallel_and_orthogonal_rows_tie_by_index(device, x64):
    parallel = jo.knn(np.float32([[49], [1], [1]]), 2, metric="cosine")
    assert parallel.indices.tolist() == [[1, 2], [0, 2], [0, 1]]
    # No two rows share a column.
    data = np.repeat(np.eye(40), 3, axis=1) * np.random.default_rng(0).random(120)
    orthogonal = jo.knn(data, 5, metric="cosine")
    assert_close(orthogonal, oracles.knn(np.ones((40, 40)), 5, metric="precomputed"))


def test_subnormal_float64_queries_under_dot(device, x64):
    data = make(hard_data.normal, 1000, 4, np.float64)
    queries = np.eye(4).repeat(16, axis=0) * 1e-310
    assert_close(
        jo.knn(data, 3, queries=queries, metric="dot").indices,
        oracles.knn(data, 3, queries, "dot")[1],
    )


def test_digits(device):
    assert check(load_digits().data.astype(np.uint8), 15) == 1


def test_a_batch_of_filtered_searches(device):
    data = np.stack([make(kind, 8000, 20) for kind in (hard_data.duplicated, hard_data.normal)])
    queries = data[:, :6000] * 2
    batched, candidates = jax.vmap(lambda x, q: search(x, 4, q, "cosine", scans_ties=True))(
        data, queries
    )
    assert (candidates[0] == SCANNED).any()
    assert (candidates[1] >= 0).all()
    for i, x in enumerate(data):
        found = jax.tree.map(lambda y, i=i: y[i, ::21], batched)
        assert_exact(found, oracles.knn(x, 4, queries[i, ::21], "cosine"))


def test_vmap_over_single_queries_is_one_filtered_search(device):
    data, queries = make(hard_data.normal, 2000, 9), make(hard_data.normal, 300, 9)
    neighbors, candidates = jax.vmap(lambda q: search(data, 4, q[None], "dot"))(queries)
    assert_exact(jax.tree.map(lambda y: y[:, 0], neighbors), oracles.knn(data, 4, queries, "dot"))
    assert (candidates >= 0).all()


def test_queries_that_fall_back_to_the_scan_are_deterministic(device, x64):
    data = make(hard_data.tightly_clustered, 3000, 40, np.float64)
    data[::2] = data[0] + 1e-9 * data[::2]
    first, second = search(data, 5), search(data, 5)
    assert (first[1] == SCANNED).sum() > 1000
    assert_close(first, second)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("seed", range(16))
def test_random_searches(any_gpu, seed):
    rng = np.random.default_rng(seed)
    rows, dims = 40 * rng.integers(2, 60), int(rng.integers(2, 70))
    data = make(rng.choice(hard_data.ALL), rows, dims)
    options = {"metric": str(rng.choice(oracles.METRICS))}
    if rng.random() < 0.4:
        options["queries"] = make(hard_data.normal, int(rng.integers(1, 300)), dims) * data[5]
    else:
        options["include_self"] = bool(rng.integers(2))
    if rng.random() < 0.4:
        options["where"] = rng.random(rows) < rng.random()
    check(data, int(rng.integers(1, 40)), **options)


def test_a_million_rows_on_a_sample_of_them(device):
    if device.platform != "gpu":
        pytest.skip("too large for a CPU test")
    data = make(hard_data.clustered, 1_000_003, 24)
    neighbors, candidates = search(data, 15, include_self=True)
    sample = np.arange(0, len(data), 50_000)
    assert_exact(jax.tree.map(lambda y: y[sample], neighbors), oracles.knn(data, 15, data[sample]))
    assert np.mean(candidates == SCANNED) < 1e-3


@pytest.mark.huge
def test_outputs_beyond_32_bits_of_offset(device):
    if device.platform != "gpu" or device.memory_stats()["bytes_limit"] < 50e9:
        pytest.skip("needs a GPU with 50 GB")
    data = make(hard_data.normal, 120, 3)
    queries = jax.random.normal(jax.random.key(0), (22_000_000, 3))
    last = jax.tree.map(lambda y: y[-100:], search(data, 101, queries, "dot"))
    assert_exact(last[0], oracles.knn(data, 101, queries[-100:], "dot"))
    assert (last[1] == SCANNED).all()
