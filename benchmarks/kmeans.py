"""Benchmarks kmeans on images and their principal components. The peers get the same start."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops as jo
from benchmarks import harness
from benchmarks.graphs import images
from benchmarks.harness import Contender, Workload

ITERATIONS = 20


def _peers(x: Array, start: Array) -> Iterator[Contender]:
    options: Any = {"n_clusters": len(start), "n_init": 1, "max_iter": ITERATIONS, "tol": 0}
    if harness.on_gpu() and harness.installed("cuml"):
        import cuml
        import cupy

        rows, options["init"], options["tol"] = cupy.asarray(x), cupy.asarray(start), 1e-30
        yield Contender("cuML", lambda: [cuml.KMeans(**options).fit(rows).cluster_centers_.get()])
    if (torch := harness.gpu_torch()) and harness.installed("flashlib"):
        from flashlib.primitives.kmeans import flash_kmeans

        def flash(rows: Any, first: Any) -> list[Any]:
            options = {"max_iters": ITERATIONS, "init_centroids": first.clone()}
            return [flash_kmeans(rows, len(first), **options)[1]]

        tensors = [torch.from_dlpack(part) for part in jax.block_until_ready((x, start))]
        yield Contender("FlashLib", partial(flash, *tensors))
        yield Contender("FlashLib, float16", partial(flash, *(part.half() for part in tensors)))
    if not harness.on_gpu() and harness.installed("sklearn"):
        from sklearn.cluster import KMeans

        model, on_host = KMeans(init=np.array(start), **options), np.array(x)
        yield Contender("scikit-learn", lambda: [model.fit(on_host).cluster_centers_])


def _workload(make: Callable[..., Iterator[Array]], fashion: str, rows: int, k: int) -> Workload:
    x = jnp.concatenate(list(make(fashion, rows)))
    start, key = x[:k], jax.random.key(0)

    def fit(x: Array, init: Array | str = "k-means++") -> jo.KMeansResult:
        return jo.kmeans(x, k, key, init=init, max_iter=ITERATIONS, tol=0)

    def judge(result: Any) -> tuple[bool, str]:
        centers = result[0].float().cpu().numpy() if hasattr(result[0], "cpu") else result[0]
        nearest = jo.knn(centers, 1, queries=x, metric="sqeuclidean")
        inertia = np.sum(np.asarray(nearest.distances), dtype=np.float64)
        if not isinstance(result, jo.KMeansResult):
            return True, f"inertia {inertia:.6g}"
        # knn rounds the distances to float32 before it breaks ties.
        differing = np.count_nonzero(np.asarray(nearest.indices)[:, 0] != result.labels)
        is_right = abs(float(result.inertia) / inertia - 1) < 1e-6 and differing <= rows // 100_000
        return bool(is_right), f"inertia {inertia:.6g}, {differing} labels differ from knn"

    ours = [harness.jitted("jaxops", fit, x, start), harness.jitted("jaxops, k-means++", fit, x)]
    return Workload([*ours, *_peers(x, start)], judge)


def workloads(fashion: str) -> dict[str, Callable[[], Workload]]:
    rows = 1_000_000 if harness.on_gpu() else 100_000
    return {
        f"kmeans {name} {rows:,} k={k}": partial(_workload, make, fashion, rows, k)
        for name, make in (("warped", images.warped), ("pca", images.components))
        for k in (1024, 100, 10)
    }
