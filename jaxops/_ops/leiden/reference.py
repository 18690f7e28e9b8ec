"""The Leiden algorithm in plain JAX. It makes the same choices as the kernels in cuda/ops/leiden.

Every level keeps all edges of the input, with their ends renamed, and is padded with isolated
vertices. The community that vertex ``v`` founds is ``~v``, so arrays by community have twice as
many entries, and are indexed from both ends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import native
from jaxops._core.integers import scramble
from jaxops._ops.umap.edges import edge_sources

_TOTAL_BITS, _ROUNDS_PER_LEVEL, _TURN_BITS, _TOLERANCE_BITS = (
    native.CONSTANTS["leiden"][name]
    for name in ("total_bits", "rounds_per_level", "turn_bits", "tolerance_bits")
)
_NONE = np.iinfo(np.int32).min
_LOWEST = np.iinfo(np.int64).min


class _Level(NamedTuple):
    sources: Array
    neighbors: Array
    weights: Array
    strengths: Array
    scale: Array
    """The resolution over the total weight."""

    @property
    def vertices(self) -> Array:
        return jnp.arange(len(self.strengths), dtype=np.int32)

    def expected(self, strengths: Array, volumes: Array) -> Array:
        product = self.scale * strengths.astype(np.float64) * volumes.astype(np.float64)
        return jnp.minimum(product, 2.0 ** (_TOTAL_BITS + 1)).astype(np.int64)

    def row_sums(self, where: Array) -> Array:
        """Loops do not count."""
        counts = where & (self.sources != self.neighbors)
        return _sums(self.sources, jnp.where(counts, self.weights, 0), len(self.strengths))

    def merged(self, parts: Array) -> "_Level":
        strengths = _sums(parts, self.strengths, len(parts))
        return self._replace(
            sources=parts[self.sources], neighbors=parts[self.neighbors], strengths=strengths
        )


def reference(
    indptr: Array, indices: Array, weights: Array, seed: Array, resolution: Array, iterations: Array
) -> list[Array]:
    if indptr.size == 1:
        return [jnp.zeros(0, np.int32)]
    with jax.enable_x64():
        level, is_valid = _load(indptr, indices, weights, resolution)
        total = level.strengths.sum()

        def iterate(number: Array, labels: Array, last_loss: Array) -> tuple[Any, ...]:
            labels = _iterate(level, labels, _hash(seed, number))
            last = level.merged(labels)
            expected = jnp.minimum(last.expected(*[last.strengths] * 2), 4 * last.strengths)
            loss = (last.row_sums(jnp.array(True)) + expected).sum()
            has_gained = loss < last_loss - (abs(total - loss) >> _TOLERANCE_BITS)
            return jnp.where(iterations > 0, number + 1 < iterations, has_gained), labels, loss

        labels, _ = _repeat(iterate, level.vertices, jnp.int64(~_LOWEST))
        order = jnp.argsort(-_sums(labels, jnp.ones_like(labels), len(labels)), stable=True)
        return [jnp.where(is_valid, labels.at[order].set(level.vertices)[labels], -1)]


def _load(indptr: Array, indices: Array, weights: Array, resolution: Array) -> tuple[_Level, Array]:
    """Invalid input gives a level without edges."""
    count, edges = indptr.size - 1, indptr[-1].astype(np.int64)
    # One more unused edge keeps the arrays from being empty.
    sources = edge_sources(indptr, indices.size + 1)
    weights = jnp.where(sources < count, jnp.pad(weights, (0, 1)).astype(np.float64), 0)
    sources, neighbors = (
        jnp.where(weights != 0, x, 0) for x in (sources, jnp.pad(indices, (0, 1)))
    )
    full = (1 << _TOTAL_BITS - 64 + lax.clz(edges)).astype(np.float64)
    fixed = (weights * (1 / jnp.maximum(weights.max(), 2.0**-1022)) * full).astype(np.int64)
    fixed = jnp.where(weights > 0, jnp.maximum(fixed, 1), 0)
    ends = _hash(_hash(1, jnp.minimum(sources, neighbors)), jnp.maximum(sources, neighbors))
    hashes = (_hash(_hash(ends, fixed >> 32), fixed) >> 1).astype(np.int64)
    is_valid = (
        ((weights >= 0) & jnp.isfinite(weights) & (neighbors >= 0) & (neighbors < count)).all()
        & ((indptr[0] == 0) & (indptr[:-1] <= indptr[1:]).all() & (edges <= indices.size))
        & ((jnp.sign(neighbors - sources).astype(np.int64) * hashes).sum() == 0)
        & ((resolution >= 0) & jnp.isfinite(resolution))
    )
    sources, neighbors, fixed = (jnp.where(is_valid, x, 0) for x in (sources, neighbors, fixed))
    scale = resolution.astype(np.float64) / jnp.maximum(fixed.sum(), 1).astype(np.float64)
    level = _Level(sources, neighbors, fixed, _sums(sources, fixed, count), scale)
    return level._replace(scale=jnp.where(is_valid, scale, 0)), is_valid


def _iterate(first: _Level, communities: Array, salt: Array) -> Array:
    vertices = first.vertices

    def lowest(groups: Array) -> Array:
        return jnp.full(2 * len(groups), len(groups), np.int32).at[groups].min(vertices)[groups]

    def descend(depth: Array, labels: Array, communities: Array) -> tuple[Any, ...]:
        level = first.merged(labels)
        communities = _move(level, communities, _hash(salt, 2 * depth))
        parts = lowest(_refine(level, communities, _hash(salt, 2 * depth + 1)))
        numbers = jnp.cumsum(parts == vertices, dtype=np.int32) - 1
        communities = vertices.at[numbers[parts]].set(numbers[lowest(communities)])
        return (parts != vertices).any(), numbers[parts][labels], communities

    return _repeat(descend, vertices, communities)[0]


def _move(level: _Level, communities: Array, salt: Array) -> Array:
    sources, neighbors, _, strengths, _ = level
    vertices = level.vertices

    def by_community(names: Array, where: Array) -> Array:
        return _sums(names, jnp.where(where, strengths, 0), 2 * len(names))

    def round_(number: Array, own: Array, pending: Array, backoff: Array) -> tuple[Any, ...]:
        round_salt, volumes = _hash(salt, number), by_community(own, jnp.array(True))
        order = _hash(round_salt, vertices)
        taken = pending & (order <= ~np.uint32(0) >> backoff.astype(np.uint32))
        is_inside = own[neighbors] == own[sources]
        inside = level.row_sums(is_inside)
        founding = jnp.where(volumes[~vertices] == 0, 0, _LOWEST)
        targets, scores = _choose(level, own[neighbors], ~is_inside, volumes, founding, round_salt)
        staying = inside - level.expected(strengths, volumes[own] - strengths)
        proposes = taken & (scores > staying)

        is_earlier = proposes[neighbors] & (order[neighbors] < order[sources])
        fullest = (volumes + by_community(targets, proposes))[targets] - strengths
        gains = (
            level.row_sums((own[neighbors] == targets[sources]) & ~is_earlier)
            - level.expected(strengths, fullest)
            - (inside + level.row_sums(is_earlier & (targets[neighbors] == own[sources])))
            + level.expected(strengths, (volumes - by_community(own, proposes))[own])
        )
        moves = proposes & (gains > 0)
        refused = proposes & ~moves
        disturbed = level.row_sums(moves[neighbors] & (own[sources] != targets[neighbors])) > 0
        step = jnp.where(2 * refused.sum() > moves.sum(), 1, -1)
        return (
            (taken.any() | (backoff > 0)) & (number + 1 < _ROUNDS_PER_LEVEL),
            jnp.where(moves, targets, own),
            pending & ~taken | refused | disturbed,
            jnp.clip(backoff + step, 0, 31),
        )

    return _repeat(round_, communities, jnp.ones_like(vertices, bool), jnp.int64(0))[0]


def _refine(level: _Level, communities: Array, salt: Array) -> Array:
    sources, neighbors, _, strengths, _ = level
    vertices = level.vertices
    turns = (_hash(salt, vertices) >> 32 - _TURN_BITS).astype(np.int32)
    is_inside = (communities[sources] == communities[neighbors]) & (sources != neighbors)

    def follow(_: Array, targets: Array) -> tuple[Array, Array]:
        return (targets[targets] != targets).any(), targets[targets]

    def turn(number: Array, parts: Array) -> tuple[Array, Array]:
        volumes, offered = _sums(parts, strengths, len(parts)), parts[neighbors]
        may_move = (turns == number) & (volumes == strengths)
        allowed = is_inside & ~((offered > sources) & may_move[offered])
        no_founding = jnp.full_like(strengths, _LOWEST)
        targets, scores = _choose(level, offered, allowed, volumes, no_founding, salt)
        (targets,) = _repeat(follow, jnp.where(may_move & (scores > 0), targets, vertices))
        return number + 1 < 1 << _TURN_BITS, targets[parts]

    return _repeat(turn, vertices)[0]


def _choose(
    level: _Level, offered: Array, allowed: Array, volumes: Array, founding: Array, salt: Array
) -> tuple[Array, Array]:
    """Each vertex's best community and its score. Edges offer one each. ``founding`` scores ~v."""

    def pair(high: Array, low: Array) -> Array:
        return high.astype(np.int64) << 32 | low.astype(np.uint32).astype(np.int64)

    def tickets(names: Array, is_best: Array) -> Array:
        return jnp.where(is_best, pair(_hash(~salt, names), names), _LOWEST)

    sources = level.sources
    pairs = pair(sources, jnp.where(allowed, offered, _NONE))
    slots = jnp.searchsorted(lax.sort(pairs), pairs)
    scores = _sums(slots, level.weights, len(slots))[slots]
    scores -= level.expected(level.strengths[sources], volumes[offered])
    best = founding.at[sources].max(jnp.where(allowed, scores, _LOWEST))
    winners = tickets(~level.vertices, founding == best)
    winners = winners.at[sources].max(tickets(offered, allowed & (scores == best[sources])))
    return winners.astype(np.int32), best


def _repeat(step: Callable[..., tuple[Any, ...]], *state: Array) -> tuple[Array, ...]:
    """Calls ``step(number, *state)``, which returns whether to go on and then the next state."""
    start = jnp.int32(0), jnp.array(True), *state
    return lax.while_loop(lambda s: s[1], lambda s: (s[0] + 1, *step(s[0], *s[2:])), start)[2:]


def _sums(groups: Array, values: Array, count: int) -> Array:
    return jnp.zeros(count, values.dtype).at[groups].add(values)


def _hash(salt: Array | int, x: Array) -> Array:
    mixed: Array = scramble(x.astype(np.uint32) * np.uint32(0x9E3779B9) + salt)
    return mixed
