"""Edge numbers, and the references' reductions over the edges of a graph in CSR format."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.integers import INT32_MAX

LARGE_GRAPH = 1 << 17
"""With more vertices than this, the stages choose to save memory."""
_MAX_INT32_EDGES = INT32_MAX


def needs_int64(edges: int) -> bool:
    """Whether ``indptr`` is int64 at this capacity, even without ``jax_enable_x64``.

    Only ops may compute with ``indptr``, because plain JAX would truncate it.
    """
    return edges > _MAX_INT32_EDGES


def edge_dtype(is_wide: bool) -> np.dtype[Any]:
    return np.dtype(np.int64 if is_wide else np.int32)


@contextlib.contextmanager
def numbering(is_wide: bool) -> Iterator[np.dtype[Any]]:
    """Gives a reference the ``edge_dtype``, and lets it compute in that."""
    with jax.enable_x64() if is_wide else contextlib.nullcontext():
        yield edge_dtype(is_wide)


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
