"""The metrics: their traits, which the extension defines, and their references in plain JAX."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import native
from jaxops._core.checks import Checks
from jaxops._core.floats import row_sums

_TABLE = native.CONSTANTS["distances"]["metrics"]


class MetricTraits(NamedTuple):
    """What Python needs to know about a metric. cuda/ffi/bindings/distances.h exports it."""

    number: int
    degree: int
    """Scaling the input by s scales the distances by ``s ** degree``. It is 0 if none does."""
    sums_squares: bool
    sums_differences: bool
    """Whether a sum of the rows' squared or absolute differences gives the distance."""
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
    CORRELATION = int(_TABLE["correlation"]["number"])
    HELLINGER = int(_TABLE["hellinger"]["number"])
    HAVERSINE = int(_TABLE["haversine"]["number"])
    CHEBYSHEV = int(_TABLE["chebyshev"]["number"])
    HAMMING = int(_TABLE["hamming"]["number"])
    JACCARD = int(_TABLE["jaccard"]["number"])

    @property
    def traits(self) -> MetricTraits:
        return _TRAITS[self]


# The import fails here if the extension has a metric that is not a member above.
_TRAITS = {Metric[name.upper()]: MetricTraits(**entry) for name, entry in _TABLE.items()}


MetricFunction = Callable[[Array, Array], Any]


@dataclasses.dataclass(frozen=True)
class FunctionMetric:
    """A metric that XLA computes from a JAX function of two rows."""

    key: Hashable
    """Metrics with equal keys are equal, and share their compiled programs."""
    function: MetricFunction = dataclasses.field(compare=False)
    to_vectors: Callable[[Array], Array] = dataclasses.field(default=lambda x: x, compare=False)
    """See ``as_vectors``. It must keep the number of columns."""

    @staticmethod
    def of(function: MetricFunction) -> "FunctionMetric":
        try:
            hash(function)
        except TypeError:
            return FunctionMetric(id(function), function)
        return FunctionMetric(function, function)

    @property
    def traits(self) -> MetricTraits:
        return MetricTraits(-1, 0, *[False] * 7)


AnyMetric = Metric | FunctionMetric


def parse_metric(check: Checks, value: Any, supported: Iterable[Metric] = Metric) -> AnyMetric:
    """``value`` is a name, a function, or a metric that was parsed before."""
    if isinstance(value, AnyMetric):
        return value
    if callable(value):
        return FunctionMetric.of(value)
    names = [metric.name.lower() for metric in supported]
    if not isinstance(value, str) or value not in names:
        listed = ", ".join(map(repr, names))
        raise check.value_error(
            f"metric must be one of {listed} or a JAX function of two rows, got {value!r}"
        )
    return Metric[value.upper()]


def distance(metric: AnyMetric, q: Array, x: Array) -> Array:
    """Distances along the last axis. Under a named metric, one of zero has a gradient of zero."""
    if isinstance(metric, FunctionMetric):
        return jnp.vectorize(metric.function, signature="(d),(d)->()")(q, x).astype(x.dtype)
    return _REFERENCES[metric](q, x)


def usable_rows(metric: AnyMetric, x: Array) -> Array:
    """Which rows a search does not exclude. They are not precomputed distances."""
    usable = jnp.isfinite(x)
    return (usable & (x >= 0) if metric == Metric.HELLINGER else usable).all(axis=-1)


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


def _correlation(q: Array, x: Array) -> Array:
    return _cosine(centred(q), centred(x))


def _hellinger(q: Array, x: Array) -> Array:
    return safe_sqrt(_cosine(safe_sqrt(q), safe_sqrt(x)))


def _haversine(q: Array, x: Array) -> Array:
    sines = jnp.square(jnp.sin((q - x) / 2))
    share = jnp.clip(sines[..., 0] + jnp.cos(q[..., 0]) * jnp.cos(x[..., 0]) * sines[..., 1], 0, 1)
    return 2 * jnp.arctan2(safe_sqrt(share), safe_sqrt(1 - share))


def _chebyshev(q: Array, x: Array) -> Array:
    difference = q - x
    magnitudes = difference * lax.stop_gradient(jnp.sign(difference))
    return _if_finite(q, x, jnp.max(magnitudes, axis=-1, initial=0))


def _hamming(q: Array, x: Array) -> Array:
    return _if_finite(q, x, jnp.sum(q != x, axis=-1, dtype=x.dtype) / max(x.shape[-1], 1))


def _jaccard(q: Array, x: Array) -> Array:
    differing = jnp.sum((q != 0) != (x != 0), axis=-1, dtype=x.dtype)
    either = jnp.sum((q != 0) | (x != 0), axis=-1, dtype=x.dtype)
    return _if_finite(q, x, differing / jnp.maximum(either, 1))


def _if_finite(q: Array, x: Array, distances: Array) -> Array:
    finite = jnp.isfinite(q).all(axis=-1) & jnp.isfinite(x).all(axis=-1)
    return jnp.where(finite, distances, jnp.nan)


_REFERENCES: dict[Metric, Callable[[Array, Array], Array]] = {
    Metric.EUCLIDEAN: _euclidean,
    Metric.SQEUCLIDEAN: _sqeuclidean,
    Metric.COSINE: _cosine,
    Metric.MANHATTAN: _manhattan,
    Metric.DOT: _dot,
    Metric.CORRELATION: _correlation,
    Metric.HELLINGER: _hellinger,
    Metric.HAVERSINE: _haversine,
    Metric.CHEBYSHEV: _chebyshev,
    Metric.HAMMING: _hamming,
    Metric.JACCARD: _jaccard,
}
ROW_METRICS = tuple(_REFERENCES)
"""The metrics that compute distances from rows."""
DIRECT_METRICS = Metric.CHEBYSHEV, Metric.HAMMING, Metric.JACCARD
"""The metrics that are a maximum or a count, and so need no float64."""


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
    return safe_sqrt(_sum(jnp.square(x)))


def safe_sqrt(x: Array) -> Array:
    """The square root, with a gradient of zero instead of inf at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def centred(x: Array) -> Array:
    """Each row minus its mean. Measured from its first value, a constant row becomes exactly 0."""
    shifted = x - x[..., :1]
    return shifted - row_sums(shifted / max(x.shape[-1], 1))


def unit_vectors(x: Array) -> Array:
    scaled, _ = normalize_range(x)
    norm = _safe_norm(scaled)[..., None]
    return jnp.where(norm == 0, 0, scaled / jnp.where(norm == 0, 1, norm))
