"""The metrics: their traits, which the extension defines, and their references in plain JAX."""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import native
from jaxops._core.checks import Checks
from jaxops._core.floats import row_sums

_TABLE = native.CONSTANTS["distances"]["metrics"]


class MetricTraits(NamedTuple):
    """The part of a metric's entry in cuda/ops/distances/metric.h that Python reads."""

    number: int
    degree: int
    """Scaling the input by s scales the distances by ``s ** degree``."""
    sums_squares: bool
    sums_differences: bool
    """Whether the terms are squared or absolute differences, so that none is negative."""
    normalizes_rows: bool
    translation_invariant: bool
    filter: bool
    """Whether kNN's filter supports the metric. The next two say the same of their methods."""
    tree: bool
    prefilter: bool


class Metric(enum.IntEnum):
    """The extension's metrics. The members are spelled out so that type checkers know them."""

    EUCLIDEAN = int(_TABLE["euclidean"]["number"])
    SQEUCLIDEAN = int(_TABLE["sqeuclidean"]["number"])
    COSINE = int(_TABLE["cosine"]["number"])
    MANHATTAN = int(_TABLE["manhattan"]["number"])
    DOT = int(_TABLE["dot"]["number"])
    PRECOMPUTED = int(_TABLE["precomputed"]["number"])

    @property
    def traits(self) -> MetricTraits:
        return _TRAITS[self]


# The import fails here if the extension has a metric that is not a member above.
_TRAITS = {Metric[name.upper()]: MetricTraits(**entry) for name, entry in _TABLE.items()}


def parse_metric(check: Checks, name: str, supported: Iterable[Metric] = Metric) -> Metric:
    check.choice("metric", name, [metric.name.lower() for metric in supported])
    return Metric[name.upper()]


def distance(metric: Metric, q: Array, x: Array) -> Array:
    """Distances along the last axis. The gradient of a zero distance is zero."""
    return _REFERENCES[metric](q, x)


def _euclidean(q: Array, x: Array) -> Array:
    scaled, scale = normalize_range(q - x)
    return _safe_norm(scaled) * scale[..., 0]


def _sqeuclidean(q: Array, x: Array) -> Array:
    return _sum(jnp.square(q - x))


def _cosine(q: Array, x: Array) -> Array:
    """Half the squared distance between unit vectors. It cancels less than 1 - cos does."""
    half_squared = _sum(jnp.square(unit_vectors(q) - unit_vectors(x))) / 2
    one_is_zero = (q == 0).all(axis=-1) != (x == 0).all(axis=-1)
    return jnp.where(one_is_zero & jnp.isfinite(half_squared), 1, half_squared)


def _manhattan(q: Array, x: Array) -> Array:
    difference = q - x
    # This has a gradient of 0 at 0, where that of jnp.abs is 1.
    return _sum(difference * lax.stop_gradient(jnp.sign(difference)))


def _dot(q: Array, x: Array) -> Array:
    product = _sum(q * x)
    finite = jnp.isfinite(q).all(axis=-1) & jnp.isfinite(x).all(axis=-1)
    return jnp.where(finite, 0 - product, jnp.nan)


_REFERENCES: dict[Metric, Callable[[Array, Array], Array]] = {
    Metric.EUCLIDEAN: _euclidean,
    Metric.SQEUCLIDEAN: _sqeuclidean,
    Metric.COSINE: _cosine,
    Metric.MANHATTAN: _manhattan,
    Metric.DOT: _dot,
}
ROW_METRICS = tuple(_REFERENCES)
"""The metrics that compute distances from rows."""


def normalize_range(x: Array) -> tuple[Array, Array]:
    """Returns ``x / s`` and ``s``, a power of two for each row that keeps its squares in range."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), axis=-1, keepdims=True, initial=0)
    # This reads the bits because, from jax 0.12, jnp.frexp fails under vmap on an explicit axis.
    info = jnp.finfo(x.dtype)
    bias = info.maxexp - 1
    biased = lax.bitcast_convert_type(largest, f"int{info.bits}") >> info.nmant
    exponent = jnp.clip(biased - bias + 1, 1 - bias, bias - 1)
    exponent = jnp.where((largest > 0) & jnp.isfinite(largest), exponent, 0)
    down, up = (
        lax.bitcast_convert_type((bias + power) << info.nmant, x.dtype)
        for power in (-exponent, exponent)
    )
    return x * down, up


def _sum(x: Array) -> Array:
    return row_sums(x)[..., 0]


def _safe_norm(x: Array) -> Array:
    """The Euclidean norm, with a gradient of zero instead of NaN at zero."""
    squares = _sum(jnp.square(x))
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def unit_vectors(x: Array) -> Array:
    scaled, _ = normalize_range(x)
    norm = _safe_norm(scaled)[..., None]
    return jnp.where(norm == 0, 0, scaled / jnp.where(norm == 0, 1, norm))
