"""The flat clusters of a spanning tree. This stage is sequential, and runs on the host."""

from typing import NamedTuple

import numpy as np

from jaxops._core import native
from jaxops._core.narrowing import HostArray
from jaxops._ops.hdbscan.spanning_tree import SpanningTree


class Selection(NamedTuple):
    """The struct of the same name in cuda/ops/hdbscan/hierarchy.h."""

    min_cluster_size: int
    max_cluster_size: int
    epsilon: float
    leaves: bool
    allows_single_cluster: bool


class Clusters(NamedTuple):
    labels: HostArray
    probabilities: HostArray
    lifetimes: HostArray
    """For each label, the densities at which its cluster is born and dies."""


def extract_clusters(tree: SpanningTree, selection: Selection) -> Clusters:
    """``tree`` holds NumPy arrays without padding. A row that no edge touches is noise."""
    labels, probabilities = np.empty(len(tree.cores), np.int32), np.empty(len(tree.cores))
    ends, weights = np.ascontiguousarray(tree.ends, np.int32), tree.weights.astype(np.float64)
    lifetimes = native.extract_clusters(ends, weights, tuple(selection), labels, probabilities)
    return Clusters(labels, probabilities, np.reshape(lifetimes, (-1, 2)))
