"""Searches that are large enough to group their rows and prune tiles.

Rows in a low-dimensional subspace test the bound hardest, since neighbouring groups touch.
They also let a k-d tree check every query.
"""

import numpy as np
import pytest
from scipy.spatial import KDTree

from jaxops._ops.knn.local import SCANNED
from tests.support import hard_data, oracles
from tests.support.compare import assert_exact
from tests.support.searching import search_in_detail

DIMS, K = 18, 6


def min_grouped_rows(device):
    """About the smallest number of rows that the device groups."""
    return 178_000 if device.platform == "gpu" else 66_000


def embedded(points, dims=DIMS):
    """The same points in more dimensions."""
    rng = np.random.default_rng(0)
    return points @ np.linalg.qr(rng.normal(size=(dims, points.shape[1])))[0].T


def plane(seed, rows, dims=DIMS):
    return embedded(np.random.default_rng(seed).random((rows, 2)), dims).astype(np.float32)


def nearest_by_tree(data, k, queries=None, where=None):
    """As ``oracles.knn``, for data with no more than a few ties."""
    kept = np.flatnonzero(np.isfinite(data).all(axis=1) & (True if where is None else where))
    query_rows = data[kept] if queries is None else queries
    distances, indices_in_kept = KDTree(data[kept]).query(query_rows, k + 5, workers=-1)
    distances, indices = distances.astype(data.dtype), kept[indices_in_kept]
    if queries is None:
        distances[indices == kept[:, None]] = np.inf
    order = np.lexsort((indices, distances), axis=1)[:, :k]
    found = [np.take_along_axis(x, order, axis=1) for x in (distances, indices)]
    if queries is not None:
        return found
    expected = np.full((len(data), k), np.inf, data.dtype), np.full((len(data), k), -1)
    expected[0][kept], expected[1][kept] = found
    return expected


def check(data, k=K, min_pruned=0.3, **options):
    neighbors, candidates, pruned = search_in_detail(data, k, **options)
    assert_exact(neighbors, nearest_by_tree(data, k, **options))
    assert pruned > min_pruned
    assert np.mean(candidates == SCANNED) < 0.01


def check_a_sample(data, metric="euclidean"):
    """Returns the fraction of the tile pairs that were pruned."""
    neighbors, _, pruned = search_in_detail(data, K, metric=metric, include_self=True)
    sample = np.arange(7, len(data), 400)
    distances, indices = oracles.knn(data, K, data[sample], metric)
    # Among duplicates, the row itself comes first in knn, but the oracle orders by index.
    np.testing.assert_allclose(neighbors.distances[sample], distances, rtol=2.0**-23)
    is_single = distances[:, 1] > 0
    np.testing.assert_array_equal(neighbors.indices[sample][is_single], indices[is_single])
    return pruned


def test_a_plane(any_gpu):
    check(plane(0, min_grouped_rows(any_gpu)))


def test_sorted_rows_far_from_the_origin(device, x64):
    points = np.random.default_rng(0).random((min_grouped_rows(device), 2))
    check(1e30 * (embedded(points[np.argsort(points[:, 0])]) + 1e3))


def test_clusters_of_unequal_size_and_width_among_outliers(any_gpu):
    rows = min_grouped_rows(any_gpu)
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.geometric(0.15, rows), 30)
    widths = rng.uniform(0.3, 1, 31)[labels, None]
    points = 6 * rng.normal(size=(31, 5))[labels] + widths * rng.normal(size=(rows, 5))
    points[:30] = 15 * rng.normal(size=(30, 5))
    check(embedded(points).astype(np.float32))


def test_separate_queries(any_gpu):
    rows = min_grouped_rows(any_gpu)
    check(plane(0, rows + 3000), queries=1.1 * plane(1, rows))


def test_inactive_and_clipped_rows(device):
    rows = min_grouped_rows(device)
    data = plane(0, rows)
    data[5::1000, 3], data[:3] = np.nan, data[:3] * np.float32([[1e3], [1e6], [1e12]])
    where = np.random.default_rng(0).random(rows) < 0.6
    neighbors, _, pruned = search_in_detail(data, K, where=where)
    # The three far rows are skipped: the whole plane ties in distance from them.
    assert_exact(
        type(neighbors)(*(x[3:] for x in neighbors)),
        [x[3:] for x in nearest_by_tree(data, K, where=where)],
    )
    assert pruned > 0.2


@pytest.mark.parametrize("kept", [0, 5, 300])
def test_few_rows_are_active(device, kept):
    rows = min_grouped_rows(device)
    data, where = plane(0, rows), np.arange(rows) < kept
    neighbors, _, _ = search_in_detail(data, K, where=where)
    expected = oracles.knn(data[:400], K, where=where[:400])
    assert_exact(type(neighbors)(*(x[:400] for x in neighbors)), expected)
    assert (neighbors.indices[400:] == -1).all()


def test_cosine_with_zero_rows_and_duplicates(device):
    data = plane(0, min_grouped_rows(device)) + np.float32(np.arange(DIMS) == 0)
    data[1000:9000:2] = data[1001:9000:2]
    data[11::3000] = 0
    assert check_a_sample(data, "cosine") > 0.2


def test_rows_without_structure_stay_shuffled(device):
    data = hard_data.normal(np.random.default_rng(0), min_grouped_rows(device), DIMS).astype(
        np.float32
    )
    assert check_a_sample(data) == 0


def test_the_same_rows_are_scanned_each_time(device):
    data = hard_data.clustered(np.random.default_rng(0), min_grouped_rows(device), DIMS).astype(
        np.float32
    )
    data[:300] = data[0]
    (_, first, pruned), (_, second, _) = (
        search_in_detail(data, K, scans_ties=True) for _ in range(2)
    )
    assert pruned > 0.3
    assert (first[:300] == SCANNED).all()
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("rows", "dims", "k"), [(95_000, 230, K), (178_000, DIMS, 40)])
def test_many_dimensions_and_long_lists(any_gpu, rows, dims, k):
    if any_gpu.platform != "gpu":
        pytest.skip("too large for a CPU test")
    check(plane(0, rows, dims), k)
