"""The minimum spanning tree of mutual reachability."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.integers import INT32_MAX
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.distances.metrics import AnyMetric, Metric, distance
from jaxops._ops.distances.vectors import as_vectors
from jaxops._ops.knn.local import UNPADDED, RowCounts, Search, Self

_KERNEL_METRICS = (
    Metric.EUCLIDEAN,
    Metric.SQEUCLIDEAN,
    Metric.COSINE,
    Metric.MANHATTAN,
    Metric.PRECOMPUTED,
)
_MAPPED: dict[AnyMetric, tuple[Metric, Callable[[Array], Array]]] = {
    Metric.CORRELATION: (Metric.COSINE, lambda base: base),
    Metric.HELLINGER: (Metric.COSINE, jnp.sqrt),
    Metric.HAVERSINE: (Metric.EUCLIDEAN, lambda base: 2 * jnp.arcsin(jnp.minimum(base / 2, 1))),
}
"""Increasing functions of a base metric, which has the same tree unless distances are scaled."""


class SpanningTree(NamedTuple):
    cores: Any
    """Each row's distance to its ``min_samples``-th nearest row, counting itself, or else inf."""
    weights: Any
    """Of the edges, which are sorted by weight, then by distance, and then by their ends."""
    ends: Any
    """The two rows of each edge, the lower first."""


def spanning_tree(
    data: Array,
    rows: Array,
    alpha: Array | None,
    *,
    min_samples: int,
    metric: AnyMetric,
    implementation: Implementation = None,
) -> SpanningTree:
    """The edge between two rows weighs ``max(their cores, their distance / alpha)``.

    ``rows`` and ``alpha`` are deferred, and the rows beyond ``rows`` are padding, as in
    ``RowCounts``. The results have an entry for each row of ``data``. No edge is infinite, so the
    tree may be a forest, and the entries after its last edge are inf and -1.
    """
    if metric in _MAPPED and alpha is None:
        base, from_base = _MAPPED[metric]
        vectors = as_vectors(metric, data.astype(jnp.float64))
        *lengths, ends = spanning_tree(
            vectors, rows, None, min_samples=min_samples, metric=base, implementation=implementation
        )
        cores, weights = (jnp.where(x < jnp.inf, from_base(x), x) for x in lengths)
        return SpanningTree(cores.astype(data.dtype), weights.astype(data.dtype), ends)
    options: Any = {"rows": rows, "alpha": 1.0 if alpha is None else alpha}
    options |= {"min_samples": min_samples, "metric": metric, "implementation": implementation}
    build = _boruvka if metric in _KERNEL_METRICS else _prim
    return SpanningTree(*build(data, **options))


def _prim(
    data: Array,
    *,
    rows: Array,
    alpha: Any,
    min_samples: int,
    metric: AnyMetric,
    implementation: Implementation = "xla",
) -> list[Array]:
    """Prim's algorithm in plain JAX. Each step compares one row with all, in linear memory."""
    is_precomputed = metric == Metric.PRECOMPUTED
    search = Search(min_samples, metric, Self.COMPETES, implementation)
    counts = UNPADDED if is_precomputed else RowCounts(rows)
    cores = search.locally(data, None, None, counts=counts).distances[:, -1]
    scaled, index = (cores * alpha).astype(cores.dtype), jnp.arange(len(data), dtype=jnp.int32)

    def as_edges(weights: Array, distances: Array, sources: Array) -> list[Array]:
        ends = jnp.minimum(sources, index), jnp.maximum(sources, index)
        return [weights, distances, *(jnp.where(sources < 0, -1, end) for end in ends)]

    def add(_: Any, state: Any) -> Any:
        """Adds ``row``, and updates the lightest link from the tree to each row outside of it."""
        row, outside, links = state
        weights, distances, sources = links
        outside &= index != row
        d = data[row] if is_precomputed else distance(metric, data[row][None], data)
        w = jnp.maximum(d, jnp.maximum(scaled, scaled[row]))
        is_nearer = (d < distances) | ((d == distances) & (row < sources))
        wins = outside & (w < jnp.inf) & ((w < weights) | ((w == weights) & is_nearer))
        links = jax.tree.map(functools.partial(jnp.where, wins), [w, d, row], links)
        first = outside
        for key in as_edges(*links):
            first &= key == key.min(where=first, initial=INT32_MAX if key.dtype == "i" else jnp.inf)
        return first.argmax().astype(jnp.int32), outside, links

    unlinked = [jnp.full_like(cores, jnp.inf), jnp.zeros_like(cores), jnp.full_like(index, -1)]
    *_, links = lax.fori_loop(0, rows, add, (jnp.int32(0), index < rows, unlinked))
    weights, _, *ends = lax.sort(as_edges(*links), num_keys=4)
    return [cores, (weights / alpha).astype(cores.dtype), jnp.stack(ends, axis=1)]


def _results(data: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    lengths = jax.ShapeDtypeStruct(data.shape[:1], data.dtype)
    return [lengths, lengths, jax.ShapeDtypeStruct((data.shape[0], 2), jnp.int32)]


_boruvka = Op("spanning_tree", results=_results, reference=_prim)
