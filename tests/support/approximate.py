"""Data with structure, and the checks that every approximate result must pass."""

import numpy as np

import jaxops as jo
from jaxops._ops.knn.local import APPROXIMATED
from tests.support import oracles
from tests.support.searching import search_in_detail

CHECKED = 100


def manifold(rng, rows, dims, intrinsic=6):
    """A curved surface of a few dimensions."""
    return np.sin(rng.normal(size=(rows, intrinsic)) @ rng.normal(size=(intrinsic, dims)) / 3)


def recall_of(found, data, k, queries=None, metric="euclidean", include_self=False, where=None):
    """Checks the lists, and returns their recall."""
    distances, indices = map(np.asarray, found)
    rows = data if queries is None else queries
    is_usable = np.isfinite(data).all(axis=1) & (True if where is None else where)
    is_active = is_usable if queries is None else np.isfinite(queries).all(axis=1)
    assert (indices[~is_active] == -1).all()
    assert (distances[~is_active] == np.inf).all()
    assert (indices[is_active] >= 0).all()
    assert is_usable[indices[is_active]].all()
    assert (np.diff(np.sort(indices[is_active]), axis=1) > 0).all()
    assert (np.diff(distances[is_active, include_self:], axis=1) >= 0).all()
    if queries is None:
        is_own = (indices == np.arange(len(data))[:, None])[is_active]
        assert (is_own == (np.arange(k) < include_self)).all()

    # NumPy checks the distances of a sample, and those of the exact search that scores all rows.
    options = {"queries": queries, "metric": metric, "include_self": include_self, "where": where}
    radii = np.asarray(jo.knn(data, k, **options).distances)[:, -1]
    sample = np.random.default_rng(7).permutation(np.flatnonzero(is_active))[:CHECKED]
    matrix = oracles.distances(rows[sample], data, metric).astype(distances.dtype)
    tolerance = 1e-9 if distances.dtype == np.float64 else 2e-7
    listed = np.take_along_axis(matrix, indices[sample], axis=1)
    np.testing.assert_allclose(distances[sample], listed, rtol=tolerance)
    matrix[:, ~is_usable] = np.inf
    if queries is None:
        matrix[np.arange(len(sample)), sample] = -np.inf if include_self else np.inf
    np.testing.assert_allclose(radii[sample], np.partition(matrix, k - 1)[:, k - 1], rtol=tolerance)
    return np.mean((distances <= radii[:, None])[is_active, include_self:])


def check_approximate(data, k, target=0.95, leaf_rows=48, max_share=0.35, **options):
    """Checks that the search meets the target on few of the pairs, and returns its result."""
    static = {"recall_target": target, "leaf_rows": leaf_rows}
    found, methods, unvisited = search_in_detail(data, k, **options, **static)
    assert np.mean(methods == APPROXIMATED) > 0.99, np.unique(methods, return_counts=True)
    assert 1 - unvisited < max_share, unvisited
    assert (recall := recall_of(found, data, k, **options)) >= target, recall
    return found
