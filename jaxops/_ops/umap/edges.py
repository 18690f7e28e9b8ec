"""Reductions over the edges of a graph in CSR format, for the references."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def edge_sources(indptr: Array, edges: int) -> Array:
    """The row of each edge. Padding belongs to a row after the last."""
    return jnp.searchsorted(indptr[1:], jnp.arange(edges, dtype=indptr.dtype), side="right").astype(
        jnp.int32
    )


def segment_summer(groups: Array, count: int) -> Callable[[Array], Array]:
    """A deterministic ``segment_sum`` by ``groups``. JAX's has no fixed order on a GPU."""
    order = jnp.argsort(groups, stable=True)
    ordered = groups[order]
    bounds = jnp.searchsorted(ordered, jnp.arange(count + 1, dtype=groups.dtype))
    index_in_group = jnp.arange(len(groups), dtype=bounds.dtype) - bounds[ordered]
    sizes = jnp.diff(bounds)

    def scan_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, sums = state
        earlier = jnp.where(index_in_group[:, None] >= step, jnp.roll(sums, step, axis=0), 0)
        return 2 * step, sums + earlier

    def total(values: Array) -> Array:
        initial_state = jnp.ones_like(sizes[0]), values[order]
        _, sums = lax.while_loop(lambda state: state[0] < sizes.max(), scan_step, initial_state)
        return jnp.where(sizes[:, None] > 0, sums[bounds[1:] - 1], 0)

    return total


def lowest_connected(sources: Array, targets: Array, is_edge: Array, vertices: int) -> Array:
    """The lowest vertex that each one reaches. The edges must come in both directions."""

    def propagate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = state[1]
        offered = jnp.where(is_edge, labels[targets], vertices)
        lowered = labels.at[sources].min(offered, mode="drop")
        return labels, lowered[lowered]

    labels = jnp.zeros_like(targets, shape=vertices) + jnp.arange(vertices, dtype=jnp.int32)
    return lax.while_loop(lambda s: (s[0] != s[1]).any(), propagate, (labels - 1, labels))[1]
