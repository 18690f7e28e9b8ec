"""The spanning tree of mutual reachability has exactly the edges of Kruskal's, ties included."""

import numpy as np
import pytest

from tests.support import hard_data, oracles
from tests.support.compare import assert_same_bits
from tests.support.spanning_trees import build, check_spanning_tree

# The tree serves the first, and the screen and the scan serve the second.
each_method = pytest.mark.parametrize("dims", [3, 40], ids=["tree", "scan"])


def islands(rows, dims, dtype=np.float32, count=7):
    """Clusters of unequal widths that no list of neighbours leaves, so that rows must search."""
    rng = np.random.default_rng([rows, dims])
    labels = rng.integers(count, size=rows)
    noise = rng.normal(size=(rows, dims)) * 0.6 ** labels[:, None]
    return (4 * rng.normal(size=(count, dims))[labels] + noise).astype(dtype)


@each_method
@pytest.mark.parametrize("kind", hard_data.ALL)
def test_hard_data(device, kind, dims):
    check_spanning_tree(hard_data.make(kind, 280, dims), 4)


def test_a_distance_that_two_methods_round_differently(device):
    """The screen cannot resolve these clusters, so the scan computes its candidates again."""
    rng = np.random.default_rng(0)
    x = 1e3 * rng.normal(size=(10, 70)).repeat(40, axis=0) + 1e-3 * rng.normal(size=(400, 70))
    check_spanning_tree(x, 4)


@pytest.mark.each_instruction_set
@each_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan"])
def test_metrics(device, metric, dtype, dims):
    x = islands(330, dims, dtype)
    x[5:7], x[9, 0] = 0, np.nan
    check_spanning_tree(x, 4, metric)


@each_method
@pytest.mark.parametrize(("min_samples", "alpha"), [(1, None), (4, 0.4), (4, 1.7), (150, None)])
def test_min_samples_and_alpha(device, min_samples, alpha, dims):
    check_spanning_tree(islands(290, dims), min_samples, alpha=alpha)


@each_method
def test_ties_between_clusters(device, dims):
    rng = np.random.default_rng(0)
    x = 9 * rng.integers(2, size=(400, 1)) + rng.integers(2, size=(400, dims))
    check_spanning_tree(x.astype(np.float32), 4)


@each_method
@pytest.mark.parametrize("rows", [3, 4, 32])
def test_few_rows(device, rows, dims):
    assert len(check_spanning_tree(islands(rows, dims), 4).ends) == (rows - 1 if rows >= 4 else 0)


@pytest.mark.parametrize(
    ("dims", "metric"), [(2, "euclidean"), (16, "euclidean"), (17, "manhattan")]
)
def test_several_levels_tiles_and_chunks(device, dims, metric):
    """In 16 dimensions the tree opens so many leaves that it gives way to the scan."""
    check_spanning_tree(islands(2100, dims, count=25), 4, metric)


def test_the_widest_tree(device):
    check_spanning_tree(islands(330, 16), 4, "cosine")


def test_precomputed_distances_with_gaps(device):
    x = islands(150, 3)
    distances = oracles.distances(x, x, "euclidean").astype(np.float32).round(1)
    distances[distances > 5], distances[distances == 0] = np.inf, -0.0
    assert 100 < len(check_spanning_tree(distances, 4, "precomputed").ends) < 149


@pytest.mark.parametrize("metric", ["correlation", "hellinger", "haversine", "chebyshev"])
@pytest.mark.parametrize("alpha", [None, 0.5])
def test_metrics_without_a_kernel_of_their_own(device, metric, alpha):
    x = abs(islands(90, 2 if metric == "haversine" else 6, np.float64)) / 9
    x[3, 1] = np.inf
    check_spanning_tree(x, 4, metric, alpha)


def test_the_reference_breaks_ties_as_the_kernel_does(device):
    x = np.round(islands(200, 3))
    x[0] = np.nan
    native, reference = (build(x, 4, "manhattan", 2, which) for which in ("native", "xla"))
    assert_same_bits(reference, native)


def test_the_tree_and_the_scan_agree_on_many_rows(device):
    """Columns of zeros change only the method. Rounding makes ties for threads to race on."""
    x = np.round(8 * islands(8000 if device.platform == "cpu" else 300_000, 3, count=20))
    assert_same_bits(build(np.pad(x, ((0, 0), (0, 17))), 4), build(x, 4))
