"""A sample of the queries that is searched exactly, to measure the recall of the whole."""

import numpy as np

from jaxops._core.narrowing import HostArray
from jaxops._ops.knn.local import Search
from jaxops.sklearn._background import to_device
from jaxops.sklearn._memory import search_dtype
from jaxops.sklearn._streaming.blocks import Block, Rows, read
from jaxops.sklearn._streaming.host_lists import HostLists, without_self

SAMPLED_QUERIES = 2048


def sample_of(indices: HostArray, count: int, seed: int) -> HostArray:
    """The seed is fixed, so that the same rows always give the same neighbours."""
    return np.random.default_rng(seed).choice(indices, min(count, len(indices)), replace=False)


class RecallSample:
    def __init__(self, search: Search, data: Rows, queries: Rows | None, among: HostArray) -> None:
        self._is_self_search = queries is None
        self._search = search._replace(k=search.k + self._is_self_search, recall_target=1.0)
        self.queries = sample_of(among, SAMPLED_QUERIES, seed=0)
        self._rows = to_device(read(data if queries is None else queries, self.queries))
        dtype = search_dtype(data, self._rows)
        self._lists = HostLists(len(self.queries), self._search.k, dtype, data.shape[0])

    def search(self, block: Block) -> None:
        """Must be called once for every block of the data."""
        self._lists.extend(self._search, block, np.arange(len(self.queries)), self._rows)

    def true_neighbors(self) -> list[HostArray]:
        lists = [self._lists.distances, self._lists.indices]
        return without_self(lists[0], lists[1], self.queries) if self._is_self_search else lists

    def confirm(self, found: HostLists, target: float) -> bool:
        """Whether the recall exceeds the target by its standard error. Ties count as found."""
        distances, indices = self.true_neighbors()
        counts = (indices >= 0).sum(axis=1)
        farthest = np.max(distances, axis=1, where=indices >= 0, initial=0, keepdims=True)
        # The last bits of a float64 distance depend on the search method.
        hits = (found.distances[self.queries] / (1 + 1e-12) <= farthest).sum(axis=1)
        recalls = np.minimum(hits, counts)[counts > 0] / counts[counts > 0]
        return bool(len(recalls) and recalls.mean() - recalls.std() / len(recalls) ** 0.5 >= target)
