"""Scores graphs and embeddings on sampled rows, independently of jaxops.

The data may be a NumPy array, a memory map or an array on the device. It is never copied whole.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from sklearn.manifold import trustworthiness

from examples import quality

K = 15
GRAPH_SAMPLE = 2000
EMBEDDING_SAMPLE = 3000
BLOCK_ROWS = 1 << 16
GROUP_ROWS = 64
# Distances that round to the same float32 are a tie.
ROUNDING = 2.0**-23


def _sample(rows: int, count: int) -> Any:
    return np.sort(np.random.default_rng(0).choice(rows, min(count, rows), replace=False))


@jax.jit
def _nearest_in_block(block: Array, queries: Array, allowed: Array) -> tuple[Array, Array]:
    """The K + 1 best scores and their rows. A higher score is nearer."""
    block = block.astype(jnp.float64)
    scores = queries @ block.T - jnp.where(allowed, jnp.square(block).sum(axis=1) / 2, jnp.inf)
    # In float64, top_k sorts. The best rows lie in the best groups, which leaves little to sort.
    groups = scores.reshape(len(queries), -1, GROUP_ROWS)
    best = lax.top_k(groups.max(axis=2), min(K + 1, groups.shape[1]))[1]
    candidates = jnp.take_along_axis(groups, best[..., None], axis=1)
    top, at = lax.top_k(candidates.reshape(len(queries), -1), K + 1)
    return top, jnp.take_along_axis(best, at // GROUP_ROWS, axis=1) * GROUP_ROWS + at % GROUP_ROWS


def _brute_force(x: Any, sample: Any) -> Any:
    """The K + 1 nearest rows of each sampled row, which may include the row itself."""
    size = min(BLOCK_ROWS, len(x) // GROUP_ROWS * GROUP_ROWS)
    scores, rows = [], []
    with jax.enable_x64():
        queries = jnp.asarray(x[sample], jnp.float64)
        for start in range(0, len(x), size):
            # The last block overlaps the one before, so that all have one shape.
            at = min(start, len(x) - size)
            on_device = isinstance(x, Array)
            block = lax.dynamic_slice_in_dim(x, at, size) if on_device else x[at : at + size]
            top, found = _nearest_in_block(block, queries, np.arange(size) >= start - at)
            scores.append(np.asarray(top))
            rows.append(np.asarray(found) + at)
    best = np.argpartition(-np.hstack(scores), K, axis=1)[:, : K + 1]
    return np.take_along_axis(np.hstack(rows), best, axis=1)


def _distances(x: Any, sample: Any, indices: Any) -> Any:
    rows = np.asarray(x[np.column_stack([sample, indices])], np.float64)
    return np.linalg.norm(rows[:, 1:] - rows[:, :1], axis=2)


class Truth(NamedTuple):
    x: Any
    sample: Any
    radii: Any
    """The distance from each sampled row to the K-th nearest of the other rows."""

    def recall(self, indices: Any) -> float:
        """Scores the first K entries that are not the row itself, in the sampled rows' lists."""
        indices = np.asarray(indices, np.int64)
        others = np.argsort(indices == self.sample[:, None], axis=1, kind="stable")[:, :K]
        found = np.sort(np.take_along_axis(indices, others, axis=1), axis=1)
        valid = (found >= 0) & (found < len(self.x)) & (found != self.sample[:, None])
        valid[:, 1:] &= found[:, 1:] != found[:, :-1]
        distances = _distances(self.x, self.sample, np.where(valid, found, 0))
        near = distances <= self.radii[:, None] * (1 + ROUNDING)
        return float((valid & near).sum() / (K * len(found)))

    def fault(self, indices: Any, distances: Any) -> str | None:
        """Names a promise that the sampled rows' lists break, whatever their recall."""
        if ((indices < 0) | (indices >= len(self.x))).any():
            return "an index is out of range"
        if (np.diff(np.sort(np.column_stack([self.sample, indices]))) == 0).any():
            return "a list repeats a row, or holds its own"
        if (np.diff(distances) < 0).any():
            return "a list is not sorted"
        if not np.allclose(distances, _distances(self.x, self.sample, indices), ROUNDING, 0):
            return "a distance is not the true one"
        return None


def truth(x: Any, cache: Path | None = None) -> Truth:
    sample = _sample(len(x), GRAPH_SAMPLE)
    if cache and cache.exists():
        return Truth(x, sample, np.load(cache))
    # The row itself is at distance 0, so the farthest of K + 1 is the K-th of the others.
    radii = _distances(x, sample, _brute_force(x, sample)).max(axis=1)
    if cache:
        np.save(cache, radii)
    return Truth(x, sample, radii)


def of_embedding(x: Any, embedding: Any) -> dict[str, float]:
    """``farthest`` is the largest distance from the median, over the median such distance."""
    sample = _sample(len(x), EMBEDDING_SAMPLE)
    before, after = (np.asarray(points[sample], np.float64) for points in (x, embedding))
    radii = np.hypot(*(embedding - np.median(after, axis=0).astype(embedding.dtype)).T)
    return {
        "trustworthiness": float(trustworthiness(before, after, n_neighbors=K)),
        "order": quality.order(x, embedding),
        "farthest": float(radii.max() / np.median(radii[sample])),
    }
