"""``umap``: checks the arguments, and runs the stages in order."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxops._core.batches import in_mesh_of, look_up
from jaxops._core.checks import Checks
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import Metric, parse_metric
from jaxops._ops.distances.points import Points, check_points, check_squares, result_dtype
from jaxops._ops.distances.row_sharding import AxisName
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.arguments import (
    DEFAULT_EPOCHS,
    INITS,
    METRICS,
    check_key,
    check_layout,
    check_pca,
    check_recall,
    check_rows,
    check_sharding,
    fitting_neighbors,
)
from jaxops._ops.umap.graph import build_graph, check_neighbors, check_row_count
from jaxops._ops.umap.layout import (
    SMALL_DATA,
    LayoutSettings,
    Tuning,
    optimize_layout,
    steps_in_epoch,
)
from jaxops._ops.umap.multilevel import multilevel_init
from jaxops._ops.umap.noise import noise
from jaxops._ops.umap.prepare import Prepared, Request, prepare, rescale
from jaxops._ops.umap.spectral import spectral_init
from jaxops._ops.umap.weights import Classes, check_classes

# About a thousandth of the stiffness with which its neighbours hold a point.
_TETHER = 0.03
_WARMUP = 0.3
_ENOUGH_EPOCHS = 100
# The factor on the steps of an embedding with one dimension.
_LINE_RATE = 5.0


def umap(
    x: ArrayLike,
    key: Array,
    *,
    n_neighbors: int = 15,
    n_components: int = 2,
    metric: str = "euclidean",
    min_dist: float = 0.1,
    spread: float = 1.0,
    n_epochs: int | None = None,
    init: str | ArrayLike = "auto",
    neighbors: Neighbors | None = None,
    recall_target: float | None = None,
    where: ArrayLike | None = None,
    learning_rate: float = 1.0,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    a: float | None = None,
    b: float | None = None,
    labels: ArrayLike | None = None,
    target_weight: float = 0.5,
    mesh: Mesh | AbstractMesh | None = None,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Array:
    """Embeds the rows of ``x`` with UMAP.

    The parameters have the same meaning as in umap-learn. The same key gives bitwise identical
    results. Rows that ``where`` excludes, or that hold NaN or inf, come out as NaN and affect no
    other row.

    Args:
        x: shape ``(n, d)``, or ``(n, n)`` distances with ``metric="precomputed"``.
        key: a ``jax.random`` key.
        n_neighbors: the size of a neighbourhood, counting the row itself. It is reduced, with a
            warning, if there are no more rows than that.
        metric: any metric of ``knn`` except ``"dot"``.
        min_dist: how tightly points may pack. At most ``spread``.
        n_epochs: 400 by default. With 0, the result is the initialization.
        init: ``"auto"`` lays the data out from coarse to fine, which best keeps its overall shape.
            The others are ``"spectral"``, ``"pca"``, ``"random"`` and an ``(n, n_components)``
            array. Each of their columns is rescaled to span 0 to 10.
        neighbors: precomputed neighbours of the rows of ``x``, which replace the search.
        recall_target: as in ``knn``. By default, small data is searched exactly, and large data
            with a recall at which the embedding is just as good. Pass 1 for an exact search.
        where: ``(n,)`` bool, the rows to embed.
        a: with ``b``, sets the similarity curve directly instead of fitting it to ``min_dist`` and
            ``spread``.
        labels: ``(n,)`` integer classes for supervised UMAP, with -1 for an unknown class.
        target_weight: from 0 to 1, the weight of the labels relative to the data.
        mesh: with ``axis_name``, shards the search as in ``knn``. So does an ``Explicit`` sharding
            of the rows. Every device then computes the whole layout.

    Returns:
        Shape ``(n, n_components)``: float64 if ``x`` is float64, and otherwise float32.
    """
    check = Checks("umap")
    check.implementation(implementation)
    sharding = check_sharding(check, mesh, axis_name, x)
    data = check_points(check, "x", x)
    rows, dtype = check_row_count(check, len(data)), result_dtype(data)
    parsed = parse_metric(check, metric, METRICS)
    if parsed == Metric.PRECOMPUTED and data.shape[1] != rows:
        raise check.value_error(
            f"precomputed x must be square, got shape {data.shape}; pass the rows' distances to "
            "each other, or name another metric"
        )
    check_squares(check, "x", parsed, data)
    n_neighbors = fitting_neighbors(check.integer("n_neighbors", n_neighbors, 2), rows)
    shape = (rows, check.integer("n_components", n_components, 1))
    settings = check_layout(
        check,
        dtype,
        n_epochs=DEFAULT_EPOCHS if n_epochs is None else n_epochs,
        min_dist=min_dist,
        spread=spread,
        a=a,
        b=b,
        learning_rate=learning_rate,
        negative_sample_rate=negative_sample_rate,
        repulsion_strength=repulsion_strength,
    )
    if neighbors is not None:
        neighbors = check_neighbors(check, neighbors, n_neighbors)
        check_rows(check, neighbors, "x", rows)
    key, given_init = check_key(check, key), _check_init(check, init, shape)
    init_name = init if isinstance(init, str) else None
    check_pca(check, init_name, parsed, data.shape, shape[1])
    classes = check_classes(check, labels, target_weight, rows)
    mask, recall = check.where(where, rows), check_recall(check, recall_target)
    if rows == 0:
        return jnp.zeros(shape, dtype)
    if sharding:
        key, given_init, neighbors, mask, classes = sharding.move_to_mesh(
            (key, given_init, neighbors, mask, classes)
        )
    search = Search(n_neighbors - 1, parsed, Self.LEFT_OUT, implementation, recall)
    request = Request(search, init_name, shape, dtype, sharding)
    prepared = prepare(check, data, given_init, neighbors, mask, key, request)
    return lay_out(prepared, classes, request, settings)


def _check_init(check: Checks, init: Any, shape: tuple[int, int]) -> Points | None:
    if isinstance(init, str):
        check.choice("init, unless it is an array,", init, INITS)
        return None
    given_init = check_points(check, "init", init)
    check.has_shape("init", given_init, shape, "give n_components for each row")
    return given_init


def lay_out(
    prepared: Prepared, classes: Classes | None, request: Request, settings: LayoutSettings
) -> Array:
    """The stages after the search: the graph, the initialization and the layout."""
    with in_mesh_of(prepared, classes):
        return _embed(prepared, classes, request, settings)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _embed(
    prepared: Prepared, classes: Classes | None, request: Request, settings: LayoutSettings
) -> Array:
    neighbors, shuffle, seed, features, initial = prepared
    search, init, (rows, dims), dtype, _ = request
    n_neighbors, implementation, count = search.k + 1, search.implementation, shuffle.included
    if classes:
        classes = classes._replace(labels=look_up(classes.labels, shuffle.rows))
    graph = build_graph(neighbors, classes, count, n_neighbors, implementation, shuffle)
    graph = graph._replace(weights=graph.weights.astype(dtype))

    anchors = None
    if initial is not None:
        initial = look_up(initial, shuffle.rows)
    elif features is not None:
        features = look_up(features, shuffle.rows)
        initial, anchors = multilevel_init(
            graph, features, count, seed, n_neighbors, dims, implementation
        )
        initial, anchors = (settings.length * x.astype(dtype) for x in (initial, anchors))
    else:
        initial = (
            spectral_init(graph, count, seed, dims, implementation)
            if init == "spectral"
            else noise(seed, (rows, dims))
        )
        initial = rescale(initial.astype(dtype), jnp.arange(rows) < count)
    settings, tuning = _tune(settings, n_neighbors, request.shape, anchors is not None)
    embedding = optimize_layout(
        graph, initial, anchors, count, seed, settings, tuning, implementation
    )
    is_included = (shuffle.vertices < count)[:, None]
    return jnp.where(is_included, look_up(embedding, shuffle.vertices), jnp.nan)


def _tune(
    settings: LayoutSettings, n_neighbors: int, shape: tuple[int, int], is_anchored: bool
) -> tuple[LayoutSettings, Tuning]:
    """Adapts the layout of the rows to the number of epochs and to the embedding's shape."""
    rows, dims = shape
    # A short run has no time to recover from a warmup, or from long steps away from a good start.
    patience = min(settings.epochs / _ENOUGH_EPOCHS, 1)
    if is_anchored:
        settings = settings._replace(learning_rate=settings.learning_rate * math.sqrt(patience))
    # A region with more points bends more easily, so a weaker tether holds it as well.
    tether = _TETHER * min(SMALL_DATA / rows, 1) ** (1 / 8)
    tuning = Tuning(steps_in_epoch(n_neighbors), tether, _WARMUP * patience**2)
    if dims == 1:
        # On a line, parts that overlap cannot move around each other, and have to jump apart.
        tuning = tuning._replace(tether=0.0, warmup=0.0, min_rate_scale=_LINE_RATE * patience)
    return settings, tuning
