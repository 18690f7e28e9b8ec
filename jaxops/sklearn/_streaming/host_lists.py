"""Lists of neighbours on the host, into which the results for each block are merged."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.batches import look_up
from jaxops._core.host_memory import require_host_bytes
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import HostArray
from jaxops._ops.knn.lists import merge_lists
from jaxops._ops.knn.local import Search
from jaxops._ops.knn.neighbors import Neighbors
from jaxops.sklearn._background import in_slices, interruptibly
from jaxops.sklearn._programs import run
from jaxops.sklearn._streaming.block_search import search_block
from jaxops.sklearn._streaming.blocks import Block

_SLICE_SLOTS = 1 << 17


class HostLists:
    """Each query's neighbours among ``rows`` rows, by distance and then by index."""

    def __init__(self, queries: int, k: int, dtype: np.dtype[Any], rows: int) -> None:
        index = np.dtype(np.int32 if rows <= INT32_MAX else np.int64)
        require_host_bytes(
            queries * k * (dtype.itemsize + index.itemsize), f"A result of shape {(queries, k)}"
        )
        self.distances, self.indices = np.empty((queries, k), dtype), np.empty((queries, k), index)
        self._step = max(_SLICE_SLOTS // k, 1)
        self.clear()

    def clear(self) -> None:
        def clear(queries: slice) -> None:
            self.distances[queries], self.indices[queries] = np.inf, -1

        in_slices(clear, len(self.indices), self._step)

    def extend(self, search: Search, data: Block, queries: HostArray, rows: Array | None) -> None:
        """Adds the neighbours that ``queries`` have in a block that is new to them.

        ``rows`` are their padded rows on the device, or None if they are the block's own.
        """
        padded = np.resize(queries, len(data.rows if rows is None else rows))
        lists = self.distances, self.indices
        best = interruptibly(lambda: Neighbors._make(x.take(padded, axis=0) for x in lists))
        numbers = np.resize(data.indices.astype(self.indices.dtype), len(data.rows))
        found = run(_search_and_merge, data.rows, rows, data.where, numbers, best, search=search)

        def store() -> None:
            for whole, part in zip(lists, found, strict=True):
                whole[queries] = np.asarray(part)[: len(queries)]

        interruptibly(store)


def _search_and_merge(
    data: Array,
    queries: Array | None,
    where: Array,
    numbers: Array,
    best: Neighbors,
    *,
    search: Search,
) -> Neighbors:
    # Most visitors already have nearer neighbours than any here, so the search can stop early.
    distances, places = search_block(data, queries, where, best.distances[:, -1], search=search)
    found = Neighbors(distances, jnp.where(places < 0, -1, look_up(numbers, places)))
    return merge_lists(best, found, search.k)


def without_self(distances: HostArray, indices: HostArray, queries: HostArray) -> list[HostArray]:
    """Drops each query's own row from its list, or the last slot if the list lacks that row."""
    dropped = indices == queries[:, None]
    dropped[:, -1] |= ~dropped.any(axis=1)
    return [x[~dropped].reshape(len(x), -1) for x in (distances, indices)]
