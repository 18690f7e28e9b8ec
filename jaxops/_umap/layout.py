"""UMAP's stochastic layout. The reference takes the same steps as cuda/ops/umap/layout.cc."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax

from jaxops._primitive import Implementation, Op
from jaxops._umap.graph import FuzzyGraph

_PULL = 1.5
_MOST_PUSH = 20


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
    count, seed = members.sum(dtype=jnp.int32), jax.random.bits(key, (2,), jnp.uint32)
    operands = *graph, start, members_first, count, seed
    return _layout(*operands, **settings._asdict(), implementation=implementation)[0]


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _high_product(a: Array, b: Array) -> Array:
    """The upper half of a 64-bit product. ``lax.mulhi`` fails to compile for several devices."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((middle & 0xFFFF) + a_low * b_high >> 16)


def _reference(
    indptr: Array,
    tails: Array,
    weights: Array,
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
    degrees = jnp.diff(indptr)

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
        time = number.astype(start.dtype)
        rate = learning_rate * (1 - time / epochs)
        epoch_key = _scramble(seed[0] + number.astype(jnp.uint32))

        def follow_edge(slot: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            own, push = state
            edges = indptr[:-1] + slot
            acts = jnp.floor((time + 1) * weights[edges]) > jnp.floor(time * weights[edges])
            stream = _scramble(_scramble(edges.astype(jnp.uint32) ^ seed[1]) + epoch_key)
            draws = np.arange(negative_samples, dtype=np.uint32) * np.uint32(0x9E3779B9)
            bits = _scramble(stream[:, None] + draws[None, :])
            others = members[_high_product(bits, member_count.astype(jnp.uint32))]
            acts = (acts & (slot < degrees))[:, None]
            own += jnp.where(acts, _PULL * rate * attraction(own - before[tails[edges]]), 0)
            repels = (acts & (others != vertices[:, None]))[..., None]
            return own, push + jnp.sum(repulsions(own[:, None] - before[others]), 1, where=repels)

        state = before, jnp.zeros_like(before)
        own, push = lax.fori_loop(jnp.int32(0), degrees.max(), follow_edge, state)
        return own + rate * jnp.clip(push, -_MOST_PUSH, _MOST_PUSH)

    return [lax.fori_loop(0, epochs, epoch, start)]


_layout = Op("layout", results=lambda *operands, **_: operands[3:4], reference=_reference)
