"""``umap_transform``: embeds new rows in an existing embedding, which stays fixed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxops._core.batches import in_mesh_of, replicated
from jaxops._core.checks import Checks
from jaxops._core.narrowing import x64_for
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import AnyMetric, Metric, MetricFunction, parse_metric
from jaxops._ops.distances.points import (
    as_floats,
    check_columns,
    check_domain,
    check_points,
    check_squares,
    x64_for_points,
)
from jaxops._ops.distances.row_sharding import AxisName
from jaxops._ops.knn.lists import mask_slots
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.knn.search import knn
from jaxops._ops.umap.arguments import (
    METRICS,
    check_layout,
    check_recall,
    check_rows,
    check_sharding,
)
from jaxops._ops.umap.connectivity import Connectivity, check_connectivity
from jaxops._ops.umap.graph import check_neighbors
from jaxops._ops.umap.layout import LayoutSettings
from jaxops._ops.umap.placement import FixedPoints, place
from jaxops._ops.umap.space import Space, check_space

# umap-learn's default depends on the number of new rows, but a row's position here must not.
_DEFAULT_EPOCHS = 300


def umap_transform(
    new: ArrayLike,
    x: ArrayLike,
    embedding: ArrayLike,
    key: Array,
    *,
    n_neighbors: int = 15,
    metric: str | MetricFunction = "euclidean",
    min_dist: float = 0.1,
    spread: float = 1.0,
    n_epochs: int | None = None,
    neighbors: Neighbors | None = None,
    recall_target: float | None = None,
    learning_rate: float = 1.0,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    a: float | None = None,
    b: float | None = None,
    local_connectivity: float = 1.0,
    disconnection_distance: float | None = None,
    output_metric: str = "euclidean",
    mesh: Mesh | AbstractMesh | None = None,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Array:
    """Embeds the rows of ``new`` in ``embedding``, the result of ``umap`` on ``x``.

    Pass the same settings as to that call. A row's position depends only on its neighbours, so with
    an exact search it does not depend on the other new rows. A row at distance 0 from a row of
    ``x`` gets that row's position. A row that holds NaN or inf, or has no neighbour, comes out as
    NaN. Rows of ``x`` whose embedding is not finite are ignored.

    Args:
        new: shape ``(m, d)``, or ``(m, n)`` distances to the rows of ``x`` with
            ``metric="precomputed"``. In that case, only the length of ``x`` matters.
        x: shape ``(n, d)``.
        embedding: shape ``(n, n_components)``.
        n_epochs: the number of epochs of the fit. As in umap-learn, a third as many are run, by
            default 100, at a quarter of ``learning_rate``.
        neighbors: precomputed neighbours of the new rows among the rows of ``x``, which replace the
            search.
        recall_target: as in ``umap``. Only a search for many new rows is approximate.
        disconnection_distance: as in ``umap``. Rows of ``x`` that far away are not neighbours.

    Returns:
        Shape ``(m, n_components)``: float64 if ``embedding`` is float64, and otherwise float32.
    """
    check = Checks("umap_transform")
    check.implementation(implementation)
    parsed = parse_metric(check, metric, METRICS)
    sharding = check_sharding(check, mesh, axis_name, x, new)
    queries, data = check_points(check, "new", new), check_points(check, "x", x)
    points = check.matrix("embedding", embedding)
    if parsed != Metric.PRECOMPUTED:
        check_columns(check, ("new", "x"), queries, data)
        check_domain(check, parsed, new=queries, x=data)
        check_squares(check, "x", parsed, data)
    elif queries.shape[1] != len(data):
        raise check.value_error(
            f"precomputed new has shape {queries.shape} and x has {len(data)} rows; "
            "pass each new row's distances to all of them"
        )
    if len(points) != len(data):
        raise check.value_error(
            f"embedding has {len(points)} rows and x has {len(data)}; pass the embedding of x"
        )
    check.integer("the number of rows of x", len(data), 0)
    n_neighbors = check.integer("n_neighbors", n_neighbors, 2)
    settings = check_placement(
        check,
        points.dtype,
        n_epochs=n_epochs,
        min_dist=min_dist,
        spread=spread,
        a=a,
        b=b,
        learning_rate=learning_rate,
        negative_sample_rate=negative_sample_rate,
        repulsion_strength=repulsion_strength,
    )
    connectivity = check_connectivity(
        check,
        metric,
        local_connectivity=local_connectivity,
        disconnection_distance=disconnection_distance,
    )
    space = check_space(check, output_metric, points.shape[1])
    key, recall = check.random_key("key", key), check_recall(check, recall_target)
    if sharding:
        points, key = sharding.move_to_mesh((points, key))
    included = jnp.isfinite(points).all(axis=1)
    others = max(min(n_neighbors - 1, len(data)), 1)
    if neighbors is None:
        options = {"mesh": mesh, "axis_name": axis_name, "implementation": implementation}
        matrices = (queries, None) if parsed == Metric.PRECOMPUTED else (queries, data)
        with x64_for_points(*matrices):
            queries, data = as_floats(check, parsed, sharding, *matrices)
            neighbors = _search(
                queries, data, included, others, parsed, options | {"recall_target": recall}
            )
    else:
        neighbors = check_neighbors(check, neighbors, others + 1)
        check_rows(check, neighbors, "new", len(queries))
        if parsed != Metric.PRECOMPUTED:
            with x64_for_points(queries):
                finite = replicated(jnp.isfinite(queries).all(axis=1))
            with x64_for(neighbors.distances):
                neighbors = mask_slots(neighbors, finite[:, None])
    operands = neighbors, points, included, key, connectivity
    with x64_for(neighbors.distances), in_mesh_of(neighbors, points, key):
        return _transform(*operands, n_neighbors, settings, space, implementation)


def check_placement(check: Checks, dtype: Any, *, n_epochs: Any, **layout: Any) -> LayoutSettings:
    """The settings for new rows, from those of the fit."""
    epochs = _DEFAULT_EPOCHS if n_epochs is None else n_epochs
    fit = check_layout(check, dtype, n_epochs=epochs, **layout)
    return fit._replace(epochs=fit.epochs // 3, learning_rate=fit.learning_rate / 4)


def _search(
    new: Any, x: Any, included: Array, k: int, metric: AnyMetric, options: Any
) -> Neighbors:
    if metric != Metric.PRECOMPUTED:
        # The distances are rounded later, so fetch extra rows that may then tie with the k-th.
        spare = k if new.dtype == jnp.float64 else 0
        found = knn(x, k + spare, queries=new, metric=metric, where=included, **options)
    elif len(new) == len(included):  # `where` would mask the rows of a square matrix too.
        masked = jnp.where(included[None], new, jnp.inf)
        found = knn(masked, k, metric=metric, include_self=True, **options)
    else:
        found = knn(new, k, metric=metric, include_self=True, where=included, **options)
    return Neighbors(*map(replicated, found))


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _transform(
    neighbors: Neighbors,
    embedding: Array,
    included: Array,
    key: Array,
    connectivity: Connectivity,
    n_neighbors: int,
    settings: LayoutSettings,
    space: Space,
    implementation: Implementation,
) -> Array:
    if len(embedding) == 0:
        return jnp.full((len(neighbors.indices), embedding.shape[1]), jnp.nan, embedding.dtype)
    ranks = jnp.where(included, jnp.cumsum(included, dtype=jnp.int32) - 1, -1)
    fixed = FixedPoints(embedding[_included_first(included)], ranks, included.sum(dtype=jnp.int32))
    return place(
        neighbors,
        n_neighbors,
        fixed,
        placement_seed(key),
        settings,
        implementation,
        connectivity,
        space,
    )


def placement_seed(key: Array) -> Array:
    return jax.random.bits(key, (), jnp.uint32)


def _included_first(included: Array) -> Array:
    """The indices of the included rows in order, followed by those of the other rows."""
    numbers = jnp.arange(len(included), dtype=jnp.int32)
    return lax.sort_key_val((~included).astype(jnp.int32), numbers)[1]
