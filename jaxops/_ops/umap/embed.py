"""``umap``: checks the arguments, and runs the stages in order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxops._core.batches import in_mesh_of
from jaxops._core.checks import Checks
from jaxops._core.narrowing import x64_for
from jaxops._core.primitive import Implementation
from jaxops._ops.distances.metrics import Metric, MetricFunction, parse_metric
from jaxops._ops.distances.points import (
    Points,
    check_domain,
    check_points,
    check_squares,
    result_dtype,
)
from jaxops._ops.distances.row_sharding import AxisName
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.arguments import (
    DEFAULT_EPOCHS,
    DENSMAP_EPOCHS,
    INITS,
    METRICS,
    check_density,
    check_layout,
    check_pca,
    check_recall,
    check_rows,
    check_sharding,
    fitting_neighbors,
)
from jaxops._ops.umap.connectivity import check_connectivity
from jaxops._ops.umap.graph import check_neighbors, check_row_count
from jaxops._ops.umap.lay_out import lay_out, schedule_for
from jaxops._ops.umap.noise import seed_of
from jaxops._ops.umap.prepare import Request, prepare
from jaxops._ops.umap.space import check_space
from jaxops._ops.umap.weights import check_classes

_lay_out = jax.jit(lay_out, static_argnums=(2, 3))


def umap(
    x: ArrayLike,
    key: Array,
    *,
    n_neighbors: int = 15,
    n_components: int = 2,
    metric: str | MetricFunction = "euclidean",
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
    set_op_mix_ratio: float = 1.0,
    local_connectivity: float = 1.0,
    disconnection_distance: float | None = None,
    densmap: bool = False,
    dens_lambda: float = 2.0,
    dens_frac: float = 0.3,
    dens_var_shift: float = 0.1,
    output_metric: str = "euclidean",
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
        n_epochs: 400 by default, or 600 with ``densmap``. With 0, the result is the initialization.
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
        set_op_mix_ratio: with ``local_connectivity``, as in ``fuzzy_graph``.
        disconnection_distance: rows this far apart or farther are not neighbours, and a row that so
            loses all its edges comes out as NaN. The default is 2 for ``"cosine"`` and
            ``"correlation"``, 1 for ``"hellinger"`` and ``"jaccard"``, and otherwise inf.
        densmap: whether to keep local density, so that a wide cluster stays wider than a tight one.
        dens_lambda: the weight of that aim.
        dens_frac: from 0 to 1, the last part of the epochs in which it applies.
        dens_var_shift: is added to the variance of the local radii in the embedding.
        output_metric: ``"haversine"`` embeds on the unit sphere, as a polar angle and an azimuth.
            ``"hyperboloid"`` embeds in hyperbolic space, without the time coordinate.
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
    check_domain(check, parsed, x=data)
    check_squares(check, "x", parsed, data)
    n_neighbors = fitting_neighbors(check.integer("n_neighbors", n_neighbors, 2), rows)
    shape = (rows, check.integer("n_components", n_components, 1))
    space = check_space(check, output_metric, shape[1])
    density = check_density(
        check,
        space,
        densmap=densmap,
        dens_lambda=dens_lambda,
        dens_frac=dens_frac,
        dens_var_shift=dens_var_shift,
    )
    default_epochs = DENSMAP_EPOCHS if density else DEFAULT_EPOCHS
    settings = check_layout(
        check,
        dtype,
        n_epochs=default_epochs if n_epochs is None else n_epochs,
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
        set_op_mix_ratio=set_op_mix_ratio,
        local_connectivity=local_connectivity,
        disconnection_distance=disconnection_distance,
    )
    if neighbors is not None:
        neighbors = check_neighbors(check, neighbors, n_neighbors)
        check_rows(check, neighbors, "x", rows)
    key, given_init = check.random_key("key", key), _check_init(check, init, shape)
    init_name = init if isinstance(init, str) else None
    check_pca(check, init_name, parsed, data.shape, shape[1])
    classes = check_classes(check, labels, target_weight, rows)
    mask, recall = check.where(where, rows), check_recall(check, recall_target)
    if rows == 0:
        return jnp.zeros(shape, dtype)
    if sharding:
        with x64_for(neighbors and neighbors.distances):
            neighbors = sharding.move_to_mesh(neighbors)
        key, given_init, mask, classes = sharding.move_to_mesh((key, given_init, mask, classes))
    search = Search(n_neighbors - 1, parsed, Self.LEFT_OUT, implementation, recall)
    request = Request(search, init_name, shape, dtype, sharding, space=space)
    prepared = prepare(
        check, data, given_init, neighbors, mask, seed_of(key), request, limit=connectivity.limit
    )
    with in_mesh_of(prepared, classes):
        return _lay_out(
            prepared, classes, schedule_for(settings, request, rows, density), request, connectivity
        )


def _check_init(check: Checks, init: Any, shape: tuple[int, int]) -> Points | None:
    if isinstance(init, str):
        check.choice("init, unless it is an array,", init, INITS)
        return None
    given_init = check_points(check, "init", init)
    check.has_shape("init", given_init, shape, "give n_components for each row")
    return given_init
