"""Checks of the arguments that ``umap``, ``umap_transform`` and the estimator share."""

import functools
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.typing import DTypeLike

from jaxops._core.checks import Checks
from jaxops._ops.distances.metrics import AnyMetric, Metric
from jaxops._ops.distances.row_sharding import RowSharding, find_row_sharding
from jaxops._ops.knn.local import check_recall_target
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.connectivity import check_fraction
from jaxops._ops.umap.density import Density
from jaxops._ops.umap.layout import REPULSION_EPSILON, LayoutSettings
from jaxops._ops.umap.space import Space

METRICS = tuple(x for x in Metric if x != Metric.DOT)
"""The metrics that UMAP accepts. Its edge weights need distances that are not negative."""

INITS = ("auto", "spectral", "pca", "random")
DEFAULT_EPOCHS = 400
DENSMAP_EPOCHS = 600
DEFAULT_RECALL = 0.97
"""The recall of a search that is too large to be exact. A higher one gives no better embedding."""


def check_recall(check: Checks, recall_target: Any) -> float:
    return DEFAULT_RECALL if recall_target is None else check_recall_target(check, recall_target)


def fitting_neighbors(n_neighbors: int, rows: int) -> int:
    """Keeps ``n_neighbors`` below the number of rows, or all edges would get the same weight."""
    reduced = max(rows - 1, 2)
    if n_neighbors <= reduced:
        return n_neighbors
    if rows > 1:
        warnings.warn(
            f"jaxops: n_neighbors={n_neighbors} is too large for {rows} rows, so UMAP uses "
            f"n_neighbors={reduced}. Pass that to avoid this warning.",
            stacklevel=3,
        )
    return reduced


def check_pca(
    check: Checks, init: str | None, metric: AnyMetric, shape: tuple[int, ...], components: int
) -> None:
    if init != "pca":
        return
    if metric == Metric.PRECOMPUTED:
        raise check.value_error("init='pca' needs rows, not precomputed distances; leave it out")
    if components > min(shape):
        raise check.value_error(
            f"init='pca' gives at most {min(shape)} components of rows of shape {shape}, and "
            f"n_components is {components}; choose another init"
        )


def check_density(
    check: Checks,
    space: Space,
    *,
    densmap: Any,
    dens_lambda: Any,
    dens_frac: Any,
    dens_var_shift: Any,
) -> Density | None:
    """None without ``densmap``. With it, the default number of epochs is ``DENSMAP_EPOCHS``."""
    density = Density(
        check.fits("dens_lambda", check.real("dens_lambda", dens_lambda), np.float32),
        check_fraction(check, "dens_frac", dens_frac),
        check.real("dens_var_shift", dens_var_shift),
    )
    if not check.flag("densmap", densmap):
        return None
    if space != Space.EUCLIDEAN:
        raise check.value_error(
            f"densmap=True does not support output_metric={space.name.lower()!r}; leave one out"
        )
    # Without a force, no epoch needs to differ.
    return density if density.dens_lambda else density._replace(dens_frac=0.0)


def check_stops(check: Checks, n_epochs: Any) -> np.ndarray[Any, Any]:
    """A list of ``n_epochs``, in ascending order. The layout runs for the last."""
    stops = sorted(check.integer("each of n_epochs", x, 0) for x in n_epochs)
    if not stops:
        raise check.value_error("n_epochs is an empty list; give at least one number of epochs")
    return np.array(stops, np.int32)


def check_sharding(check: Checks, mesh: Any, axis_name: Any, *operands: Any) -> RowSharding | None:
    sharding = find_row_sharding(check, mesh, axis_name, *operands)
    if sharding and sharding.is_manual:
        raise check.value_error(
            f"the rows cannot be sharded along {sharding.axes} inside a shard_map over the same "
            "axes; make the call outside it, on all the rows"
        )
    return sharding


def check_rows(check: Checks, neighbors: Neighbors, name: str, rows: int) -> None:
    if len(neighbors.indices) != rows:
        raise check.value_error(
            f"neighbors has {len(neighbors.indices)} rows and {name} has {rows}; "
            f"pass the neighbours of {name}"
        )


def check_layout(
    check: Checks,
    dtype: DTypeLike,
    *,
    n_epochs: Any,
    min_dist: Any,
    spread: Any,
    a: Any,
    b: Any,
    learning_rate: Any,
    negative_sample_rate: Any,
    repulsion_strength: Any,
) -> LayoutSettings:
    min_dist, spread = check.real("min_dist", min_dist), check.real("spread", spread, positive=True)
    if min_dist > spread:
        raise check.value_error(f"min_dist must be at most spread={spread}, got {min_dist}")
    if (a is None) != (b is None):
        raise check.value_error(f"a and b go together, got a={a} and b={b}; give both or neither")
    if a is None:
        a, b = fit_curve(min_dist, spread)
        if not 0 < a <= float(jnp.finfo(dtype).max):
            raise check.value_error(
                f"spread={spread} gives a curve that {jnp.dtype(dtype)} cannot hold; "
                "choose a spread nearer to 1"
            )
    learning_rate = check.real("learning_rate", learning_rate, positive=True)
    settings = LayoutSettings(
        check.integer("n_epochs", n_epochs, 0),
        check.integer("negative_sample_rate", negative_sample_rate, 0),
        check.fits("a", check.real("a", a, positive=True), dtype),
        check.real("b", b, positive=True),
        check.fits("learning_rate", learning_rate, dtype),
        check.real("repulsion_strength", repulsion_strength),
    )
    # Beyond these limits, distances or forces could overflow.
    limit = float(jnp.finfo(dtype).max)
    for name, value, largest in (
        ("learning_rate", learning_rate, limit ** (1 / 3) / settings.length),
        ("repulsion_strength", settings.repulsion, limit * REPULSION_EPSILON / (2 * settings.b)),
    ):
        if value > largest:
            raise check.value_error(f"{name} must be at most {largest:.3g}, got {value}")
    return settings


@functools.cache
def fit_curve(min_dist: float, spread: float) -> tuple[float, float]:
    """Fits a and b of UMAP's similarity curve 1 / (1 + a d**(2 b)) by least squares.

    The target is 1 up to ``min_dist``, and decays exponentially beyond it.
    """
    # In units of the spread, so that one starting guess suits every scale.
    distances = np.linspace(0, 3, 300)
    wanted = np.exp(-np.maximum(distances - min_dist / spread, 0))
    fit = scipy.optimize.least_squares(
        lambda p: 1 / (1 + p[0] * distances ** (2 * p[1])) - wanted, (1, 1), bounds=(0, np.inf)
    )
    a, b = map(float, fit.x)
    with np.errstate(over="ignore", divide="ignore"):
        return float(a / np.float64(spread) ** (2 * b)), b
