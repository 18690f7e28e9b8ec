import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxops as jo
from tests.support import oracles
from tests.support.compare import assert_close, assert_same_bits

POINTS = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)


def dense(neighbors, **options):
    return jo.fuzzy_graph(neighbors, **options).to_scipy().toarray()


@pytest.mark.parametrize("n_neighbors", [2, 15])
def test_weights_match_umap_learn(device, implementation, n_neighbors):
    umap_learn = pytest.importorskip("umap.umap_")
    x = load_digits().data[:600]
    x[1:5], x[20:40] = x[0], x[20]
    neighbors = jo.knn(x, n_neighbors, include_self=True)
    distances, indices = map(np.array, neighbors)
    expected, *_ = umap_learn.fuzzy_simplicial_set(
        x, n_neighbors, None, "euclidean", knn_indices=indices, knn_dists=distances
    )
    assert_close(dense(neighbors, implementation=implementation), expected.toarray(), 3e-5)


@pytest.mark.parametrize("target_weight", [0, 0.5, 0.9, 1])
def test_supervised_weights_match_umap_learn(device, implementation, target_weight):
    umap_learn = pytest.importorskip("umap.umap_")
    labels = np.random.default_rng(0).integers(-1, 3, len(POINTS))
    options = {"target_weight": target_weight}
    model = umap_learn.UMAP(10, transform_mode="graph", **options).fit(POINTS, labels)
    result = dense(jo.knn(POINTS, 9), labels=labels, implementation=implementation, **options)
    assert_close(result, model.graph_.toarray(), 1e-4)


@pytest.mark.parametrize("labels", [None, np.arange(200) % 4 - 1], ids=["plain", "supervised"])
def test_the_graph_is_bitwise_symmetric_and_padded(device, implementation, labels):
    graph = jo.fuzzy_graph(jo.knn(POINTS, 9), labels=labels, implementation=implementation)
    matrix, edges = graph.to_scipy(), int(graph.indptr[-1])
    assert (matrix != matrix.T).nnz == 0
    assert matrix.has_canonical_format
    assert len(graph.indices) == 2 * 200 * 9 > edges == matrix.nnz
    assert set(graph.indices[edges:].tolist()) == {-1}
    assert not graph.weights[edges:].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_edges_of_hubs_are_in_the_order_of_the_reference(device, x64, dtype):
    # Each side of the sizes at which the sort takes another step, and a hub of all rows.
    rng, rows = np.random.default_rng(0), 20_000
    sizes = [31, 32, 33, 64, 65, 96, 128, 129, 4096, 4097]
    hubs = np.pad(np.repeat(np.arange(1, 11), sizes), (0, rows - sum(sizes)), constant_values=-1)
    indices = np.int32([np.zeros(rows), rng.permutation(hubs), rng.integers(11, rows, rows)]).T
    indices[:11] = -1
    neighbors = jo.Neighbors(rng.random((rows, 3)).astype(dtype), indices)
    native, xla = (jo.fuzzy_graph(neighbors, implementation=name) for name in ("native", "xla"))
    assert_same_bits(native[:2], xla[:2])
    assert_close(native.weights, xla.weights, 1e-5)


def test_the_largest_unsigned_labels_are_distinct_classes(device, x64):
    neighbors, labels = jo.knn(POINTS, 9), np.arange(200) % 3
    assert_close(dense(neighbors, labels=~np.uint64(labels)), dense(neighbors, labels=labels))


def test_self_and_further_columns_change_nothing(device, implementation):
    expected = oracles.fuzzy_graph(*oracles.knn(POINTS, 9))
    for k, include_self, n_neighbors in [(9, False, None), (10, True, None), (20, True, 10)]:
        neighbors = jo.knn(POINTS, k, include_self=include_self)
        result = dense(neighbors, n_neighbors=n_neighbors, implementation=implementation)
        assert_close(result, expected, 1e-5)


def test_unusable_entries_are_skipped(device, implementation, x64):
    distances, indices = oracles.knn(POINTS, 5)
    junk = np.broadcast_to([-1, 200, 2**32 + 3, 7], (200, 4))
    junk_distances = np.broadcast_to(np.float32([1, 1, 1, np.nan]), (200, 4))
    neighbors = jo.Neighbors(
        np.hstack([junk_distances, distances[:, :1], distances]),
        np.hstack([junk, indices[:, :1], indices]),
    )
    result = dense(neighbors, n_neighbors=6, implementation=implementation)
    assert_close(result, oracles.fuzzy_graph(distances, indices), 1e-5)


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_the_scale_of_the_data_changes_nothing(device, implementation, scale):
    result = dense(jo.knn(POINTS * np.float32(scale), 9), implementation=implementation)
    assert_close(result, dense(jo.knn(POINTS, 9)), 1e-4)


def test_float64(device, implementation, x64):
    neighbors = oracles.knn(POINTS.astype(np.float64), 9)
    assert_close(
        dense(neighbors, implementation=implementation), oracles.fuzzy_graph(*neighbors), 1e-10
    )


@pytest.mark.parametrize(("rows", "k"), [(0, 3), (1, 3), (4, 0)])
def test_graphs_without_edges(device, implementation, rows, k):
    assert_close(
        dense(jo.knn(POINTS[:rows], k), implementation=implementation), np.zeros((rows, rows))
    )


def test_to_scipy_rejects_a_batch_of_graphs():
    graphs = jax.vmap(lambda x: jo.fuzzy_graph(jo.knn(x, 3)))(POINTS.reshape(2, 100, 5))
    with pytest.raises(ValueError, match=r"batch of graphs, of shape \(2,\)"):
        graphs.to_scipy()


def test_the_largest_distances(device, implementation):
    indices = (np.arange(9)[:, None] + [1, 2]) % 9
    distances = np.tile(np.float32([1, np.finfo(np.float32).max]), (9, 1))
    result = dense(jo.Neighbors(distances, indices), implementation=implementation)
    assert_close(result, oracles.fuzzy_graph(distances, indices), 1e-5)
