"""``leiden``: its checks and its op."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.checks import Checks
from jaxops._core.floats import compute_dtype
from jaxops._core.integers import saturated
from jaxops._core.narrowing import x64_for
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.leiden.reference import reference
from jaxops._ops.umap.edges import edge_dtype, needs_int64
from jaxops._ops.umap.graph import FuzzyGraph, check_row_count
from jaxops._ops.umap.noise import seed_of

UNTIL_CONVERGED = -1
"""In place of a number of iterations: go on while they raise modularity."""


def leiden(
    graph: FuzzyGraph,
    key: Array,
    *,
    resolution: ArrayLike = 1.0,
    implementation: Implementation = None,
) -> Array:
    """Divides a graph into connected communities of high modularity, with the Leiden algorithm.

    Args:
        graph: from ``fuzzy_graph`` or ``FuzzyGraph.from_scipy``.
        key: a random key. The same key gives the same labels on every device.
        resolution: at least 0. A higher one gives more communities. It may be traced.

    Returns:
        ``(n,)`` int32 labels that count from 0, the largest community first. All are -1 if a traced
        resolution or a weight is negative or not finite, or the graph is malformed or directed.
    """
    check = Checks("leiden")
    check.implementation(implementation)
    graph, key = _check_graph(check, graph), check.random_key("key", key)
    resolution = _check_resolution(check, resolution)
    iterations = jnp.asarray(UNTIL_CONVERGED, np.int32)
    return find_communities(graph, seed_of(key), resolution, iterations, implementation)


def find_communities(
    graph: FuzzyGraph,
    seed: Array,
    resolution: Array,
    iterations: Array,
    implementation: Implementation = None,
) -> Array:
    weights, resolution = lax.stop_gradient((graph.weights, resolution))
    operands = graph.indptr, graph.indices, weights, seed, resolution, iterations
    return _leiden(*operands, implementation=implementation)[0]


def _check_graph(check: Checks, graph: FuzzyGraph) -> FuzzyGraph:
    if not isinstance(graph, FuzzyGraph):
        raise check.type_error(
            f"graph must be a FuzzyGraph, got {type(graph).__name__}; "
            "make one with fuzzy_graph or FuzzyGraph.from_scipy"
        )
    indices = saturated(check.indices("graph.indices", graph.indices))
    weights = check.floats("graph.weights", graph.weights)
    is_wide = needs_int64(indices.size)
    with x64_for(np.empty(0, edge_dtype(is_wide))):
        indptr = saturated(check.indices("graph.indptr", graph.indptr), edge_dtype(is_wide))
    if indptr.ndim != 1 or indices.ndim != 1 or not indptr.size:
        raise check.value_error(
            f"graph must have an indptr of shape (n + 1,) and indices of shape (edges,), got "
            f"{indptr.shape} and {indices.shape}; use jax.vmap for a batch of graphs"
        )
    check.same_shape(("graph.weights", "graph.indices"), weights, indices)
    check_row_count(check, indptr.size - 1)
    return FuzzyGraph(indptr, indices, weights.astype(compute_dtype(weights.dtype)))


def _check_resolution(check: Checks, value: ArrayLike) -> Array:
    if not isinstance(value, Array | np.ndarray):
        value = check.fits("resolution", check.real("resolution", value), np.float32)
    resolution = check.numbers("resolution", value)
    check.has_shape("resolution", resolution, (), "use jax.vmap for several")
    return resolution.astype(np.float32)


_leiden = Op(
    "leiden",
    results=lambda indptr, *_: [jax.ShapeDtypeStruct((indptr.size - 1,), np.int32)],
    reference=reference,
)
