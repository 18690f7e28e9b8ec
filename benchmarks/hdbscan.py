"""Times warm fits of ``HDBSCAN(50, min_samples=10)``, from NumPy to NumPy, beside its peers.

Run ``python -m benchmarks.hdbscan [workloads]``. A workload is ``set:rows:columns[:metric]``.
"""

import argparse
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import sklearn.cluster
from sklearn.metrics import adjusted_rand_score

import jaxops as jo
from benchmarks import data, harness
from benchmarks.graphs import images
from jaxops.sklearn import HDBSCAN

MIN_CLUSTER_SIZE, MIN_SAMPLES = 50, 10
WARM_UP_ROWS = 2000
MAX_QUADRATIC_TERMS = 2e10
"""scikit-learn compares all pairs of rows, so it runs only up to this many terms."""
WORKLOADS = (
    "pca:1000000:5",
    "pca:50000:5",
    "umap:1000000:5",
    "grid:1000000:2",
    "copies:1000000:5",
    "clusters:1000000:5",
    "skewed:1000000:5",
    "pca:1000000:5:manhattan",
    "pca:1000000:5:cosine",
    "pca:100000:50",
    "clusters:100000:384:cosine",
)
SETS = "pca", "umap", "normal", "clusters", "skewed", "grid", "copies"


def make(name: str, rows: int, columns: int, fashion: str) -> Any:
    if name in ("pca", "umap"):
        components = np.concatenate(list(images.components(fashion, rows)))
        if name == "pca":
            return components[:, :columns]
        return jo.umap(components, jax.random.key(0), n_components=columns, min_dist=0.0)
    if name == "grid":
        return np.floor(
            jax.random.uniform(jax.random.key(0), (rows, columns)) * rows ** (1 / columns)
        )
    x, labels = map(np.asarray, data.clusters(rows, columns))
    if name == "clusters":  # They are far apart, so no list of neighbours leaves a cluster.
        return x + 30 * np.asarray(data.normal(100, columns))[labels]
    if name == "skewed":  # The densities span many orders of magnitude.
        return x * 1.1 ** -labels[:, None]
    return x[np.arange(rows) % (rows // 500)] if name == "copies" else data.normal(rows, columns)


def contenders(x: Any, metric: str) -> Iterator[tuple[str, Any]]:
    settings: Any = {"min_cluster_size": MIN_CLUSTER_SIZE, "min_samples": MIN_SAMPLES}
    yield "jaxops", HDBSCAN(**settings, metric=metric)
    if len(x) * x.size <= MAX_QUADRATIC_TERMS and metric != "cosine":
        yield "scikit-learn", sklearn.cluster.HDBSCAN(**settings, metric=metric, copy=True)
    settings["min_samples"] -= 1  # The others do not count a row among its own samples.
    for peer in ("fast_hdbscan", "cuml"):
        if harness.installed(peer) and metric == "euclidean":
            yield peer, importlib.import_module(peer).HDBSCAN(**settings)


def timed(call: Callable[[Any], Any], x: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call(x)
    return time.perf_counter() - started, result


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hdbscan", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"sets: {', '.join(SETS)}")
    parser.add_argument("--fashion", default="fashion-mnist", help="Fashion-MNIST's folder")
    parser.add_argument("--skip", nargs="*", default=[], help="the peers to leave out")
    options = parser.parse_args(arguments)
    device = jax.devices()[0].device_kind if harness.on_gpu() else f"{harness.cores()} cores"
    print(f"{device}: seconds, ratio, clusters, share of noise, and adjusted Rand index to ours")
    for workload in options.workloads:
        name, rows, columns, metric = [*workload.split(":"), "euclidean"][:4]
        if name not in SETS:
            parser.error(f"there is no set {name!r}")
        x = np.ascontiguousarray(make(name, int(rows), int(columns), options.fashion), np.float32)
        results = []
        for library, model in contenders(x, metric):
            if library in options.skip:
                continue
            model.fit(x if library == "jaxops" else x[:WARM_UP_ROWS])
            results.append(timed(model.fit_predict, x))
            (ours, our_labels), (seconds, labels) = results[0], results[-1]
            print(
                f"{workload:28}{library:14}{seconds:9.3f}{seconds / ours:8.1f}{labels.max() + 1:7}"
                f"{np.mean(labels < 0):7.3f}{adjusted_rand_score(our_labels, labels):8.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
