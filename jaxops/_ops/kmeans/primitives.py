"""The two stages of k-means, which take checked arrays: the first centers, and the iterations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from jaxops._core.batches import replicated
from jaxops._core.floats import row_sums
from jaxops._core.primitive import Implementation, Op, keywords, with_absent_operands
from jaxops._ops.kmeans import reference
from jaxops._ops.umap.noise import noise

_COURSE_FIELDS = 4
"""Those of ``Course`` in cuda/ops/kmeans/lloyd.h. The first counts the iterations."""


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


def first_centers(
    init: Any,
    x: Array,
    weights: Array | None,
    where: Array | None,
    seed: Array,
    k: int,
    implementation: Implementation = None,
) -> Array:
    if not isinstance(init, str):
        return replicated(jnp.asarray(init, x.dtype))
    x, weights = lax.stop_gradient((x, weights))
    if init == "k-means++":
        return _seeding(x, weights, where, seed, k=k, implementation=implementation)[0]
    # The rows with the highest bids are a weighted sample without replacement.
    weights = reference.effective_rows(x, weights, where)[1]
    bids = weights / (2**-24 - jnp.log(0.5 - noise(seed, (len(x), 1))[:, 0] / 2))
    bids, chosen = lax.top_k(bids, min(k, len(x)))
    chosen = jnp.pad(jnp.where(bids > 0, chosen, chosen[0]), (0, k - len(chosen)), mode="edge")
    return jnp.where(bids[0] > 0, x[chosen], jnp.nan)


def lloyd(
    settings: Settings,
    x: Array,
    weights: Array | None,
    centers: Array,
    where: Array | None,
    seed: Array,
) -> Fit:
    """Lloyd's iterations from the given centers."""
    return Fit(*_lloyd(centers, x, weights, where, seed, **settings._asdict()))


class _Lloyd(Op):
    """Its native form is a loop around a kernel that runs some of the iterations."""

    def _lower_kernel(self, platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
        def loop(*given: Array) -> Sequence[Array]:
            return _repeat_kernel(*with_absent_operands(given, params), **keywords(params))

        return mlir.lower_fun(loop, multiple_results=True)(ctx, *operands)


def _repeat_kernel(
    centers: Array, x: Array, *others: Array | None, **options: Any
) -> Sequence[Array]:
    shared = (1,) * options["batch_rank"]

    def run(course: Array, centers: Array) -> Sequence[Array]:
        # A call that is cancelled writes nothing, so it leaves this False and ends the loop.
        continues = jnp.zeros(shared, bool)
        # XLA shards a call as its first operand is sharded.
        return list(_iterations(x, continues, course, centers, *others, **options))

    first = run(jnp.zeros((*shared, _COURSE_FIELDS), jnp.int32), centers)
    last = lax.while_loop(lambda state: state[0].any(), lambda state: run(*state[1:3]), first)
    _, course, centers, inertia, labels = last
    return centers, inertia, labels, course[..., 0]


def _with_labels_fixed(
    results: Sequence[Array],
    initial: Array,
    x: Array,
    weights: Array | None,
    where: Array | None,
    seed: Array,
    *,
    max_iter: int,
    **_: Any,
) -> list[Array]:
    """Each center moves as the mean of its rows does."""
    fit = Fit(*results)
    x, weights, takes_part = reference.effective_rows(x, weights, where)
    followed = reference.means_of(x, weights, fit.labels, fit.centers)[0] if max_iter else initial
    centers = fit.centers + (followed - lax.stop_gradient(followed))
    offsets = jnp.where(takes_part[:, None], x - centers[fit.labels], 0)
    return [centers, row_sums(weights * row_sums(jnp.square(offsets))[:, 0])[0]]


def _results(centers: Any, x: Any, *_operands: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    shapes = ((), x.dtype), (x.shape[:1], jnp.int32), ((), jnp.int32)
    return [centers, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)]


def _kernel_only(*_operands: Any, **_: Any) -> Any:
    raise AssertionError("only the native form of the iterations calls their kernel")


_seeding = Op(
    "kmeans_seeding",
    results=lambda x, *_, k: [jax.ShapeDtypeStruct((k, x.shape[1]), x.dtype)],
    reference=reference.seeding,
)
_lloyd = _Lloyd("kmeans", results=_results, reference=reference.lloyd, recompute=_with_labels_fixed)
_iterations = Op(
    "kmeans_iterations",
    results=lambda x, *state, **_: [*state[:2], *_results(state[2], x)[:3]],
    reference=_kernel_only,
    aliases={1: 0, 2: 1, 3: 2},
)
