"""The two ops of k-means, and the loop and the derivatives around them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.floats import row_sums
from jaxops._core.narrowing import x64_for
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.kmeans import reference


class Settings(NamedTuple):
    max_iter: int
    tol: float
    fills_empty_clusters: bool = True
    implementation: Implementation = None


class Fit(NamedTuple):
    centers: Array
    inertia: Array
    labels: Array
    iterations: Array


def kmeans_plusplus(
    x: Array,
    weights: Array | None,
    where: Array | None,
    seed: Array,
    k: int,
    implementation: Implementation = None,
) -> Array:
    operands = *lax.stop_gradient((x, weights)), where, seed
    return _seeding(*operands, k=k, implementation=implementation)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def lloyd(
    settings: Settings,
    x: Array,
    weights: Array | None,
    centers: Array,
    where: Array | None,
    seed: Array,
) -> Fit:
    """Lloyd's iterations from the given centers."""

    def run(course: Array, centers: Array) -> list[Array]:
        # A call that is cancelled writes nothing, so it leaves this False and ends the loop.
        operands = jnp.zeros((), bool), course, centers, x, weights, where, seed
        return list(_iterations(*operands, **settings._asdict()))

    with x64_for(x):
        state = run(jnp.zeros(4, jnp.int32), centers)
        state = lax.while_loop(lambda state: state[0], lambda state: run(*state[1:3]), state)
        _, course, centers, labels, inertia = state
        return Fit(centers, inertia, labels, course[0])


@lloyd.defjvp
def _lloyd_jvp(settings: Settings, operands: Any, tangents: Any) -> tuple[Fit, Fit]:
    """The labels are held fixed, and each center moves as the mean of its rows does."""
    fit = lloyd(settings, *operands)
    x, weights, _, where, _ = operands

    def centers_of(x: Array, weights: Array | None, initial: Array) -> Array:
        if settings.max_iter == 0:
            return initial
        rows, weights, _ = reference.effective_rows(x, weights, where)
        return reference.means_of(rows, weights, fit.labels, jnp.zeros_like(initial))[0]

    def inertia_of(x: Array, weights: Array | None, centers: Array) -> Array:
        rows, weights, takes_part = reference.effective_rows(x, weights, where)
        offsets = jnp.where(takes_part[:, None], rows - centers[fit.labels], 0)
        return row_sums(weights * row_sums(jnp.square(offsets))[:, 0])[0]

    with x64_for(x):
        d_centers = jax.jvp(centers_of, operands[:3], tangents[:3])[1]
        d_inertia = jax.jvp(inertia_of, (x, weights, fit.centers), (*tangents[:2], d_centers))[1]
    return fit, Fit(d_centers, d_inertia, *map(jax.custom_derivatives.zero_from_primal, fit[2:]))


def _results(
    continues: Any, course: Any, centers: Any, x: Any, *_operands: Any, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    labels, inertia = (
        jax.ShapeDtypeStruct(x.shape[:1], jnp.int32),
        jax.ShapeDtypeStruct((), x.dtype),
    )
    return [continues, course, centers, labels, inertia]


_seeding = Op(
    "kmeans_seeding",
    results=lambda x, *_, k: [jax.ShapeDtypeStruct((k, x.shape[1]), x.dtype)],
    reference=reference.seeding,
)
_iterations = Op(
    "kmeans_iterations",
    results=_results,
    reference=reference.iterations,
    aliases={0: 0, 1: 1, 2: 2},
)
