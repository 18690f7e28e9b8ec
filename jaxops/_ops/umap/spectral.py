"""Spectral initialization: embeds each connected component by its own leading eigenvectors."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import look_up
from jaxops._core.native import CONSTANTS
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.umap.coarsening import DEGREE, coarsen
from jaxops._ops.umap.edges import edge_sources, lowest_connected, segment_summer
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.noise import noise

# cuda/ops/umap/constants.h explains these.
_GAPS_AND_DEGREES: tuple[tuple[float, int], ...] = CONSTANTS["umap"]["filters"]
_LIFT: float = CONSTANTS["umap"]["lift"]
_MIN_MEAN_SQUARE: float = CONSTANTS["umap"]["min_mean_square"]
_MIN_EDGE_WEIGHT: float = CONSTANTS["umap"]["min_edge_weight"]

# The filters converge on a chain of this length.
_COARSEST_VERTICES = 32
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def spectral_init(
    graph: FuzzyGraph, count: Array, seed: Array, dims: int, implementation: Implementation
) -> Array:
    """Float32 positions for the first ``count`` vertices."""
    labels, block = cascaded_eigenvectors(graph, count, seed, dims, implementation)
    centres, radii = _arrange_components(labels, jnp.arange(len(labels)) < count, block)
    # tanh keeps outliers within their component's area. The noise separates identical rows.
    return centres + radii * (jnp.tanh(block / 3) + noise(seed, block.shape) / 1000)


def cascaded_eigenvectors(
    graph: FuzzyGraph, count: Array, seed: Array, dims: int, implementation: Implementation
) -> tuple[Array, Array]:
    """As ``eigenvectors``, but starts from those of ever coarser graphs.

    A filter cannot tell the slowest modes of a long chain apart. On a coarse graph they are fast.
    """
    no_features = jnp.zeros((len(graph.indptr) - 1, 0), jnp.float32)
    levels, graph, _ = coarsen(graph, no_features, count, _COARSEST_VERTICES, implementation)
    block = noise(seed, (len(graph.indptr) - 1, dims))
    for level in reversed(levels):
        _, block = eigenvectors(_mutual_edges(graph), block, implementation)
        # The kernel needs a mean square of at most 1, which clipping peaks ensures.
        block = jnp.clip(level.interpolate(block, seed, implementation) / 4, -1, 1)
        graph = level.graph
    return eigenvectors(graph, block, implementation)


def _mutual_edges(coarse: FuzzyGraph) -> FuzzyGraph:
    """Makes a coarse graph symmetric, as the filter needs it to be."""
    table = coarse.indices.reshape(-1, DEGREE)
    own = jnp.arange(len(table), dtype=jnp.int32)[:, None, None]
    is_mutual = (look_up(table, table) == own).any(axis=2)
    return coarse._replace(weights=jnp.where(is_mutual.ravel(), coarse.weights, 0))


def eigenvectors(
    graph: FuzzyGraph, block: Array, implementation: Implementation
) -> tuple[Array, Array]:
    """Each vertex's component label, and its entries in that component's leading eigenvectors."""
    (labels,) = _components(*graph, implementation=implementation)
    order = jnp.argsort(labels, stable=True, dtype=jnp.int32)
    operands = *graph, labels, order, block
    return labels, _eigenvectors(*operands, implementation=implementation)[0]


def _arrange_components(labels: Array, included: Array, like: Array) -> tuple[Array, Array]:
    """The centre and radius of each vertex's component, with larger components given more space.

    Components lie on a golden-angle spiral with the largest at the centre, or in one dimension on a
    line.
    """
    rows, dims = like.shape
    # An excluded row is a component by itself, so masking afterwards gives the same sizes.
    # Scattering a sharded mask can abort XLA's partitioner.
    sizes = jnp.where(included, jnp.zeros_like(labels).at[labels].add(1), 0)
    numbers = jnp.arange(rows, dtype=jnp.int32)
    negated, order = lax.sort_key_val(-sizes, numbers)
    rank = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)[labels]
    before = (negated - jnp.cumsum(negated))[rank].astype(like.dtype)[:, None]
    size = sizes[labels].astype(like.dtype)[:, None]
    if dims == 1:
        return before + size / 2, size / 3
    distance = jnp.where(before > 0, jnp.sqrt(before) + jnp.sqrt(size) / 2, 0)
    angle = _GOLDEN_ANGLE * rank.astype(like.dtype)[:, None]
    centres = distance * jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)
    return jnp.pad(centres, ((0, 0), (0, dims - 2))), jnp.sqrt(size) * 0.7


def _components_reference(indptr: Array, neighbors: Array, weights: Array) -> list[Array]:
    sources = edge_sources(indptr, len(neighbors))
    return [lowest_connected(sources, neighbors, weights >= _MIN_EDGE_WEIGHT, len(indptr) - 1)]


def _eigenvectors_reference(
    indptr: Array,
    neighbors: Array,
    weights: Array,
    labels: Array,
    order: Array,
    block: Array,
) -> list[Array]:
    del order  # It only speeds the kernels up.
    rows, weights = len(block), jnp.where(weights < _MIN_EDGE_WEIGHT, 0, weights)
    by_row = segment_summer(edge_sources(indptr, len(neighbors)), rows)
    by_component = segment_summer(labels, rows)
    degrees = by_row(weights[:, None])
    degree_fractions = jnp.where(degrees > 0, degrees / by_component(degrees)[labels], 0)

    def walk(x: Array) -> Array:
        return jnp.where(degrees > 0, by_row(weights[:, None] * x[neighbors]) / degrees, 0)

    for gap, degree in _GAPS_AND_DEGREES:
        block = _apply_chebyshev(walk, block, gap, degree)
        block = _orthonormalize(lambda x: by_component(degree_fractions * x)[labels], block)
    return [block]


def _apply_chebyshev(
    walk: Callable[[Array], Array], block: Array, gap: float, degree: int
) -> Array:
    centre, radius = -gap / 2, 1 - gap / 2
    at_one = (1 - centre) / radius

    def shifted_walk(x: Array) -> Array:
        return (walk(x) - centre * x) / radius

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ratio, previous, current = state
        following = 1 / (2 * at_one - ratio)
        return following, current, following * (2 * shifted_walk(current) - ratio * previous)

    first = jnp.asarray(1 / at_one, block.dtype), block, shifted_walk(block) / at_one
    ripple = 1 / math.cosh(degree * math.acosh(at_one))
    return lax.fori_loop(1, degree, step, first)[2] + _LIFT * ripple * block


def _orthonormalize(mean: Callable[[Array], Array], block: Array) -> Array:
    basis = jnp.ones_like(block[:, :1])
    for c in range(block.shape[1]):
        column = block[:, c : c + 1]
        column -= jnp.sum(mean(column * basis) * basis, axis=1, keepdims=True)
        square = mean(column * column)
        unit = jnp.where(square > _MIN_MEAN_SQUARE, column * lax.rsqrt(square), 0)
        basis = jnp.hstack([basis, unit])
    return basis[:, 1:]


_components = Op(
    "components",
    trace_name="umap_components",
    results=lambda indptr, *_: [jax.ShapeDtypeStruct((indptr.shape[0] - 1,), jnp.int32)],
    reference=_components_reference,
)
_eigenvectors = Op(
    "eigenvectors",
    trace_name="umap_eigenvectors",
    results=lambda *operands: operands[-1:],
    reference=_eigenvectors_reference,
)
