"""The entries of jaxops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxops as jo
from benchmarks.graphs.entries import Call, Entry
from benchmarks.graphs.scores import K


def _stream_graph(x: Any, target: float) -> Any:
    from jaxops.sklearn import NearestNeighbors

    return NearestNeighbors(n_neighbors=K, recall_target=target).fit(x).kneighbors()


def _stream_umap(x: Any, target: float | None) -> Any:
    from jaxops.sklearn import UMAP

    return UMAP(n_neighbors=K, random_state=0, recall_target=target).fit_transform(x)


def _prepare(function: Callable[[Any], Any], estimator: Callable[[Any], Any], x: Any) -> Call:
    if isinstance(x, np.memmap):
        # Only the estimators stream a map, and only a whole call compiles what they need.
        estimator(x)
        return Call(partial(estimator, x))
    x = jax.device_put(x).block_until_ready()
    compiled = jax.jit(function).lower(x).compile()
    memory: Any = compiled.memory_analysis()
    return Call(partial(compiled, x), scratch_bytes=memory.temp_size_in_bytes)


def entries(targets: Sequence[float]) -> Iterator[Entry]:
    for target in targets:
        search = partial(jo.knn, k=K, recall_target=target)
        setting = "exact" if target == 1 else f"recall_target={target}"
        prepare = partial(_prepare, search, partial(_stream_graph, target=target))
        yield Entry("jaxops", "graph", setting, prepare, target)
    for recall in [None, 1] if 1 in targets else [None]:
        embed = partial(jo.umap, key=jax.random.key(0), n_neighbors=K, recall_target=recall)
        prepare = partial(_prepare, embed, partial(_stream_umap, target=recall))
        yield Entry("jaxops", "umap", "exact" if recall else "default", prepare)
