"""The centres of clusters, with each row weighted by its probability."""

import numpy as np
import scipy.sparse
from jax import Array

from jaxops._core.narrowing import HostArray
from jaxops._core.padding import capacity_for
from jaxops._ops.distances.metrics import AnyMetric
from jaxops._ops.distances.pairwise import pairwise_distances
from jaxops.sklearn._programs import run

_MAX_TILE_ROWS = 4096


def memberships(labels: HostArray, probabilities: HostArray) -> scipy.sparse.csr_matrix:
    """A row for each cluster, with the probabilities of its members."""
    (members,) = np.nonzero(labels >= 0)
    shape = max(labels.max() + 1, 0), len(labels)
    return scipy.sparse.csr_matrix((probabilities[members], (labels[members], members)), shape)


def centroids(x: HostArray, weights: scipy.sparse.csr_matrix) -> HostArray:
    return (weights @ x) / np.asarray(weights.sum(axis=1))


def medoids(x: HostArray, weights: scipy.sparse.csr_matrix, metric: AnyMetric) -> HostArray:
    found = [row.indices[_medoid(x[row.indices], row.data, metric)] for row in weights]
    return x[found].astype(np.float64)


def _medoid(x: HostArray, weights: HostArray, metric: AnyMetric) -> int:
    """Sums the distances in square tiles of a few sizes, so that clusters share their programs."""
    count, side = len(x), min(capacity_for(len(x)), _MAX_TILE_ROWS)
    padding = 0, -count % side
    tiles = np.pad(x, (padding, (0, 0)), mode="edge").reshape(-1, side, x.shape[1])
    columns = list(zip(tiles, np.pad(weights, padding).reshape(-1, side), strict=True))
    sums = [
        sum(np.asarray(run(_weighted_sums, tile, *others, metric=metric)) for others in columns)
        for tile in tiles
    ]
    return int(np.hstack(sums)[:count].argmin())


def _weighted_sums(x: Array, y: Array, weights: Array, *, metric: AnyMetric) -> Array:
    distances = pairwise_distances(x, y, metric=metric)  # type: ignore[arg-type]
    return (distances * weights[None]).sum(axis=1)
