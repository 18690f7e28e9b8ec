"""Checks HDBSCAN's spanning tree against SciPy's, on the full matrix of mutual reachability."""

import jax
import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from jaxops._core.padding import capacity_for
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.hdbscan.spanning_tree import SpanningTree, spanning_tree
from jaxops.sklearn._device_rows import pad_to
from jaxops.sklearn._programs import run
from tests.support import oracles


def build(x, min_samples, metric="euclidean", alpha=None, implementation=None):
    """The tree without its padding. The padding of the rows is near them, so a leak would show."""
    padded = x if metric == "precomputed" else pad_to(capacity_for(len(x)), x, x[0])
    options = {"metric": Metric[metric.upper()], "implementation": implementation}
    operands = padded, np.int64(len(x)), alpha and np.float64(alpha)
    cores, weights, ends = jax.device_get(
        run(spanning_tree, *operands, min_samples=min_samples, **options)
    )
    edges = np.isfinite(weights).sum()
    assert (ends[edges:] == -1).all()
    assert (cores[len(x) :] == np.inf).all()
    return SpanningTree(cores[: len(x)], weights[:edges], ends[:edges])


def oracle(x, min_samples, metric="euclidean", alpha=None):
    """Kruskal's tree, for edges in the order of their weights, their distances and their ends."""
    distances = x if metric == "precomputed" else oracles.distances(x, x, metric)
    with np.errstate(over="ignore"):
        distances = np.nan_to_num(distances, nan=np.inf, posinf=np.inf).astype(x.dtype)
    padded = np.pad(distances, ((0, 0), (0, min_samples)), constant_values=np.inf)
    cores = np.sort(padded, axis=1)[:, min_samples - 1]
    scaled = (cores.astype(np.float64) * (alpha or 1)).astype(x.dtype)
    low, high = np.triu_indices(len(x), 1)
    weights = np.maximum(distances[low, high], np.maximum(scaled[low], scaled[high]))
    order = np.lexsort((distances[low, high], weights))
    order = order[np.isfinite(weights[order])]
    ranks = np.arange(1.0, len(order) + 1), (low[order], high[order])
    kept = csgraph.minimum_spanning_tree(scipy.sparse.csr_matrix(ranks, distances.shape)).data
    edges = order[np.sort(kept).astype(int) - 1]
    ends = np.stack([low[edges], high[edges]], axis=1)
    return SpanningTree(cores, weights[edges].astype(np.float64) / (alpha or 1), ends)


def check_spanning_tree(x, min_samples, metric="euclidean", alpha=None, implementation=None):
    found = build(x, min_samples, metric, alpha, implementation)
    expected = oracle(x, min_samples, metric, alpha)
    # Two float64 sums differ in their last bits, and can then order near ties differently.
    tolerance = 1e-12 if x.dtype == np.float64 else 2e-7
    np.testing.assert_allclose(found.cores, expected.cores, rtol=tolerance)
    np.testing.assert_allclose(found.weights, expected.weights, rtol=tolerance)
    if x.dtype == np.float32:
        np.testing.assert_array_equal(found.ends, expected.ends)
    graph = scipy.sparse.coo_matrix((np.ones(len(found.ends)), found.ends.T), (len(x), len(x)))
    assert csgraph.connected_components(graph, directed=False)[0] == len(x) - len(found.ends)
    return found
