"""The UMAP estimator's ``transform``: finds the neighbours of new rows, and places them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.narrowing import HostArray
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import Search
from jaxops._ops.knn.neighbors import Neighbors
from jaxops.sklearn._background import to_host
from jaxops.sklearn._memory import fits, placement_rows, search_dtype
from jaxops.sklearn._programs import Report, pad_rows, run
from jaxops.sklearn._streaming.host_rows import HostRows
from jaxops.sklearn._streaming.search import search_in_blocks
from jaxops.sklearn._umap_stages import embed_new_rows, placeholder_rows


def can_place_at_once(search: Search, x: Any, new: Any) -> bool:
    if search.metric == Metric.PRECOMPUTED:
        return fits(search, new)
    return not isinstance(x, HostRows) and fits(_with_spares(search, x, new), x, new)


class Placer(NamedTuple):
    search: Search
    embedding: HostArray
    seed: np.uint32
    settings: dict[str, Any]
    """The keywords of ``umap_transform``."""
    round_to_float32: bool
    dtype: np.dtype[Any]
    report: Report | None

    def place(self, new: Any, x: Any) -> HostArray:
        if not isinstance(x, HostRows) and not isinstance(new, HostRows):
            return self._run(new, x, None)
        found, count = self._streamed_neighbors(new, x), new.shape[0]
        size = min(placement_rows(self.search.k, self.embedding.shape[1]), count)
        placed = np.empty((count, self.embedding.shape[1]), self.dtype)
        for first in range(0, count, size):
            # The last batch overlaps the one before it, which saves a compilation.
            batch = slice(start := min(first, count - size), start + size)
            placed[batch] = self.place_by(Neighbors(*(part[batch] for part in found)))
        return placed

    def place_by(self, found: Neighbors) -> HostArray:
        new, x = placeholder_rows(len(found.indices)), placeholder_rows(len(self.embedding))
        return self._run(new, x, found, metric="euclidean")

    def _run(self, new: Any, x: Any, found: Neighbors | None, **changes: Any) -> HostArray:
        embedded = run(
            embed_new_rows,
            *(pad_rows(new), x, self.embedding, jax.tree.map(pad_rows, found), self.seed),
            report=self.report,
            round_to_float32=self.round_to_float32,
            **self.settings | changes,
        )
        return to_host(embedded, self.dtype)[: new.shape[0]]

    def _streamed_neighbors(self, new: Any, x: Any) -> list[Any]:
        if self.round_to_float32 and isinstance(new, HostRows):
            new.dtype = np.dtype(np.float32)
        elif self.round_to_float32:
            new = new.astype(np.float32)
        where: Any = np.isfinite(self.embedding).all(axis=1)
        if self.search.metric == Metric.PRECOMPUTED:
            return search_in_blocks(self.search, new, None, where, self.report)
        return search_in_blocks(_with_spares(self.search, x, new), x, new, where, self.report)


def _with_spares(search: Search, x: Any, new: Any) -> Search:
    """``umap_transform`` rounds float64 distances, so it fetches more rows that may then tie."""
    return search._replace(k=2 * search.k) if search_dtype(x, new) == np.float64 else search
