"""The KMeans estimator against scikit-learn's."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn import cluster
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from jaxops.sklearn import KMeans, _programs
from tests.support.interrupts import interrupted_within
from tests.support.processes import ROOT

X = load_digits().data + np.random.default_rng(0).uniform(size=(1797, 64))


def test_check_estimator():
    # As in scikit-learn, a repeated row is drawn with other random numbers than a weighted one.
    names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    expected = dict.fromkeys(names, "the random start differs")
    results = check_estimator(KMeans(2, max_iter=5), expected_failed_checks=expected, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("convert", [np.asarray, np.float32, jnp.asarray, scipy.sparse.csr_array])
def test_it_matches_scikit_learn_from_the_same_start(device, convert):
    weights = np.random.default_rng(1).integers(4, size=1500)
    ours = KMeans(10, init=X[:10], tol=0).fit(convert(X[:1500]), sample_weight=weights)
    peer = cluster.KMeans(10, init=X[:10], tol=0).fit(X[:1500], sample_weight=weights)
    ours = pickle.loads(pickle.dumps(ours))
    np.testing.assert_array_equal(ours.labels_, peer.labels_)
    np.testing.assert_array_equal(ours.predict(convert(X[1500:])), peer.predict(X[1500:]))
    np.testing.assert_allclose(ours.cluster_centers_, peer.cluster_centers_, rtol=1e-6)
    np.testing.assert_allclose(ours.inertia_, peer.inertia_, rtol=1e-6)
    np.testing.assert_allclose(ours.score(convert(X[1500:])), peer.score(X[1500:]), rtol=1e-6)
    np.testing.assert_allclose(ours.transform(convert(X[1500:])), peer.transform(X[1500:]), 1e-5)
    assert ours.n_iter_ in (peer.n_iter_, peer.n_iter_ - 1)  # Rows of weight 0 move no center.


def test_more_starts_keep_the_best_and_other_row_counts_compile_nothing(device):
    first = KMeans(30, random_state=0).fit(X)
    compiled = _programs._program.cache_info().misses
    assert KMeans(30, n_init=20, random_state=0).fit(X).inertia_ < first.inertia_
    np.testing.assert_array_equal(KMeans(30, random_state=0).fit_predict(X), first.labels_)
    assert len(KMeans(30).fit_predict(X[:1234])) == 1234
    assert _programs._program.cache_info().misses == compiled


@pytest.mark.usefixtures("ctrl_c_is_handled")
def test_ctrl_c_cancels_a_fit_and_keeps_the_previous_one(device):
    model = KMeans(10).fit(X)
    labels, rows = model.labels_, 200_000 if device.platform == "cpu" else 4_000_000
    x = np.random.default_rng(0).standard_normal((rows, 16), np.float32)
    with interrupted_within("kmeans_iterations"):
        model.set_params(n_clusters=2000, init=x[:2000], max_iter=10**9, tol=0).fit(x)
    np.testing.assert_array_equal(model.predict(X), labels)


def test_a_stored_pickle_still_loads(device):
    """The file holds ``KMeans(4, init=x[:4]).fit(x)``. Never replace it."""
    x, new = np.split(np.sin(np.arange(120.0) ** 2).reshape(60, 2).round(4), [45])
    stored = pickle.loads((ROOT / "tests/data/kmeans-5.pickle").read_bytes())
    peer = cluster.KMeans(4, init=x[:4]).fit(x)
    assert stored.get_params().keys() == peer.get_params().keys()
    np.testing.assert_array_equal(stored.labels_, peer.labels_)
    np.testing.assert_array_equal(stored.predict(new), peer.predict(new))
    np.testing.assert_allclose(stored.transform(new), peer.transform(new), rtol=1e-9)


def test_a_function_as_init_and_too_few_distinct_rows():
    model = KMeans(3, init=lambda x, k, random_state: x[:k], n_init=1)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        assert model.fit_predict(X[[0, 1, 0, 1]]).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"n_clusters": 21}, "n_samples=20 should be >= n_clusters=21"),
        ({"init": "kmeans"}, r"init.*'k-means\+\+'"),
        ({"init": X[:3]}, r"init.*\(8, 64\).*\(3, 64\)"),
        ({"n_init": 0}, "n_init"),
        ({"max_iter": 0}, "max_iter"),
        ({"algorithm": "full"}, "algorithm"),
    ],
)
def test_bad_parameters(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        KMeans(**options).fit(X[:20])
