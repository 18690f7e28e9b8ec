"""A hierarchy of ever smaller graphs. cuda/ops/umap/coarsening.h explains how each is built."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import map_rows
from jaxops._core.integers import scramble
from jaxops._core.native import CONSTANTS
from jaxops._core.padding import capacity_for
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.umap.edges import (
    LARGE_GRAPH,
    edge_dtype,
    edge_sources,
    lowest_connected,
    needs_int64,
    numbering,
    segment_summer,
)
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.noise import below, noise

# cuda/ops/umap/constants.h explains these.
_CLAIM_ROUNDS: int = CONSTANTS["umap"]["claim_rounds"]
_MAX_HOSTS: int = CONSTANTS["umap"]["max_hosts"]
_MAX_FEATURE: int = CONSTANTS["umap"]["max_feature"]
_WEIGHT_UNIT: float = CONSTANTS["umap"]["weight_unit"]
_JITTER: float = CONSTANTS["umap"]["jitter"]

# About this many vertices make an aggregate.
_RATIO = 4
DEGREE = 16
"""Each aggregate keeps this many edges, about as many as a row has."""
_SWEEPS = 3
# In one pass, the table of the edges between aggregates would be larger than the graph.
_LARGE_GRAPH_PASSES = 3


class Level(NamedTuple):
    graph: FuzzyGraph
    """Float32. Only the finest is symmetric, and the others have ``DEGREE`` edges in each row."""
    features: Array
    parents: Array
    """For each vertex, its aggregate in the next coarser level."""

    def interpolate(self, coarse: Array, seed: Array, implementation: Implementation) -> Array:
        """Spreads the positions of the aggregates over this level's vertices."""
        operands = *self.graph, self.parents, coarse, seed
        return _interpolation(*operands, sweeps=_SWEEPS, implementation=implementation)[0]


class Hierarchy(NamedTuple):
    levels: list[Level]
    """All but the coarsest graph, from fine to coarse."""
    coarsest: FuzzyGraph
    features: Array
    """Those of the coarsest graph's vertices."""


def coarsen(
    graph: FuzzyGraph, features: Array, count: Array, target: int, implementation: Implementation
) -> Hierarchy:
    """Coarsens down to ``target`` vertices. The first ``count`` vertices are the included rows."""
    # The levels depend only on the padded number of rows, so that padding changes no result.
    rows, levels, masses = capacity_for(len(features)), list[Level](), count
    graph = graph._replace(weights=graph.weights.astype(jnp.float32))
    depth = max(round(math.log(rows / target, _RATIO)), rows > target)
    for left in reversed(range(depth)):
        size = round(target * (rows / target) ** (left / depth))
        parents, indptr, neighbors, weights, masses, centroids = _coarsening(
            *(*graph, masses, features),
            aggregates=size,
            is_symmetric=not levels,
            is_wide=needs_int64(size * DEGREE),
            passes=_LARGE_GRAPH_PASSES if rows > LARGE_GRAPH and not levels else 1,
            implementation=implementation,
        )
        levels.append(Level(graph, features, parents))
        graph, features = FuzzyGraph(indptr, neighbors.ravel(), weights.ravel()), centroids
    return Hierarchy(levels, graph, features)


def _best(groups: Array, scores: Array, labels: Array, count: int) -> tuple[Array, Array]:
    """The highest positive score in each group and its label, or else 0 and -1."""
    highest = jnp.zeros_like(scores, shape=count).at[groups].max(scores, mode="drop")
    winners = jnp.where((scores > 0) & (scores == highest[groups]), labels, -1)
    return highest, jnp.full_like(labels, -1, shape=count).at[groups].max(winners, mode="drop")


def _find_landmarks(
    sources: Array, targets: Array, weights: Array, rows: int, aggregates: int
) -> tuple[Array, Array]:
    """Each vertex's landmark or -1, and the root of its set of unclaimed vertices."""
    vertices = jnp.zeros_like(targets, shape=rows) + jnp.arange(rows, dtype=jnp.int32)
    degrees = segment_summer(sources, rows)(weights[:, None])[:, 0]
    inverse_roots = jnp.where(degrees > 0, 1 / jnp.sqrt(degrees), 0)
    steps = jnp.minimum(weights * inverse_roots[sources] * inverse_roots[targets], 1)
    steps = jnp.where((weights > 0) & (sources >= aggregates), steps, 0)
    strengths, claims = (vertices < aggregates).astype(jnp.float32), vertices
    for _ in range(_CLAIM_ROUNDS):
        strengths, claims = _best(
            jnp.concatenate([sources, vertices]),
            jnp.concatenate([strengths[targets] * steps, strengths]),
            jnp.concatenate([claims[targets], claims]),
            rows,
        )
    sources, targets = jnp.concatenate([sources, targets]), jnp.concatenate([targets, sources])
    weights = jnp.where(claims[sources] < 0, jnp.tile(weights, 2), 0)
    roots = lowest_connected(sources, targets, (weights > 0) & (claims[targets] < 0), rows)
    offers = jnp.where(claims[targets] < 0, 0, weights)
    _, offered = _best(roots[sources], offers, claims[targets], rows)
    return jnp.where(claims < 0, offered[roots], claims), roots


def _nearest_hosts(features: Array, hosts: Array) -> Array:
    def nearest(own: Array, vertex: Array) -> Array:
        turns = below(len(hosts), scramble(vertex)) + jnp.arange(len(hosts), dtype=jnp.int32)
        turns %= len(hosts)
        return turns[jnp.argmin(jnp.sum((hosts - own[None]) ** 2, axis=1)[turns])]

    vertices = jnp.arange(len(features), dtype=jnp.uint32)
    return map_rows(nearest, features, vertices, row_elements=hosts.size + len(hosts))


def _heaviest_links(a: Array, b: Array, weights: Array, masses: Array, dtype: Any) -> list[Array]:
    """Merges the edges between aggregates ``a`` and ``b``, and keeps the heaviest of each."""
    size, edges = len(masses), 2 * len(a)
    weights = jnp.tile(jnp.where((a != b) & (weights >= _WEIGHT_UNIT), weights / 2, 0), 2)
    own = jnp.where(weights > 0, jnp.concatenate([a, b]), size)
    own, other, weights = lax.sort((own, jnp.concatenate([b, a]), weights), num_keys=2)
    is_first = jnp.pad((jnp.diff(own) != 0) | (jnp.diff(other) != 0), (1, 0), constant_values=True)
    links = jnp.cumsum(is_first, dtype=dtype) - 1
    sums = segment_summer(links, edges)(weights[:, None])[links, 0]
    scores = sums / jnp.sqrt(masses[other].astype(jnp.float32))
    own, _, negated, sums = lax.sort(
        (jnp.where(is_first, own, size), -scores, -other, sums), num_keys=3
    )
    slots = jnp.arange(edges, dtype=dtype) - jnp.searchsorted(own, own).astype(dtype)
    unused = jnp.zeros_like(masses)[:, None] + lax.broadcasted_iota(jnp.int32, (size, DEGREE), 0)
    return [
        unused.at[own, slots].set(-negated, mode="drop"),
        jnp.zeros_like(unused, jnp.float32).at[own, slots].set(sums, mode="drop"),
    ]


def _coarsening_reference(
    indptr: Array,
    targets: Array,
    weights: Array,
    masses: Array,
    features: Array,
    *,
    aggregates: int,
    is_symmetric: bool,
    is_wide: bool,
    passes: int,
) -> list[Array]:
    del is_symmetric, passes  # They only save the kernels time and memory.
    if masses.ndim == 0:
        masses = (jnp.arange(len(features), dtype=jnp.int32) < masses).astype(jnp.int32)
    sources, features = (
        edge_sources(indptr, len(targets)),
        features.clip(-_MAX_FEATURE, _MAX_FEATURE),
    )
    parents, roots = _find_landmarks(sources, targets, weights, len(masses), aggregates)
    groups = jnp.where(parents < 0, aggregates, parents)
    coarse_masses = jnp.zeros_like(masses, shape=aggregates).at[groups].add(masses, mode="drop")
    sums = segment_summer(groups, aggregates)(features * masses[:, None].astype(jnp.float32))
    centroids = sums / jnp.maximum(coarse_masses, 1)[:, None].astype(jnp.float32)
    hosts = jnp.where(masses > 0, _nearest_hosts(features, centroids[:_MAX_HOSTS])[roots], 0)
    parents = jnp.where(parents < 0, hosts, parents)
    with numbering(needs_int64(2 * len(sources))) as dtype:
        links = _heaviest_links(parents[sources], parents[targets], weights, coarse_masses, dtype)
    with numbering(is_wide) as dtype:
        coarse_indptr = jnp.zeros_like(masses, dtype, shape=aggregates + 1)
        coarse_indptr += DEGREE * jnp.arange(aggregates + 1, dtype=dtype)
    return [parents, coarse_indptr, *links, coarse_masses, centroids]


def _coarsening_results(
    *operands: Any, aggregates: int, is_wide: bool, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    features = operands[4]
    return [
        jax.ShapeDtypeStruct(features.shape[:1], jnp.int32),
        jax.ShapeDtypeStruct((aggregates + 1,), edge_dtype(is_wide)),
        jax.ShapeDtypeStruct((aggregates, DEGREE), jnp.int32),
        jax.ShapeDtypeStruct((aggregates, DEGREE), jnp.float32),
        jax.ShapeDtypeStruct((aggregates,), jnp.int32),
        jax.ShapeDtypeStruct((aggregates, features.shape[1]), jnp.float32),
    ]


def _interpolation_reference(
    indptr: Array,
    targets: Array,
    weights: Array,
    parents: Array,
    coarse: Array,
    seed: Array,
    *,
    sweeps: int,
) -> list[Array]:
    by_row = segment_summer(edge_sources(indptr, len(targets)), len(parents))
    degrees = by_row(weights[:, None])

    def sweep(_: Array, x: Array) -> Array:
        return jnp.where(degrees > 0, (x + by_row(weights[:, None] * x[targets]) / degrees) / 2, x)

    positions = lax.fori_loop(0, sweeps, sweep, coarse[parents])
    return [positions + _JITTER * noise(seed, positions.shape)]


def _interpolation_results(*operands: Any, sweeps: int) -> list[jax.ShapeDtypeStruct]:
    parents, coarse = operands[3:5]
    return [jax.ShapeDtypeStruct((parents.shape[0], coarse.shape[1]), jnp.float32)]


_coarsening = Op(
    "coarsening",
    trace_name="umap_coarsening",
    results=_coarsening_results,
    reference=_coarsening_reference,
)
_interpolation = Op(
    "interpolation",
    trace_name="umap_interpolation",
    results=_interpolation_results,
    reference=_interpolation_reference,
)
