"""Compares the radius search of NearestNeighbors with scikit-learn's, for each form of rows."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import sklearn.neighbors
from sklearn.cluster import DBSCAN
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_distances

from jaxops.sklearn import NearestNeighbors, _memory, _within_radius
from tests.support.compare import assert_close

_RNG = np.random.default_rng(0)
X, NEW = _RNG.normal(size=(120, 3)), _RNG.normal(size=(40, 3)) * 2


def assert_as_scikit_learn(data, queries, radius, convert=lambda x: x, **parameters):
    ours = NearestNeighbors(radius=radius, **parameters).fit(convert(data))
    theirs = sklearn.neighbors.NearestNeighbors(radius=radius, **parameters).fit(data)
    for rows in (None, queries):
        found = ours.radius_neighbors(rows if rows is None else convert(rows))
        expected = theirs.radius_neighbors(rows, sort_results=True)
        for part, wanted in zip(found, expected, strict=True):
            assert (part.dtype, part.shape) == (object, wanted.shape)
            assert list(map(len, part)) == list(map(len, wanted))
            assert_close(np.concatenate(part), np.concatenate(wanted), 1e-9, dtype=wanted[0].dtype)
    return ours


@pytest.mark.parametrize(
    ("radius", "parameters"),
    [(1.5, {}), (np.inf, {}), (0.3, {"metric": "cosine"}), (0.9, {"p": 3})],
    ids=str,
)
def test_lists_of_every_length_are_complete(device, radius, parameters):
    assert_as_scikit_learn(X, NEW, radius, **parameters)


def test_a_pilot_sizes_the_lists_of_many_queries_in_batches(device, monkeypatch):
    monkeypatch.setattr(_within_radius, "_BATCH_ELEMENTS", 1 << 16)
    rows = np.random.default_rng(1).normal(size=(5000, 2))
    assert_as_scikit_learn(rows, rows[:9] + 0.01, 0.12)


def test_rows_on_the_device(device, x64):
    assert_as_scikit_learn(X, NEW, 1.0, jnp.asarray)


def test_sparse_rows(device):
    rows = scipy.sparse.random(150, 3000, 0.01, "csr", random_state=0)
    assert_as_scikit_learn(rows[:120], rows[120:], 4.0)


def test_streamed_rows(device, monkeypatch):
    monkeypatch.setattr(_memory, "SMALL_BYTES", 0)
    monkeypatch.setattr(_memory, "_has_room", lambda *_: False)
    ours = assert_as_scikit_learn(X, NEW, 0.6)
    with pytest.raises(ValueError, match="X contains NaN"):
        ours.radius_neighbors(NEW * np.nan)


def test_precomputed_distances_dense_and_sparse(device):
    matrices = pairwise_distances(X), pairwise_distances(NEW, X)
    assert_as_scikit_learn(*matrices, 1.0, metric="precomputed")
    searcher = sklearn.neighbors.NearestNeighbors(radius=1.2).fit(X)
    graphs = (searcher.radius_neighbors_graph(x, None, "distance", True) for x in (X, NEW))
    assert_as_scikit_learn(*graphs, 1.0, metric="precomputed")


def test_the_boundary_and_copies_count_and_equal_lengths_stay_ragged(device):
    searcher = pickle.loads(pickle.dumps(NearestNeighbors().fit([[0], [0], [1]])))
    indices = searcher.radius_neighbors(return_distance=False)
    assert indices.shape == (3,)
    assert [x.tolist() for x in indices] == [[1, 2], [0, 2], [0, 1]]
    graph = searcher.radius_neighbors_graph(radius=[0, 1, 0.5], mode="distance")
    assert_close((graph.indptr, graph.indices), (np.int32([0, 1, 3, 3]), np.int32([1, 0, 2])))
    assert graph.data.tolist() == [0, 0, 1]


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_the_graph(device, mode):
    ours, theirs = (
        kind(radius=1.5).fit(X).radius_neighbors_graph(NEW, mode=mode)
        for kind in (NearestNeighbors, sklearn.neighbors.NearestNeighbors)
    )
    assert (type(ours), ours.dtype, ours.nnz) == (type(theirs), theirs.dtype, theirs.nnz)
    assert_close(ours.toarray(), theirs.toarray(), 1e-12)


def test_dbscan_clusters_the_graph(device):
    graph = NearestNeighbors(radius=0.6).fit(X).radius_neighbors_graph(X, mode="distance")
    assert_close(DBSCAN(0.6, metric="precomputed").fit(graph).labels_, DBSCAN(0.6).fit(X).labels_)


def test_bad_arguments_raise():
    with pytest.raises(NotFittedError):
        NearestNeighbors().radius_neighbors(X)
    searcher = NearestNeighbors(radius=None).fit(X)
    for options, pattern in [
        ({}, "radius is None"),
        ({"radius": -1}, "radius must be at least 0"),
        ({"radius": [1, 2]}, r"radius must have shape \(\) or \(120,\)"),
        ({"radius": 1, "return_distance": False, "sort_results": True}, "return_distance must"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            searcher.radius_neighbors(**options)
    with pytest.raises(ValueError, match="mode must be one of"):
        searcher.radius_neighbors_graph(radius=1, mode="weights")
