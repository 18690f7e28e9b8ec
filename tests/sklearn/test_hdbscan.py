"""HDBSCAN against scikit-learn's. tests/ops/test_spanning_tree.py tests its spanning tree."""

import copy
import itertools
import pickle
import pickletools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from scipy.spatial.distance import cdist
from sklearn.cluster._hdbscan import _tree
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from sklearn.utils.estimator_checks import check_estimator

from jaxops._core import native
from jaxops.sklearn import HDBSCAN
from jaxops.sklearn._hdbscan import centers
from tests.support.compare import assert_same_bits
from tests.support.interrupts import interrupted_within
from tests.support.processes import ROOT


def nested(rows, dims=2, seed=0):
    """Clusters of clusters, of unequal densities, amid noise."""
    rng = np.random.default_rng(seed)
    means = 8 * rng.normal(size=(3, dims)).repeat(3, axis=0) + 2 * rng.normal(size=(9, dims))
    labels = rng.integers(9, size=rows)
    widths = np.where(rng.random(rows) < 0.1, 4, 0.15 + 0.05 * labels)
    return means[labels] + widths[:, None] * rng.normal(size=(rows, dims))


X, NEW = np.split(nested(500), [400])


def theirs(*arguments, **parameters):
    return sklearn.cluster.HDBSCAN(*arguments, **parameters, copy=True)


def assert_same_clusters(found, expected):
    np.testing.assert_array_equal(found.labels_, expected.labels_)
    np.testing.assert_allclose(found.probabilities_, expected.probabilities_, rtol=1e-9)


def assert_same_up_to_ties(found, expected):
    """A row whose core distance is the weight of a split may join either side."""
    weights = expected._single_linkage_tree_["value"]
    np.testing.assert_allclose(found._weights, weights[: len(found._weights)], rtol=1e-6)
    assert found.labels_.max() == expected.labels_.max() > 0
    assert adjusted_rand_score(found.labels_, expected.labels_) > 0.98
    assert np.isclose(found.probabilities_, expected.probabilities_).mean() > 0.98


@pytest.fixture
def their_epsilon_works(monkeypatch):
    """scikit-learn takes arrays of one element for scalars, which recent NumPy refuses."""

    class Lenient(np.ndarray):
        __index__ = __int__ = __float__ = np.ndarray.item

        def __hash__(self):
            return hash(self.item())

    def array(*arguments, **options):
        return np.array(*arguments, **options).view(Lenient)

    monkeypatch.setattr(_tree, "np", types.SimpleNamespace(**vars(np) | {"array": array}))


# With min_samples of 1 or 2, weights are distances and do not tie. Even the numbering must agree.
@pytest.mark.usefixtures("their_epsilon_works")
@pytest.mark.parametrize("method", ["eom", "leaf"])
@pytest.mark.parametrize("allow_single_cluster", [False, True])
@pytest.mark.parametrize(
    "rows", [X, NEW[:7], np.random.default_rng(1).normal(size=(300, 2))], ids=len
)
def test_selection_is_scikit_learns(device, rows, method, allow_single_cluster):
    for size, epsilon, largest in itertools.product([2, 12, 200], [0.0, 0.5, 30.0], [None, 40]):
        settings = size, 2, epsilon, largest
        options = {"cluster_selection_method": method, "allow_single_cluster": allow_single_cluster}
        found, expected = (cls(*settings, **options).fit(rows) for cls in (HDBSCAN, theirs))
        assert_same_clusters(found, expected)


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        (2, {}),
        (2, {"alpha": 0.6}),
        (5, {"metric": "manhattan"}),
        (5, {"metric": "minkowski", "metric_params": {"p": 3}}),
        (50, {"min_samples": None}),
        (384, {"metric": "cosine"}),
    ],
)
def test_labels_are_scikit_learns_up_to_ties(device, dims, options):
    x, options = nested(400, dims), {"min_cluster_size": 15, "min_samples": 5} | options
    assert_same_up_to_ties(HDBSCAN(**options).fit(x), theirs(**options).fit(x))


def test_the_order_of_the_rows_does_not_matter(device):
    order = np.random.default_rng(0).permutation(len(X))
    fitted, shuffled = HDBSCAN().fit(X), HDBSCAN().fit(X[order])
    assert adjusted_rand_score(fitted.labels_[order], shuffled.labels_) == 1
    assert_same_bits(shuffled.probabilities_, fitted.probabilities_[order])


def test_precomputed_distances(device):
    fitted, distances = HDBSCAN().fit(X), cdist(X, X)
    for convert in (np.asarray, scipy.sparse.csr_matrix):
        # Adding the smallest number makes a sparse matrix store its diagonal.
        model = HDBSCAN(metric="precomputed").fit(convert(distances + 5e-324))
        assert_same_clusters(model, fitted)
        assert_same_bits(model.predict(convert(cdist(NEW, X))), fitted.predict(NEW))


def test_missing_distances_separate_clusters(device):
    x = np.random.default_rng(0).normal(size=(400, 2)) + 100 * (np.arange(400) % 2)[:, None]
    graph, distances = kneighbors_graph(x, 30, mode="distance", include_self=True), cdist(x, x)
    distances[distances > 50] = distances[0] = distances[:, 0] = np.inf
    model = HDBSCAN(120, 5, metric="precomputed")
    assert adjusted_rand_score(model.fit_predict(graph), np.arange(400) % 2) == 1
    assert model.fit_predict(distances)[0] == -1
    assert adjusted_rand_score(model.labels_[1:], np.arange(399) % 2) == 1


def test_other_inputs_give_the_same_clusters(device):
    x, new = np.round(X * 100), np.round(NEW * 100)
    expected = HDBSCAN().fit(x)

    def widened(rows):
        return scipy.sparse.hstack([rows, scipy.sparse.csr_matrix((len(rows), 400))])

    def on_device(rows):
        with jax.enable_x64():
            return jnp.asarray(rows)

    for convert in (widened, on_device, lambda rows: rows.astype(np.int64) + 2**60):
        found = HDBSCAN().fit(convert(x))
        assert_same_clusters(found, expected)
        assert_same_bits(found.predict(convert(new)), expected.predict(new))


def test_rows_with_nan_or_inf(device):
    x = X.copy()
    x[0, 0], x[3, 1], x[8], x[9, 0] = np.nan, np.inf, (np.inf, np.nan), -np.inf
    found, expected = (cls(12, 2).fit(x) for cls in (HDBSCAN, theirs))
    assert_same_clusters(found, expected)
    labels, probabilities = found.approximate_predict(x[[0, 3, 8, 9]])
    np.testing.assert_array_equal(labels, [-3, -2, -3, -2])
    np.testing.assert_array_equal(probabilities, [np.nan, 0, np.nan, 0])
    np.testing.assert_array_equal(found.dbscan_clustering(1, 1)[[0, 3, 8, 9]], labels)


def test_copies_of_rows(device):
    x = X[np.arange(400) % 4]
    model = HDBSCAN().fit(x)
    assert_same_clusters(model, theirs().fit(x))
    assert_same_bits(model.approximate_predict(x), (model.labels_, np.ones(400)))
    assert (HDBSCAN().fit_predict(np.ones_like(x)) == -1).all()
    assert (HDBSCAN(allow_single_cluster=True).fit_predict(np.ones_like(x)) == 0).all()


def test_only_noise(device):
    model = HDBSCAN(300, 5, store_centers="both").fit(X)
    assert (model.labels_ == -1).all()
    assert (model.predict(NEW) == -1).all()
    assert model.centroids_.shape == model.medoids_.shape == (0, 2)


def test_centers(device, monkeypatch):
    monkeypatch.setattr(centers, "_MAX_TILE_ROWS", 32)
    options = {"metric": "manhattan", "store_centers": "both"}
    found, expected = (cls(12, 2, **options).fit(X) for cls in (HDBSCAN, theirs))
    np.testing.assert_allclose(found.centroids_, expected.centroids_)
    np.testing.assert_array_equal(found.medoids_, expected.medoids_)
    assert not hasattr(found.set_params(store_centers="centroid").fit(X), "medoids_")


def test_dbscan_clustering(device):
    found, expected = HDBSCAN().fit(X), theirs().fit(X)
    for cut, size in [(0, 1), (0.3, 5), (1.0, 30), (np.inf, 5)]:
        a, b = found.dbscan_clustering(cut, size), expected.dbscan_clustering(cut, size)
        assert adjusted_rand_score(a, b) == 1
        np.testing.assert_array_equal(np.unique(a), np.unique(b))
        np.testing.assert_array_equal(a < 0, b < 0)


def test_a_new_row_joins_its_neighbours_cluster_while_that_exists(device):
    model = HDBSCAN(12, 5).fit(X)
    distances, cores = cdist(NEW, X), np.sort(cdist(X, X))[:, 4]
    expected = []
    for row in distances:
        nearest = row.argsort()[:10]
        weights = np.maximum(np.maximum(row[nearest], cores[nearest]), row[nearest[4]])
        label = model.labels_[nearest[weights.argmin()]]
        members = model.labels_ == label
        # A cluster is born at the lightest edge that leaves it.
        birth = np.maximum(cdist(X, X), np.maximum.outer(cores, cores))[members][:, ~members].min()
        expected.append(label if weights.min() <= birth else -1)
    labels, probabilities = model.approximate_predict(NEW)
    np.testing.assert_array_equal(labels, expected)
    assert 0 < (labels < 0).sum() < 30
    np.testing.assert_array_equal(probabilities == 0, labels < 0)


def test_a_training_row_is_predicted_nearly_as_it_was_fitted(device):
    model = HDBSCAN(12, 5).fit(X)
    labels, probabilities = model.approximate_predict(X)
    np.testing.assert_array_equal(labels, model.labels_)
    # It is its own nearest row, so it falls out of its cluster no earlier than in the fit.
    assert (probabilities >= model.probabilities_).all()
    assert (probabilities == model.probabilities_).mean() > 0.8


def test_the_calls_that_bertopic_makes(device):
    model = HDBSCAN(12, 5)
    model.fit(np.float32(X), y=None)
    assert model.labels_.shape == model.probabilities_.shape == (400,)
    assert set(model.predict(np.float32(NEW[:1]))) <= set(model.labels_)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, X[:0], "0 sample"),
        ({"min_samples": 1}, X[:1], "n_samples=1"),
        ({}, X[:4], r"min_samples \(5\) must be at most"),
        ({}, np.where(np.arange(400)[:, None] < 4, X, np.nan), "4 without NaN or inf"),
        ({}, np.float32([[3e38, 3e38], [-3e38, -3e38]]).repeat(200, axis=0), "overflow float32"),
        ({"min_cluster_size": 1}, X, "min_cluster_size"),
        ({"alpha": 0}, X, "alpha"),
        ({"cluster_selection_epsilon": -1}, X, "cluster_selection_epsilon"),
        ({"cluster_selection_method": "best"}, X, "cluster_selection_method"),
        ({"metric": "precomputed", "store_centers": "medoid"}, X, "Cannot store centers"),
        ({"metric": "precomputed"}, np.triu(cdist(X, X)), "symmetric"),
        ({"metric": "precomputed"}, scipy.sparse.eye(9).tocsr(), "lower min_samples"),
    ],
)
def test_errors(options, x, message):
    with pytest.raises(ValueError, match=message):
        HDBSCAN(**options).fit(x)


@pytest.mark.parametrize(
    ("ends", "message"), [([[0, 3]], "do not fit"), ([[0, 1], [1, 0]], "cycle")]
)
def test_the_hierarchy_refuses_edges_that_are_no_tree(ends, message):
    edges, results = (np.int32(ends), np.ones(len(ends))), (np.empty(3, np.int32), np.empty(3))
    with pytest.raises(ValueError, match=message):
        native.extract_clusters(*edges, (2, 9, 0.0, False, False), *results)


def test_check_estimator():
    results = check_estimator(HDBSCAN(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_a_pickle_predicts_the_same_and_names_only_the_public_class(device):
    fitted = HDBSCAN(store_centers="centroid").fit(X)
    stream = pickle.dumps(fitted)
    names = {x for _, x, _ in pickletools.genops(stream) if isinstance(x, str)}
    assert {name for name in names if name.startswith(("jax", "scipy"))} == {"jaxops.sklearn"}
    for restored in (pickle.loads(stream), copy.deepcopy(fitted)):
        assert_same_clusters(restored, fitted)
        assert_same_bits(restored.approximate_predict(NEW), fitted.approximate_predict(NEW))
        assert_same_bits(restored.dbscan_clustering(0.5), fitted.dbscan_clustering(0.5))


def test_a_stored_pickle_still_loads(device):
    """The file holds ``HDBSCAN(4, 3).fit(x)``. Never replace it."""
    x, new = np.split(np.sin(np.arange(120.0) ** 2).reshape(60, 2).round(4), [45])
    stored = pickle.loads((ROOT / "tests/data/hdbscan-5.pickle").read_bytes())
    fitted = HDBSCAN(4, 3).fit(x)
    assert_same_clusters(stored, fitted)
    assert_same_bits(stored.predict(new), fitted.predict(new))
    assert_same_bits(stored.dbscan_clustering(0.3), fitted.dbscan_clustering(0.3))


def test_new_row_counts_and_settings_compile_nothing(device, compilations):
    HDBSCAN(min_samples=5, alpha=2).fit(X).predict(NEW)
    assert compilations
    compilations.clear()
    HDBSCAN(9, 5, 0.5, 70, alpha=0.7, cluster_selection_method="leaf").fit(X[:333]).predict(NEW[9:])
    assert not compilations


@pytest.mark.usefixtures("ctrl_c_is_handled")
@pytest.mark.parametrize("dims", [6, 17])
def test_ctrl_c_cancels_a_fit_and_keeps_the_previous_one(device, dims):
    model = HDBSCAN().fit(X)
    expected = model.labels_, model.predict(NEW)
    rows = 300_000 if device.platform == "cpu" else 6_000_000
    x = np.random.default_rng(0).standard_normal((rows, dims), np.float32)
    with interrupted_within("spanning_tree"):
        model.fit(x)
    assert_same_bits((model.labels_, model.predict(NEW)), expected)
