"""Builds the spanning tree of each kind of ``X``, and brings it to the host."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse import csgraph

from jaxops._core.checks import Checks
from jaxops._core.narrowing import HostArray
from jaxops._ops.distances.metrics import AnyMetric, Metric
from jaxops._ops.distances.points import as_floats
from jaxops._ops.hdbscan.spanning_tree import SpanningTree, spanning_tree
from jaxops.sklearn._background import to_host
from jaxops.sklearn._device_rows import DeviceRows
from jaxops.sklearn._programs import run
from jaxops.sklearn._sparse import nearest_stored


def tree_of_rows(
    check: Checks, rows: DeviceRows, metric: AnyMetric, min_samples: int, alpha: float
) -> SpanningTree:
    """It has no edge of infinite weight, so it may be a forest."""
    if metric == Metric.PRECOMPUTED and not run(_is_symmetric, rows.values):
        raise check.value_error(
            "the precomputed X must be symmetric and hold no NaN; use inf for a missing distance"
        )
    scale = None if alpha == 1 else np.float64(alpha)
    tree = run(
        _build, rows.values, np.int64(rows.rows), scale, min_samples=min_samples, metric=metric
    )
    cores, weights, ends = map(to_host, tree)
    edges = weights.searchsorted(weights.dtype.type(np.inf))
    return SpanningTree(cores[: rows.rows], weights[:edges], ends[:edges])


def tree_of_graph(check: Checks, matrix: Any, min_samples: int, alpha: float) -> SpanningTree:
    """For sparse precomputed distances, whose stored entries are the only edges."""
    if np.isnan(matrix.data).any():
        raise check.value_error("the precomputed X holds NaN; leave out a missing distance")
    cores = nearest_stored(check, matrix, min_samples, exclude_self=False, setting="min_samples")
    cores, entries = cores[0][:, -1], matrix.tocoo()
    low, high = np.minimum(entries.row, entries.col), np.maximum(entries.row, entries.col)
    weights = np.maximum(entries.data / alpha, np.maximum(cores[low], cores[high]))
    order = np.lexsort((high, low, entries.data, weights))
    # SciPy gets the edges' ranks, since it drops weights of 0 and has no rule for ties.
    ranks = np.arange(1.0, len(order) + 1), (entries.row[order], entries.col[order])
    kept = csgraph.minimum_spanning_tree(scipy.sparse.csr_matrix(ranks, matrix.shape)).data
    edges = order[np.sort(kept).astype(np.intp) - 1]
    edges = edges[weights[edges] < np.inf]
    return SpanningTree(cores, weights[edges], np.stack([low[edges], high[edges]], axis=1))


def components(rows: int, ends: HostArray) -> HostArray:
    """Numbers the sets of rows that these edges connect."""
    graph = scipy.sparse.coo_matrix((np.ones(len(ends), bool), ends.T), (rows, rows))
    return csgraph.connected_components(graph, directed=False)[1]


def joined(forest: SpanningTree) -> SpanningTree:
    """Connects the trees of a forest by edges of infinite weight."""
    rows = len(forest.cores)
    if len(forest.weights) == rows - 1:
        return forest
    numbers = components(rows, forest.ends)
    _, firsts, sizes = np.unique(numbers, return_index=True, return_counts=True)
    # From the largest tree down, so that several small ones never add up to a cluster.
    hub, *others = firsts[np.argsort(-sizes, kind="stable")]
    ends = np.sort([(hub, other) for other in others], axis=1)
    weights = np.pad(forest.weights, (0, len(ends)), constant_values=np.inf)
    return SpanningTree(forest.cores, weights, np.vstack([forest.ends, ends], dtype=np.int32))


def _build(data: Array, rows: Array, alpha: Array | None, **static: Any) -> SpanningTree:
    (data,) = as_floats(Checks("sklearn.HDBSCAN"), static["metric"], None, data)
    return spanning_tree(data, rows, alpha, **static)


def _is_symmetric(distances: Array) -> Array:
    """Up to the rounding of distances that came from a matrix product."""
    tolerance = np.sqrt(np.finfo(distances.dtype).eps)
    return jnp.allclose(distances, distances.T, rtol=10 * tolerance, atol=1e-9)
