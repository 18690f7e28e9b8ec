import random

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

import jaxops as jo
from jaxops._ops.leiden import communities as op
from jaxops._ops.umap.noise import seed_of
from tests.support import communities, oracles
from tests.support.communities import chain, cliques, cluster, modularity, planted, star

KEY = np.uint32([0, 0])
PLANTED = planted(np.random.default_rng(0), 800, 8, 0.4)


def neighbor_graph(x):
    return jo.fuzzy_graph(jo.knn(np.float32(x), 14)).to_scipy()


GRAPHS = {
    "digits": lambda _: neighbor_graph(load_digits().data),
    "plane": lambda rng: neighbor_graph(rng.random((1797, 2)) @ rng.normal(size=(2, 64))),
    "planted": lambda rng: planted(rng, 4000, 12, 0.4),
    "hubs": lambda rng: communities.with_hubs(rng, 3000, [2500, 1200, 300]),
    "chain": lambda rng: chain(5000, np.exp(3 * rng.normal(size=4999))),
    "star": lambda _: star(3000),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_modularity_is_within_half_a_percent_of_igraphs(device, name):
    igraph = pytest.importorskip("igraph")
    matrix = GRAPHS[name](np.random.default_rng(0))
    upper = scipy.sparse.triu(matrix)
    graph = igraph.Graph(matrix.shape[0], np.c_[upper.row, upper.col])
    random.seed(0)
    for resolution in (0.3, 1.2, 5):
        ours, theirs = [], []
        for seed in range(3):
            found = graph.community_leiden("modularity", upper.data.tolist(), resolution)
            theirs.append(modularity(matrix, found.membership, resolution))
            labels = cluster(matrix, seed, resolution=resolution)
            ours.append(modularity(matrix, labels, resolution))
        assert np.mean(ours) >= np.mean(theirs) - 0.005 * abs(np.mean(theirs))


@pytest.mark.parametrize("resolution", [0.5, 1, 4])
def test_no_two_communities_gain_by_merging(device, resolution):
    labels = cluster(PLANTED, resolution=resolution)
    members = np.eye(labels.max() + 1)[labels]
    between = members.T @ (PLANTED @ members) / PLANTED.sum(dtype=np.float64)
    gains = between - resolution * np.outer(between.sum(0), between.sum(0))
    assert np.triu(gains, 1).max() < 1e-12


def test_each_iteration_keeps_or_raises_modularity(device):
    graph, run = jo.FuzzyGraph.from_scipy(PLANTED), jax.jit(op.find_communities)
    found = [run(graph, seed_of(KEY), np.float32(2), np.int32(n)) for n in range(1, 12)]
    values = [modularity(PLANTED, labels, 2) for labels in found]
    gains = np.diff(values) / values[1:]
    assert gains.min() > -1e-12
    assert gains[0] > 2**-9
    last = 1 + np.argmax(gains <= 2**-9)
    np.testing.assert_array_equal(cluster(PLANTED, resolution=2), found[last])


def test_the_reference_makes_the_same_choices(device):
    for seed, resolution in enumerate([0, 0.5, 1, 3, 50]):
        native = cluster(PLANTED, seed, resolution=resolution, implementation="native")
        reference = cluster(PLANTED, seed, resolution=resolution, implementation="xla")
        np.testing.assert_array_equal(native, reference)


def test_only_the_key_matters_not_the_device_the_order_of_edges_or_padding(device):
    rng = np.random.default_rng(0)
    matrix = planted(rng, 30_000, 8, 0.3)
    with jax.default_device(jax.devices("cpu")[0]):
        labels = cluster(matrix)
    order = np.lexsort((rng.random(matrix.nnz), matrix.tocoo().row))
    shuffled = jo.FuzzyGraph(
        np.pad(matrix.indptr, (0, 50), "edge"),
        np.pad(matrix.indices[order], (0, 999), constant_values=-1),
        np.pad(matrix.data[order] * 2**40, (0, 999)),
    )
    np.testing.assert_array_equal(jo.leiden(shuffled, KEY)[:-50], labels)
    assert (cluster(matrix, 1) != labels).any()


def test_vmap_over_resolutions(device):
    graph, resolutions = jo.FuzzyGraph.from_scipy(PLANTED), np.float32([0, 1, 8, 1e30])
    found = jax.jit(jax.vmap(lambda x: jo.leiden(graph, KEY, resolution=x)))(resolutions)
    np.testing.assert_array_equal(found, [cluster(PLANTED, resolution=x) for x in resolutions])
    counts = np.max(found, axis=1) + 1
    assert scipy.sparse.csgraph.connected_components(PLANTED)[0] == counts[0]
    assert counts[0] < counts[1] < counts[2] < counts[3] == PLANTED.shape[0]


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (np.zeros((0, 0)), []),
        (np.zeros((3, 3)), [0, 1, 2]),
        (np.eye(3), [0, 1, 2]),
        (cliques([1, 2, 1, 3, 2]), [3, 1, 1, 4, 0, 0, 0, 2, 2]),
        (cliques([2, 4, 3], [1e30, 1e-30, 1]), [2, 2, 0, 0, 0, 0, 1, 1, 1]),
        # Loops count as weight that a vertex has no need to share.
        (np.array([[5, 1], [1, 5]]), [0, 1]),
    ],
)
def test_small_graphs(device, matrix, expected):
    assert cluster(scipy.sparse.csr_matrix(matrix)).tolist() == expected


def test_a_hub_takes_as_many_leaves_as_it_should(device):
    # A leaf gains if the resolution times the hub's share of the volume is below 1.
    assert np.bincount(cluster(star(60_001), resolution=1.5))[0] in (20_001, 20_002)


def test_a_long_chain_is_cut_evenly(device):
    # The best number of pieces is the square root of the length.
    matrix = chain(90_000)
    assert 1 - modularity(matrix, cluster(matrix)) < 1.02 * 2 / 300


def test_wide_types(device, monkeypatch):
    expected = cluster(PLANTED)
    monkeypatch.setattr("jaxops._ops.umap.edges._MAX_INT32_EDGES", 10)
    np.testing.assert_array_equal(cluster(PLANTED), expected)
    with jax.enable_x64():
        np.testing.assert_array_equal(cluster(PLANTED.astype(float) * 2.0**900), expected)


def test_mixed_and_supervised_graphs_are_symmetric_enough(device):
    x = np.random.default_rng(0).normal(size=(200, 3))
    neighbors = jo.Neighbors(*oracles.knn(x, 6))
    for options in ({"set_op_mix_ratio": 0.3}, {"labels": np.arange(200) % 4 - 1}):
        graph = jo.fuzzy_graph(neighbors, **options)
        communities.assert_connected_and_ranked(graph.to_scipy(), jo.leiden(graph, KEY))


@pytest.mark.parametrize(
    ("part", "index", "value"),
    [
        ("weights", ..., -1),
        ("weights", ..., np.nan),
        ("weights", ..., np.inf),
        ("weights", 7, 1.5),
        ("indices", 7, -1),
        ("indices", 7, 800),
        ("indices", 7, 799),
        ("indptr", 0, -1),
        ("indptr", 7, 10**9),
        ("indptr", -1, 10**9),
        ("resolution", ..., -1),
        ("resolution", ..., np.nan),
    ],
)
def test_invalid_values_give_no_labels(device, implementation, part, index, value):
    parts = {"indptr": PLANTED.indptr, "indices": PLANTED.indices, "weights": PLANTED.data}
    parts = {name: np.array(x) for name, x in (parts | {"resolution": 1.0}).items()}
    parts[part][index] = value
    resolution = jax.numpy.float32(parts.pop("resolution"))
    graph = jo.FuzzyGraph(**parts)
    assert (jo.leiden(graph, KEY, resolution=resolution, implementation=implementation) == -1).all()


def test_a_gradient_passes_by(device):
    graph = jo.FuzzyGraph.from_scipy(PLANTED)

    def scaled_count(scale):
        return scale * jo.leiden(graph._replace(weights=scale * graph.weights), KEY).max()

    assert jax.grad(scaled_count)(2.0) == cluster(PLANTED).max()
