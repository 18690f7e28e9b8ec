"""Graphs to cluster, and what every result of leiden must satisfy."""

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

import jaxops as jo


def undirected(count, sources, targets, weights=1.0):
    weights = np.broadcast_to(np.float32(weights), np.shape(sources))
    directed = scipy.sparse.csr_matrix((weights, (sources, targets)), (count, count))
    return directed + directed.T


def chain(count, weights=1.0):
    return undirected(count, np.arange(count - 1), np.arange(1, count), weights)


def star(count):
    return undirected(count, np.zeros(count - 1, int), np.arange(1, count))


def cliques(sizes, weights=None):
    weights = np.ones(len(sizes)) if weights is None else weights
    blocks = [weight * (1 - np.eye(size)) for size, weight in zip(sizes, weights, strict=True)]
    return scipy.sparse.csr_matrix(scipy.linalg.block_diag(*blocks))


def planted(rng, count, degree, mixing, groups=30):
    """As in the LFR benchmark, degrees and group sizes have heavy tails. The share `mixing` of the
    edges ignores the groups."""
    shares = rng.pareto(2, groups) + 1
    labels = np.sort(rng.choice(groups, count, p=shares / shares.sum()))
    stubs = np.repeat(np.arange(count), np.int32((rng.pareto(2, count) + 1) * degree / 4 + 0.5))
    first, end = (np.searchsorted(labels[stubs], labels[stubs], side) for side in ("left", "right"))
    is_mixed = rng.random(len(stubs)) < mixing
    partners = rng.integers(np.where(is_mixed, 0, first), np.where(is_mixed, len(stubs), end))
    names = rng.permutation(count)
    return undirected(count, names[stubs], names[stubs[partners]])


def with_hubs(rng, count, degrees):
    """A sparse random graph, whose first vertices have the given numbers of further edges."""
    sources = np.r_[np.repeat(np.arange(len(degrees)), degrees), np.arange(count), np.arange(count)]
    ends = [rng.choice(count, degree, replace=False) for degree in [*degrees, count, count]]
    return undirected(count, sources, np.concatenate(ends), rng.random(len(sources)))


def modularity(matrix, labels, resolution=1.0):
    edges, labels = matrix.tocoo(), np.asarray(labels)
    shares = edges.data / edges.data.sum(dtype=np.float64)
    volumes = np.bincount(labels[edges.row], shares)
    return shares[labels[edges.row] == labels[edges.col]].sum() - resolution * (volumes**2).sum()


def ranked(labels):
    """Renumbers from the largest community to the smallest, and then by the lowest vertex."""
    _, first, inverse, sizes = np.unique(labels, True, True, True)
    return np.argsort(np.lexsort((first, -sizes)))[inverse].astype(np.int32)


def assert_connected_and_ranked(matrix, labels):
    edges, labels = matrix.tocoo(), np.asarray(labels)
    inside = (labels[edges.row] == labels[edges.col]) & (edges.data > 0)
    ends = edges.row[inside], edges.col[inside]
    pieces = connected_components(scipy.sparse.csr_matrix((inside[inside], ends), matrix.shape))[1]
    np.testing.assert_array_equal(labels, ranked(pieces), strict=True)


def cluster(matrix, seed=0, **options):
    key = np.uint32([0, seed])
    labels = np.asarray(jo.leiden(jo.FuzzyGraph.from_scipy(matrix), key, **options))
    assert_connected_and_ranked(matrix, labels)
    return labels
