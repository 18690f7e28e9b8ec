"""The entries of jaxops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxops as jo
from benchmarks import harness
from benchmarks.graphs.entries import Call, Entry
from benchmarks.graphs.scores import K


def _prepare(function: Callable[[Any], Any], x: Any) -> Call:
    if isinstance(x, np.memmap):
        # jit would copy the map to the device, so only a whole call can compile what it needs.
        harness.finish(function(x))
        return Call(partial(function, x))
    x = jax.device_put(x).block_until_ready()
    compiled = jax.jit(function).lower(x).compile()
    memory: Any = compiled.memory_analysis()
    return Call(partial(compiled, x), scratch_bytes=memory.temp_size_in_bytes)


def entries(targets: Sequence[float]) -> Iterator[Entry]:
    for target in targets:
        search = partial(jo.knn, k=K, recall_target=target)
        setting = "exact" if target == 1 else f"recall_target={target}"
        yield Entry("jaxops", "graph", setting, partial(_prepare, search), target)
    embed = partial(jo.umap, key=jax.random.key(0), n_neighbors=K)
    yield Entry("jaxops", "umap", "default", partial(_prepare, embed))
    if 1 in targets:
        yield Entry("jaxops", "umap", "exact", partial(_prepare, partial(embed, recall_target=1)))
