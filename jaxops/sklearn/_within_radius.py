"""Finds all rows within a radius, however many they are and wherever the rows are held.

A search needs a static length for its lists. So the queries whose list came back full are searched
again with longer lists, until none is left.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from sklearn.utils import gen_batches

from jaxops._core.checks import Checks
from jaxops._core.host_memory import require_host_bytes
from jaxops._core.narrowing import HostArray
from jaxops._core.padding import capacity_for
from jaxops._ops.distances.metrics import AnyMetric, Metric
from jaxops._ops.distances.points import as_floats
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.radius import tree_serves
from jaxops._ops.knn.radius_search import search_tree
from jaxops.sklearn._background import to_host
from jaxops.sklearn._csr.rows import SparseRows
from jaxops.sklearn._device_rows import DeviceRows
from jaxops.sklearn._inputs import to_numpy
from jaxops.sklearn._memory import fits, largest_block
from jaxops.sklearn._programs import run
from jaxops.sklearn._searching import neighbors_of
from jaxops.sklearn._streaming.blocks import scan
from jaxops.sklearn._streaming.host_rows import HostRows

_FIRST_SIZE, _GROWTH = 16, 4
_BATCH_ELEMENTS = 1 << 24
"""The most slots, or values of dense rows, in a batch of queries."""
_PILOT_QUERIES = 256


class Lists(NamedTuple):
    """Lists of any length, one after the other. Each is sorted by distance and then by index."""

    distances: HostArray
    indices: HostArray
    lengths: HostArray

    @property
    def offsets(self) -> HostArray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def ragged(self, values: HostArray) -> HostArray:
        """An object array with each list's part of ``values``, as scikit-learn returns."""
        offsets = self.offsets.tolist()
        parts = map(values.__getitem__, map(slice, offsets, offsets[1:]))
        return np.fromiter(parts, object, len(self.lengths))


_Part = tuple[HostArray, Lists]
"""The numbers of some queries, and their complete lists."""


def within_radius(
    check: Checks, metric: AnyMetric, data: Any, queries: Any, radii: HostArray, skips_self: bool
) -> Lists:
    """``queries`` is None if the data's rows ask, or if the data is precomputed distances."""
    asking = data if queries is None else queries
    if isinstance(asking, DeviceRows):
        asking = to_numpy(check, "X", asking.values)[: asking.rows]
    elif isinstance(asking, Array):
        asking = to_numpy(check, "X", asking)
    radii = np.broadcast_to(radii, asking.shape[0])
    if metric == Metric.PRECOMPUTED:
        parts = list(_thresholded(asking, radii, skips_self))
    else:
        parts = list(_Searcher(check, metric, data, asking, radii, skips_self).parts())
    return _in_order(parts, len(radii))


class _Searcher(NamedTuple):
    check: Checks
    metric: AnyMetric
    data: Any
    queries: Any
    radii: HostArray
    skips_self: bool

    def parts(self) -> Iterator[_Part]:
        pending, size = np.arange(len(self.radii)), _FIRST_SIZE
        # Streamed rows would cross to the device again for the pilot.
        if len(pending) > 16 * _PILOT_QUERIES and not isinstance(self.data, HostRows):
            pilot = np.random.default_rng(0).choice(pending, _PILOT_QUERIES, replace=False)
            lengths = np.concatenate([part.lengths for _, part in self._grow(pilot, size)])
            size = capacity_for(int(np.quantile(lengths, 0.9)) + 2)
        return self._grow(pending, size)

    def _grow(self, pending: HostArray, size: int) -> Iterator[_Part]:
        rows, dims = self.data.shape
        while len(pending):
            size, left = min(size, rows), []
            width = size if isinstance(self.queries, SparseRows) else max(size, dims)
            for batch in gen_batches(len(pending), max(_BATCH_ELEMENTS // width, 1)):
                numbers = pending[batch]
                distances, indices = self._nearest(numbers, size)
                kept = _is_within(distances, self.radii[numbers, None]) & (indices >= 0)
                is_done = ~kept[:, -1] | (size == rows)
                kept &= is_done[:, None]
                if self.skips_self:
                    kept &= indices != numbers[:, None]
                lengths = np.count_nonzero(kept, axis=1)[is_done]
                yield numbers[is_done], Lists(distances[kept], indices[kept], lengths)
                left.append(numbers[~is_done])
            pending, size = np.concatenate(left), size * _GROWTH

    def _nearest(self, numbers: HostArray, size: int) -> tuple[HostArray, HostArray]:
        """The ``size`` nearest rows of these queries. Those beyond the radius may be missing."""
        data, search = self.data, Search(size, self.metric, Self.COMPETES, None)
        if isinstance(self.queries, SparseRows):
            return neighbors_of(search, data, SparseRows(self.queries.matrix[numbers]))
        is_streamed = isinstance(self.queries, HostRows)
        rows = self.queries.read(numbers) if is_streamed else self.queries[numbers]
        is_held = isinstance(data, DeviceRows)
        if is_streamed or (is_held and not fits(search, data.values, rows)):
            rows = HostRows(self.check, rows, self.metric, is_training_data=False, finite=True)
        elif is_held and self._uses_tree(len(rows), size):
            padding = (0, capacity_for(len(rows)) - len(rows))
            # The padding repeats a row, which keeps the origin of integers, and finds nothing.
            radii = np.pad(self.radii[numbers], padding, constant_values=np.nan)
            operands = data.values, np.int64(data.rows), np.pad(rows, (padding, (0, 0)), "edge")
            distances, indices = run(find_within, *operands, radii, search=search)
            return to_host(distances)[: len(rows)], to_host(indices)[: len(rows)]
        return neighbors_of(search, data, rows)

    def _uses_tree(self, queries: int, size: int) -> bool:
        values, (rows, dims) = self.data.values, self.data.shape
        tree_bytes = (rows + queries) * (16 * dims + 32) + 12 * queries * size
        return (
            tree_serves(self.metric, rows, dims, queries)
            and len(values.devices()) == 1
            and fits(None, values, later=tree_bytes)
        )


def find_within(
    data: Array, rows: Array, queries: Array, radii: Array, *, search: Search
) -> tuple[Array, Array]:
    """Only the first ``rows`` of ``data`` are real."""
    data, queries = as_floats(Checks("radius_neighbors"), search.metric, None, data, queries)
    where = jnp.arange(len(data)) < rows
    return search_tree(search, data, queries, where, radii.astype(data.dtype), None)[:2]


def _is_within(distances: HostArray, radii: HostArray) -> HostArray:
    """The radii are rounded as the distances were, so a row at exactly the radius is found."""
    with np.errstate(over="ignore"):
        return distances <= radii.astype(np.promote_types(distances.dtype, np.float32))


def _thresholded(matrix: Any, radii: HostArray, skips_self: bool) -> Iterator[_Part]:
    """In a sparse matrix of distances, only the stored entries can be neighbours."""
    if isinstance(matrix, HostRows):
        scan(matrix, largest_block(1, matrix))
    count, columns = matrix.shape
    step = count if scipy.sparse.issparse(matrix) else max(_BATCH_ELEMENTS // columns, 1)
    for batch in gen_batches(count, step):
        numbers = np.arange(batch.start, batch.stop)
        if scipy.sparse.issparse(matrix):
            rows, indices = np.repeat(numbers, np.diff(matrix.indptr)), matrix.indices
            distances = matrix.data
        else:
            block = matrix.read(batch) if isinstance(matrix, HostRows) else matrix[batch]
            rows, indices = np.nonzero(_is_within(block, radii[batch, None]))
            distances = block[rows, indices]
        kept = _is_within(distances, radii[batch][rows])
        if skips_self:
            kept &= indices != numbers[rows]
        rows, indices, distances = rows[kept], indices[kept], distances[kept]
        order = np.lexsort((indices, distances, rows))
        lengths = np.bincount(rows, minlength=len(numbers))
        yield numbers, Lists(distances[order], indices[order], lengths)


def _in_order(parts: list[_Part], queries: int) -> Lists:
    lengths = np.zeros(queries, np.intp)
    for numbers, part in parts:
        lengths[numbers] = part.lengths
    total, dtype = int(lengths.sum()), np.promote_types(parts[0][1].distances.dtype, np.float32)
    require_host_bytes(total * (dtype.itemsize + 8), f"A result of {total} neighbors")
    whole = Lists(np.empty(total, dtype), np.empty(total, np.intp), lengths)
    starts = whole.offsets
    for numbers, part in parts:
        slots = np.repeat(starts[numbers] - part.offsets[:-1], part.lengths)
        slots += np.arange(len(slots))
        whole.distances[slots], whole.indices[slots] = part.distances, part.indices
    return whole
