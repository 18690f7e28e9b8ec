"""UMAP's stochastic layout. The reference takes the same steps as cuda/ops/umap/epoch.h."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax

from jaxops._primitive import Implementation, Op
from jaxops._umap.graph import FuzzyGraph

_PULL = 1.5
_MOST_SHOVE = 2
_COHORT = 32
_PHASE_STRIDE = 7
# The partners repeat after so many epochs.
_PHASES = 16


class LayoutSettings(NamedTuple):
    """Two points at distance d are alike by 1 / (1 + a d**(2 b))."""

    epochs: int
    negative_samples: int
    a: float
    b: float
    learning_rate: float
    repulsion: float


@functools.cache
def fit_curve(min_dist: float, spread: float) -> tuple[float, float]:
    """The a and b of the curve that is nearest to 1 up to ``min_dist``, and a decay beyond."""
    # In units of the spread, so that one starting guess suits every scale.
    distances = np.linspace(0, 3, 300)
    wanted = np.exp(-np.maximum(distances - min_dist / spread, 0))
    fit = scipy.optimize.least_squares(
        lambda p: 1 / (1 + p[0] * distances ** (2 * p[1])) - wanted, (1, 1), bounds=(0, np.inf)
    )
    a, b = map(float, fit.x)
    return a / spread ** (2 * b), b


def lay_out(
    graph: FuzzyGraph,
    n_neighbors: int,
    start: Array,
    members: Array,
    key: Array,
    settings: LayoutSettings,
    implementation: Implementation,
) -> Array:
    """Moves the points from ``start``. Only rows that ``members`` marks repel others."""
    if settings.epochs == 0:
        return start
    numbers = jnp.arange(len(start), dtype=jnp.int32)
    _, members_first = lax.sort_key_val((~members).astype(jnp.int32), numbers)
    seeds = jax.random.bits(key, (2,), jnp.uint32)
    # A row's own weights add up to log2(n_neighbors). With the edges that lead to it, the mean is
    # about this, and so many times umap-learn attracts a point in an epoch.
    steps = round(1.75 * math.log2(n_neighbors))
    partners = draw_partners(graph, seeds[0], steps, implementation)
    operands = partners, start, members_first, members.sum(dtype=jnp.int32), seeds[1]
    return _layout(*operands, **settings._asdict(), implementation=implementation)[0]


def draw_partners(
    graph: FuzzyGraph, seed: Array, steps: int, implementation: Implementation
) -> Array:
    """Shape ``(steps, phases, rows)``: each row's neighbours, as often as their weights say."""
    return _partners(*graph, seed, steps=steps, implementation=implementation)[0]


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _high_product(a: Array, b: Array) -> Array:
    """The upper half of a 64-bit product. ``lax.mulhi`` fails to compile for several devices."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((middle & 0xFFFF) + a_low * b_high >> 16)


def _partners_results(indptr: Any, *_: Any, steps: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((steps, _PHASES, indptr.shape[0] - 1), jnp.int32)]


def _partners_reference(
    indptr: Array, tails: Array, weights: Array, seed: Array, *, steps: int
) -> list[Array]:
    degrees, draws = jnp.diff(indptr), steps * _PHASES
    vertices = jnp.zeros_like(degrees) + jnp.arange(len(degrees), dtype=jnp.int32)

    def weight(slot: Array) -> Array:
        return jnp.where(slot < degrees, weights[indptr[:-1] + slot], 0)

    def along_rows(follow: Any, state: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), degrees.max(), follow, state)

    nothing = jnp.zeros_like(weight(jnp.int32(0)))
    interval = along_rows(lambda slot, total: total + weight(slot), nothing) / draws
    offsets = (_scramble(vertices.astype(jnp.uint32) ^ seed) >> 16).astype(weights.dtype) / 2**16
    targets = (jnp.arange(draws, dtype=weights.dtype)[:, None] + offsets[None]) * interval[None]

    def follow(slot: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        passed, drawn = state
        reached = (passed[None] <= targets) & (weight(slot) > 0)[None]
        return passed + weight(slot), jnp.where(reached, tails[indptr[:-1] + slot][None], drawn)

    _, drawn = along_rows(follow, (nothing, jnp.broadcast_to(vertices, targets.shape)))
    return [drawn.reshape(steps, _PHASES, -1)]


def _layout_reference(
    partners: Array,
    start: Array,
    members: Array,
    member_count: Array,
    seed: Array,
    *,
    epochs: int,
    negative_samples: int,
    a: float,
    b: float,
    learning_rate: float,
    repulsion: float,
) -> list[Array]:
    vertices = jnp.arange(len(start), dtype=jnp.int32)
    cohorts = _scramble((vertices // _COHORT).astype(jnp.uint32))
    moves = (partners[0, 0] != vertices)[:, None]

    def attraction(difference: Array) -> Array:
        squared = jnp.sum(difference**2, axis=-1, keepdims=True)
        curve = a * squared**b
        factor = jnp.where(squared > 1e-30, -2 * b * curve / (squared * (1 + curve)), 0)
        return jnp.clip(factor * difference, -4, 4)

    def repulsions(difference: Array) -> Array:
        squared = jnp.sum(difference**2, axis=-1, keepdims=True)
        factor = 2 * repulsion * b / ((0.001 + squared) * (1 + a * squared**b))
        return jnp.clip(factor * difference, -4, 4)

    def epoch(number: Array, before: Array) -> Array:
        rate = jnp.where(moves, learning_rate * (1 - number.astype(start.dtype) / epochs), 0)
        streams = _scramble(cohorts + _scramble(seed + number.astype(jnp.uint32)))

        def take_step(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            own, push = state
            tails = partners[step, number % _PHASES * _PHASE_STRIDE % _PHASES]
            own += _PULL * rate * attraction(own - before[tails])
            draws = (step * negative_samples + jnp.arange(negative_samples)).astype(jnp.uint32)
            bits = _scramble(streams[:, None] + draws[None] * np.uint32(0x9E3779B9))
            others = members[_high_product(bits, member_count.astype(jnp.uint32))]
            repels = (others != vertices[:, None])[..., None]
            return own, push + jnp.sum(repulsions(own[:, None] - before[others]), 1, where=repels)

        state = before, jnp.zeros_like(before)
        own, push = lax.fori_loop(0, len(partners), take_step, state)
        return own + jnp.clip(rate * push, -_MOST_SHOVE, _MOST_SHOVE)

    return [lax.fori_loop(0, epochs, epoch, start)]


_partners = Op("partners", results=_partners_results, reference=_partners_reference)
_layout = Op("layout", results=lambda *operands, **_: operands[1:2], reference=_layout_reference)
