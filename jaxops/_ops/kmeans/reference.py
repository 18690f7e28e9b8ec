"""k-means in plain JAX. It sums in the precision of the rows, and draws other random numbers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.batches import map_rows
from jaxops._core.floats import row_sums

_TRIALS = 8


def effective_rows(x: Array, weights: Array | None, where: Array | None) -> tuple[Array, ...]:
    """The rows and their weights with zeros for the excluded ones, and which rows take part."""
    weights = jnp.ones(len(x), x.dtype) if weights is None else weights
    takes_part = jnp.isfinite(x).all(1) & jnp.isfinite(weights) & (weights >= 0)
    if where is not None:
        takes_part &= where
    return jnp.where(takes_part[:, None], x, 0), jnp.where(takes_part, weights, 0), takes_part


def means_of(x: Array, weights: Array, labels: Array, centers: Array) -> tuple[Array, Array]:
    """Each cluster's mean, or its center if it is empty, and whether it is."""
    labels, k = jnp.maximum(labels, 0), len(centers)
    members = jnp.where(weights > 0, jnp.arange(len(x), dtype=jnp.int32), len(x) - 1)
    # Relative to a member, copies of one row have exactly that row as their mean.
    origins = lax.stop_gradient(x)[jnp.minimum(jax.ops.segment_min(members, labels, k), len(x) - 1)]
    totals = jax.ops.segment_sum(weights, labels, k)[:, None]
    sums = jax.ops.segment_sum(weights[:, None] * (x - origins[labels]), labels, k)
    means = origins + sums / jnp.where(totals > 0, totals, 1)
    return jnp.where(totals > 0, means, centers), totals[:, 0] == 0


def seeding(
    x: Array, weights: Array | None, where: Array | None, seed: Array, *, k: int
) -> list[Array]:
    x, weights, _ = effective_rows(x, weights, where)
    key = jax.random.key(seed)
    first = jnp.where(weights.max() > 0, x[_draw(key, weights, 1)[0]], jnp.nan)

    def choose(squares: Array, key: Array) -> tuple[Array, Array]:
        costs = weights * squares
        trials = x[_draw(key, costs, _TRIALS)]
        lowered = lax.map(lambda trial: jnp.minimum(squares, _squares(x, trial)), trials)
        best = lax.argmin(row_sums(lowered * weights[None])[:, 0], 0, jnp.int32)
        return lowered[best], jnp.where(costs.max() > 0, trials[best], first)

    others = lax.scan(choose, _squares(x, first), jax.random.split(key, k - 1))[1]
    return [jnp.concatenate([first[None], others])]


def lloyd(
    centers: Array,
    x: Array,
    weights: Array | None,
    where: Array | None,
    seed: Array,
    *,
    max_iter: int,
    tol: float,
    fills_empty_clusters: bool,
) -> list[Array]:
    """Takes the steps of cuda/ops/kmeans/lloyd.cc."""
    x, weights, takes_part = effective_rows(x, weights, where)
    mean = means_of(x, weights, jnp.zeros(len(x), jnp.int32), x[:1])[0][0]
    tolerance = tol * row_sums(weights * _squares(x, mean))[0] / (weights.sum() * x.shape[1])

    def nearest(row: Array, centers: Array) -> Array:
        is_finite = jnp.isfinite(centers).all(1)
        squares = jnp.minimum(_squares(centers, row), jnp.finfo(x.dtype).max)
        label = lax.argmin(jnp.where(is_finite, squares, jnp.inf), 0, jnp.int32)
        return jnp.where(is_finite[label], label, -1)

    def step(state: Any) -> Any:
        (count, has_settled, _, steps), before, *_ = state
        labels = map_rows(lambda row: nearest(row, before), x, row_elements=before.size)
        labels = jnp.where(takes_part, labels, -1)
        means, is_empty = means_of(x, jnp.where(labels < 0, 0, weights), labels, before)
        moves = ~has_settled & (count < max_iter)
        is_moved = moves & ~is_empty
        after = jnp.where(is_moved[:, None], means, before)
        shift = jnp.where(is_moved, _squares(after, before), 0).sum()
        squares = jnp.where(labels < 0, 1, _squares(x, after[labels]))
        costs = jnp.where(weights > 0, weights * squares, 0)
        # A square that underflows in one place but not in another must not keep the loop going.
        may_fill = fills_empty_clusters & (steps - count <= len(before))
        fills = may_fill & is_empty.any() & (costs.max() > 0)
        drawn = x[_draw(jax.random.fold_in(jax.random.key(~seed), steps), costs, len(before))]
        has_settled |= ~fills & (shift <= tolerance)
        course = count + moves.astype(jnp.int32), has_settled, ~fills & ~(shift > 0), steps + 1
        after = jnp.where((fills & is_empty)[:, None], drawn, after)
        return course, after, row_sums(costs)[0], labels

    course = jnp.int32(0), False, False, jnp.int32(0)
    state = course, centers, jnp.zeros((), x.dtype), jnp.zeros(len(x), jnp.int32)
    (count, *_), *results = lax.while_loop(lambda state: ~state[0][2], step, state)
    return [*results, count]


def _squares(rows: Array, others: Array) -> Array:
    return row_sums(jnp.square(rows - jnp.broadcast_to(others, rows.shape)))[:, 0]


def _draw(key: Array, costs: Array, count: int) -> Array:
    """Rows in proportion to their costs. In float32, a running sum would lose the small ones."""
    logits = jnp.log(costs)
    return lax.map(lambda key: jax.random.categorical(key, logits), jax.random.split(key, count))
