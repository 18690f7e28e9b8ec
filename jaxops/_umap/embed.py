"""UMAP from data to embedding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._batches import in_mesh_of
from jaxops._checks import Checks
from jaxops._knn import Neighbors, knn
from jaxops._metrics import Metric, parse_metric
from jaxops._primitive import Implementation
from jaxops._umap.graph import build_graph, check_edges, check_neighbors
from jaxops._umap.layout import LayoutSettings, fit_curve, lay_out
from jaxops._umap.spectral import spectral_start

_START_WIDTH = 10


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
    init: str | ArrayLike = "spectral",
    neighbors: Neighbors | None = None,
    where: ArrayLike | None = None,
    learning_rate: float = 1.0,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    implementation: Implementation = None,
) -> Array:
    """Embeds the rows of ``x`` with UMAP, on exact neighbours.

    The parameters mean what they mean in umap-learn. The same key gives the same bits. Rows that
    ``where`` excludes, or that hold NaN or inf, come out as NaN and affect no other row.

    Args:
        x: shape ``(n, d)``, or ``(n, n)`` distances with ``metric="precomputed"``.
        key: a ``jax.random`` key.
        n_neighbors: the size of a neighbourhood, counting the row itself.
        metric: any of ``knn``'s but ``"dot"``.
        min_dist: how tightly points may pack. At most ``spread``.
        n_epochs: by default 500 for up to 10,000 rows, and 200 for more. 0 returns the start.
        init: ``"spectral"``, ``"random"`` or an ``(n, n_components)`` array. Each column of the
            start is rescaled to span 0 to 10.
        neighbors: of the rows of ``x`` among each other, to use in place of a search.
        where: ``(n,)`` bool, the rows to embed.

    Returns:
        Shape ``(n, n_components)``: float64 if ``x`` is, and otherwise float32.
    """
    check = Checks("umap")
    check.implementation(implementation)
    x = check.matrix("x", x)
    rows = len(x)
    if parse_metric(check, metric, refuse=Metric.DOT) == Metric.PRECOMPUTED and x.shape[1] != rows:
        raise check.value_error(
            f"precomputed x must be square, got shape {x.shape}; pass the rows' distances to each "
            "other, or name another metric"
        )
    n_neighbors = check.integer("n_neighbors", n_neighbors, 2)
    check_edges(check, rows, n_neighbors - 1)
    shape = (rows, check.integer("n_components", n_components, 1))
    min_dist, spread = check.real("min_dist", min_dist), check.real("spread", spread, positive=True)
    if min_dist > spread:
        raise check.value_error(f"min_dist must be at most spread={spread}, got {min_dist}")
    if n_epochs is None:
        n_epochs = 500 if rows <= 10_000 else 200
    settings = LayoutSettings(
        check.integer("n_epochs", n_epochs, 0),
        check.integer("negative_sample_rate", negative_sample_rate, 0),
        *fit_curve(min_dist, spread),
        check.real("learning_rate", learning_rate, positive=True),
        check.real("repulsion_strength", repulsion_strength),
    )
    if neighbors is not None:
        neighbors = check_neighbors(check, neighbors, n_neighbors)
        if len(neighbors.indices) != rows:
            raise check.value_error(
                f"neighbors has {len(neighbors.indices)} rows and x has {rows}; "
                "pass the neighbours of x"
            )
    key, given = _check_key(check, key), _check_init(check, init, shape)
    operands = x, key, given, neighbors, check.where(where, rows)
    with in_mesh_of(operands):
        return _embed(
            *operands,
            n_neighbors=n_neighbors,
            shape=shape,
            metric=metric,
            spectral=given is None and init == "spectral",
            settings=settings,
            implementation=implementation,
        )


def _check_key(check: Checks, key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == jnp.uint32 and shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
        return jax.random.wrap_key_data(jnp.asarray(key))
    got = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise check.type_error(f"key must be one random key, got {got}; pass jax.random.key(seed)")


def _check_init(check: Checks, init: Any, shape: tuple[int, int]) -> Array | None:
    if isinstance(init, str):
        check.choice("init, unless it is an array,", init, ("spectral", "random"))
        return None
    given = check.matrix("init", init)
    if given.shape != shape:
        raise check.value_error(
            f"init must have shape {shape}, got {given.shape}; give n_components for each row"
        )
    return given


@functools.partial(
    jax.jit,
    static_argnames=("n_neighbors", "shape", "metric", "spectral", "settings", "implementation"),
)
def _embed(
    x: Array,
    key: Array,
    given: Array | None,
    neighbors: Neighbors | None,
    where: Array | None,
    *,
    n_neighbors: int,
    shape: tuple[int, int],
    metric: str,
    spectral: bool,
    settings: LayoutSettings,
    implementation: Implementation,
) -> Array:
    if len(x) == 0:
        return jnp.zeros(shape, x.dtype)
    members = _members(x, metric, given, where)
    if neighbors is None:
        neighbors = knn(
            x, n_neighbors - 1, metric=metric, where=members, implementation=implementation
        )
    else:
        distances, indices = neighbors
        kept = members[:, None] & members[indices]
        neighbors = Neighbors(distances, jnp.where(kept, indices, -1))
    graph = build_graph(neighbors, n_neighbors, implementation)
    graph = graph._replace(weights=graph.weights.astype(x.dtype))

    start_key, layout_key = jax.random.split(key)
    start = jax.random.uniform(start_key, shape, x.dtype, -1, 1) if given is None else given
    if spectral:
        start = spectral_start(graph, members, start, implementation)
    start = _rescale(start.astype(x.dtype), members[:, None])
    embedding = lay_out(graph, n_neighbors, start, members, layout_key, settings, implementation)
    return jnp.where(members[:, None], embedding, jnp.nan)


def _members(x: Array, metric: str, given: Array | None, where: Array | None) -> Array:
    finite = jnp.isfinite(x)
    if metric == "precomputed":
        # One bad point puts NaN in every row of the matrix, so a row needs only one good distance.
        members = (finite & ~jnp.eye(len(x), dtype=bool)).any(axis=1) | finite.all(axis=1)
    else:
        members = finite.all(axis=1)
    if given is not None:
        members &= jnp.isfinite(given).all(axis=1)
    return members if where is None else members & where


def _rescale(start: Array, members: Array) -> Array:
    low = jnp.min(start, axis=0, keepdims=True, where=members, initial=jnp.inf)
    span = jnp.max(start, axis=0, keepdims=True, where=members, initial=-jnp.inf) - low
    return jnp.where(members & (span > 0), _START_WIDTH * ((start - low) / span), 0)
