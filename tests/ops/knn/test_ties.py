"""Repeated rows, grids and tight clusters are answered exactly, and without the scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_exact
from tests.support.hard_data import make
from tests.support.searching import search, search_in_detail


def filtered(data, k, **options):
    """Returns the fraction of the queries that were answered without the scan."""
    neighbors, candidates = search(data, k, **options)
    assert_exact(neighbors, oracles.knn(data, k, **options))
    return np.mean(np.asarray(candidates) >= 0)


def repeated(rows, dims, dtype=np.float32):
    """Five rows in random order, and a few others."""
    data = make(hard_data.normal, rows, dims, dtype)
    data[50:] = data[np.random.default_rng(0).integers(5, size=rows - 50)]
    return np.random.default_rng(1).permutation(data)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("metric", oracles.METRICS)
def test_repeated_rows(device, metric, include_self):
    where = np.arange(2000) % 9 > 0
    assert (
        filtered(repeated(2000, 20), 6, metric=metric, include_self=include_self, where=where) == 1
    )


def test_repeated_rows_with_queries_and_in_float64(device, x64):
    data = repeated(2000, 20, np.float64)
    assert filtered(data, 6) == 1
    assert filtered(data, 6, queries=data[:150] * 1.5) == 1


def test_repeated_rows_of_odd_bytes(device):
    assert filtered((repeated(2000, 21) * 30).astype(np.int8), 6, metric="cosine") == 1


def test_repeated_rows_that_are_not_finite(device):
    data = repeated(2000, 20)
    data[::3] = np.nan
    assert filtered(data, 6, include_self=True) == 1


@pytest.mark.parametrize("static", [{}, {"prefers_screen": True}])
def test_each_element_of_a_batch_has_its_own_copies(device, static):
    data = np.stack(
        [repeated(1000, 20), make(hard_data.normal, 1000, 20), repeated(1000, 20)[::-1]]
    )
    found, candidates = jax.vmap(lambda x: search(x, 4, **static))(data)
    assert not static or np.mean(candidates) < 12
    for i, x in enumerate(data):
        assert_exact(jax.tree.map(lambda y, i=i: y[i], found), oracles.knn(x, 4))


def two_hot(rows, dims):
    """Nearly all rows differ, and nearly all pairs are at one of two distances."""
    columns = np.random.default_rng(0).integers(dims, size=(2, rows))
    return np.eye(dims, dtype=np.float32)[columns].sum(axis=0)


@pytest.mark.parametrize("unit", [1, 2.0**-30])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "dot"])
def test_ties_on_a_grid(any_gpu, metric, unit):
    data = two_hot(1600, 400) * np.float32(unit) - np.float32(3 * unit * (metric != "dot"))
    assert filtered(data, 30, metric=metric) == 1
    assert filtered(data[600:], 15, queries=data[:600], metric=metric) == 1


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_ties_with_the_kth_of_an_early_round_only(any_gpu, metric):
    """A row has nine near rows, and ties with all the others."""
    data = np.hstack([np.eye(300).repeat(10, axis=0), np.eye(10)[np.arange(3000) % 10] / 7])
    data = np.float32(data * 0.3)
    assert filtered(data, 2, metric=metric) > 0.9
    assert_close(search(data, 2, metric=metric), search(data, 2, metric=metric))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_zero_rows_of_either_sign_are_copies(device, dtype):
    data = make(hard_data.normal, 2000, 22) * (np.arange(2000) % 3 > 0)[:, None]
    data = data.astype(jnp.dtype(dtype))
    found, candidates = search(data, 6)
    assert (candidates >= 0).all()
    assert_exact(found, oracles.knn(np.float32(data), 6))


@pytest.mark.parametrize("in_queries", [False, True])
def test_one_value_off_the_grid_still_decides(device, in_queries):
    x = two_hot(1600, 400)
    x[3 if in_queries else -1, np.argmax(x[1599 if in_queries else 3])] += 2.0**-10
    filtered(x[600:], 15, queries=x[:600])


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_tight_clusters(any_gpu, metric):
    data = make(hard_data.tightly_clustered, 3000, 37)
    data[5], data[6] = np.nan, 1e30
    assert filtered(data, 8, metric=metric, include_self=True) > 0.999
    assert filtered(data[300:], 8, queries=data[:300], metric=metric) > 0.99


@pytest.mark.parametrize("clusters", [6, 150])
@pytest.mark.parametrize("separate", [False, True])
def test_tight_clusters_among_other_rows_are_pruned(device, clusters, separate):
    # A GPU prunes only a longer search.
    rows, dims = (66_000, 17) if device.platform == "cpu" else (200_000, 64)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(clusters, dims))[rng.integers(clusters, size=rows)]
    data += rng.normal(size=data.shape) * np.where(np.arange(rows) % 8 > 0, 1e-4, 0.1)[:, None]
    data = data.astype(np.float32)
    queries = data[::-1] * np.float32(1.0001) if separate else data
    found, candidates, pruned = search_in_detail(
        data, 5, queries if separate else None, include_self=not separate
    )
    assert pruned > 0.5
    assert np.mean(candidates >= 0) > 0.99
    assert_exact(jax.tree.map(lambda y: y[::2999], found), oracles.knn(data, 5, queries[::2999]))
