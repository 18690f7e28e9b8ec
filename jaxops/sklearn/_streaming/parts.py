"""Divides the rows into parts that fit on the device, with most neighbours in the same part.

A part is a group of k-means cells. Each row has a *level* for each part: 0 for its own, and higher
the farther it is from that part's nearest centre, compared with its own centre. A row is searched
for in all the parts whose level is within the *reach*.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from jax import Array

from jaxops._core.narrowing import HostArray
from jaxops._ops.knn.local import Search
from jaxops.sklearn._background import interruptibly, to_device, to_host
from jaxops.sklearn._memory import search_dtype
from jaxops.sklearn._programs import run
from jaxops.sklearn._streaming.block_search import search_block
from jaxops.sklearn._streaming.blocks import Block, Rows, read
from jaxops.sklearn._streaming.sample import RecallSample, sample_of

EVERYWHERE = 255
"""The level of a part that has none of a row's nearest centres, and so the greatest reach."""

# Sizes are estimated from a sample, so leave room for their error.
_FILL = 0.9
# The levels take a byte for each row and part. Larger parts are searched as several blocks.
_MAX_PARTS = 128
_CENTRES_PER_PART, _MAX_CENTRES = 48, 2048
_SAMPLES_PER_CENTRE, _MIN_SAMPLES_PER_CENTRE = 48, 8
_ITERATIONS = 6
_ADJACENT_CENTRES, _NEAREST_CENTRES = 4, 32
# A sample cannot vouch for a share of the neighbours of which it holds fewer than this.
_MIN_MISSES = 3


class Parts:
    def __init__(self, search: Search, rows: Rows, among: HostArray, capacity: int) -> None:
        """Finds the centres from a sample. ``locate`` must then be called on every block."""
        parts = min(math.ceil(len(among) / (_FILL * capacity)), _MAX_PARTS)
        count = min(_CENTRES_PER_PART * parts, _MAX_CENTRES)
        sample = read(rows, sample_of(among, min(_SAMPLES_PER_CENTRE * count, capacity), seed=1))
        count = min(count, math.ceil(len(sample) / _MIN_SAMPLES_PER_CENTRE))
        self._k = search.k
        self._search = search._replace(k=min(_NEAREST_CENTRES, count), recall_target=1.0)
        centres, adjacent = _k_means(self._search._replace(k=_ADJACENT_CENTRES), sample, count)
        self._centres = to_device(centres)
        self._part_of_centre = interruptibly(lambda: _group(adjacent, count, parts))
        self._levels = np.full((parts, rows.shape[0]), EVERYWHERE, np.uint8)

    def locate(self, block: Block) -> None:
        operands = block.rows, self._centres, self._part_of_centre
        levels = to_host(run(_levels, *operands, search=self._search, parts=len(self._levels)))
        for part, found in zip(self._levels, levels, strict=True):
            part[block.indices] = found[: len(block.indices)]

    def reach(self, sample: RecallSample, loss: float) -> int:
        """The least reach that misses at most this share of the sample's true neighbours."""
        _, neighbors = sample.true_neighbors()
        queries, slots = np.nonzero(neighbors >= 0)
        if loss * len(queries) < _MIN_MISSES:
            return EVERYWHERE
        homes = self._levels[:, neighbors[queries, slots]].argmin(axis=0)
        needed = self._levels[homes, sample.queries[queries]]
        return int(np.quantile(needed, 1 - loss, method="higher"))

    def members(self, included: HostArray) -> list[HostArray]:
        return [np.flatnonzero((levels == 0) & included) for levels in self._levels]

    def visitors(self, members: list[HostArray], reach: int) -> Iterator[HostArray]:
        """For each part, a mask of the rows that search it."""
        # These would be left with empty slots.
        lonely = [rows for rows in members if len(rows) <= self._k]
        for levels in self._levels:
            mask = levels <= reach
            for rows in lonely:
                mask[rows] = True
            yield mask


def _levels(rows: Array, centres: Array, part_of: Array, *, search: Search, parts: int) -> Array:
    distances, nearest = search_block(centres, rows, None, search=search)
    excess = jnp.where(distances > 0, 1 - distances[:, :1] / distances, 0).astype(np.float32)
    # The root gives the finest steps to the rows near a border.
    levels = 1 + (jnp.sqrt(jnp.clip(excess, 0, 1)) * (EVERYWHERE - 2)).astype(np.uint8)
    levels = jnp.where(nearest < 0, EVERYWHERE, levels)
    # If all of a row's distances overflow, it belongs to an arbitrary part and visits the others.
    levels = jnp.where(jnp.arange(search.k)[None] == 0, 0, levels)
    otherwise = jnp.where(nearest[None, :, 0] < 0, 1, EVERYWHERE).astype(np.uint8)
    slots = part_of[nearest], jnp.arange(len(rows))[:, None]
    return jnp.broadcast_to(otherwise, (parts, len(rows))).at[slots].min(levels)


def _k_means(search: Search, sample: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Returns the centres, and the nearest ones of each sampled row. An unused centre is NaN."""
    sample = sample.astype(search_dtype(sample), copy=False)
    on_device, centres = to_device(sample), sample[:count]
    weights: Any = np.ones(len(sample))
    if search.metric.traits.normalizes_rows:
        with np.errstate(all="ignore"):
            weights = 1 / np.sqrt(np.einsum("ij,ij->i", sample, sample, dtype=np.float64))
        weights[~np.isfinite(weights)] = 0

    def nearest() -> HostArray:
        return to_host(run(search_block, centres, on_device, None, search=search).indices)

    for _ in range(_ITERATIONS):
        rows = np.flatnonzero((cells := nearest()[:, 0]) >= 0)
        sizes = np.bincount(cells := cells[rows], minlength=count)
        shares = weights[rows] / sizes[cells], (cells, rows)
        with np.errstate(all="ignore"):
            centres = scipy.sparse.csr_matrix(shares, (count, len(sample)), sample.dtype) @ sample
        centres[sizes == 0] = np.nan
    return centres, nearest()


def _group(adjacent: HostArray, count: int, parts: int) -> HostArray:
    """Gives each centre a part, by cutting the graph of adjacent cells in two again and again."""
    sizes = np.bincount(adjacent[adjacent[:, 0] >= 0, 0], minlength=count)
    rows, slots = np.nonzero(adjacent[:, 1:] >= 0)
    borders = np.zeros((count, count))
    np.add.at(borders, (adjacent[rows, 0], adjacent[rows, slots + 1]), 1 / (slots + 1))
    borders += borders.T
    part_of = np.zeros(count, np.int32)

    def cut(centres: HostArray, first: int, parts: int) -> None:
        if parts == 1 or len(centres) < 2:
            part_of[centres] = first
            return
        centres = centres[_spectral_order(borders[np.ix_(centres, centres)])]
        totals, half = np.cumsum(sizes[centres]), parts // 2
        split = 1 + abs(totals[:-1] - totals[-1] * half / parts).argmin()
        cut(centres[:split], first, half)
        cut(centres[split:], first + half, parts - half)

    cut(np.flatnonzero(sizes), 0, parts)
    return part_of


def _spectral_order(weights: HostArray) -> HostArray:
    weights = weights + 0.1 / len(weights)  # Connects the graph.
    scale, second = weights.sum(axis=1) ** -0.5, len(weights) - 2
    _, vector = scipy.linalg.eigh(
        scale[:, None] * weights * scale, subset_by_index=(second, second)
    )
    return np.argsort(vector[:, 0] * scale, kind="stable")
