"""Lists of neighbours on the host, into which the results for each block are merged."""

from typing import Any

import numpy as np

from jaxops._core.host_memory import require_host_bytes
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import HostArray
from jaxops._ops.knn.neighbors import Neighbors
from jaxops.sklearn._background import in_slices, interruptibly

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

    def merge(self, queries: HostArray, found: Neighbors, rows: HostArray) -> None:
        """Adds the neighbours that ``queries`` have among ``rows``, which are new to them."""
        distances, places = interruptibly(lambda: [np.asarray(x)[: len(queries)] for x in found])
        numbers = np.append(rows, -1).astype(self.indices.dtype)

        def merge(part: slice) -> None:
            self._merge(queries[part], distances[part], numbers[places[part]])

        in_slices(merge, len(queries), self._step)

    def _merge(self, queries: HostArray, distances: HostArray, indices: HostArray) -> None:
        # Sorting is slow, and most lists are either still empty or gain nothing.
        is_empty = self.indices[queries, 0] < 0
        gains = ~is_empty & (distances[:, 0] <= self.distances[queries, -1])
        first, later = queries[is_empty], queries[gains]
        self.distances[first], self.indices[first] = distances[is_empty], indices[is_empty]
        distances = np.hstack([self.distances[later], distances[gains]])
        indices = np.hstack([self.indices[later], indices[gains]])
        order = np.lexsort((indices, distances))[:, : self.indices.shape[1]]
        self.distances[later] = np.take_along_axis(distances, order, axis=1)
        self.indices[later] = np.take_along_axis(indices, order, axis=1)


def without_self(distances: HostArray, indices: HostArray, queries: HostArray) -> list[HostArray]:
    """Drops each query's own row from its list, or the last slot if the list lacks that row."""
    dropped = indices == queries[:, None]
    dropped[:, -1] |= ~dropped.any(axis=1)
    return [x[~dropped].reshape(len(x), -1) for x in (distances, indices)]
