"""Times leiden against igraph, on the neighbour graphs of data that resembles single cells."""

import argparse
import random
import sys
import time
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jaxops as jo
from benchmarks import data, harness

NEIGHBORS = 15


def modularity(matrix: Any, labels: np.ndarray[Any, Any], resolution: float) -> float:
    own = np.repeat(labels, np.diff(matrix.indptr))
    total = matrix.data.sum(dtype=np.float64)
    inside = matrix.data.sum(dtype=np.float64, where=own == labels[matrix.indices])
    return float(inside / total - resolution * np.sum((np.bincount(own, matrix.data) / total) ** 2))


def run_jaxops(graph: jo.FuzzyGraph, resolution: float) -> tuple[Any, float]:
    cluster = jax.jit(lambda graph: jo.leiden(graph, jax.random.key(0), resolution=resolution))
    return np.asarray(cluster(graph)), harness.seconds(lambda: cluster(graph))


def run_igraph(matrix: Any, resolution: float) -> tuple[Any, float]:
    """The time leaves out the conversion of the graph."""
    import igraph

    upper = scipy.sparse.triu(matrix)
    graph = igraph.Graph(matrix.shape[0], np.c_[upper.row, upper.col])
    weights = upper.data.tolist()
    random.seed(0)
    started = time.perf_counter()
    found = graph.community_leiden("modularity", weights, resolution, n_iterations=2)
    return np.array(found.membership), time.perf_counter() - started


def compare(graph: jo.FuzzyGraph, resolution: float, with_igraph: bool) -> None:
    matrix = graph.to_scipy()
    print(f"\n{matrix.shape[0]:,} vertices, {matrix.nnz // 2:,} edges, resolution {resolution:g}")

    def report(name: str, labels: Any, seconds: float) -> None:
        quality = f"modularity {modularity(matrix, labels, resolution):.4f}"
        print(f"  {name:<8}{seconds:>9.3f} s  {quality}, {labels.max() + 1:,} communities")
        sys.stdout.flush()

    report("jaxops", *run_jaxops(graph, resolution))
    if with_igraph:
        report("igraph", *run_igraph(matrix, resolution))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leiden", description=__doc__)
    parser.add_argument("cells", nargs="*", type=int, help="default: 1,000,000")
    parser.add_argument("--resolution", nargs="+", type=float, default=[1.0])
    parser.add_argument("--fashion", default="fashion-mnist", help="a folder with its files")
    parser.add_argument("--no-igraph", action="store_true", help="it is slow on large graphs")
    options = parser.parse_args()
    with_igraph = harness.installed("igraph") and not options.no_igraph
    for cells in options.cells or [1_000_000]:
        points, _ = data.warped_components(options.fashion, cells)
        graph = jo.fuzzy_graph(jo.knn(points, NEIGHBORS - 1, recall_target=0.95))
        for resolution in options.resolution:
            compare(graph, resolution, with_igraph)


if __name__ == "__main__":
    main()
