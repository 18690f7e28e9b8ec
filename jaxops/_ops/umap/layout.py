"""UMAP's layout. The reference takes the same steps as cuda/ops/umap/epoch.h."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.native import CONSTANTS
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.umap.edges import LARGE_GRAPH
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.noise import below, scramble

# cuda/ops/umap/constants.h explains these.
_GROUP_SIZE: int = CONSTANTS["umap"]["group_size"]
DRAW_STRIDE = np.uint32(CONSTANTS["umap"]["draw_stride"])
_ATTRACTION_SCALE: float = CONSTANTS["umap"]["attraction_scale"]
_MIN_SQUARED_DISTANCE: float = CONSTANTS["umap"]["min_squared_distance"]
REPULSION_EPSILON: float = CONSTANTS["umap"]["repulsion_epsilon"]
_MAX_GRADIENT: int = CONSTANTS["umap"]["max_gradient"]
_MEAN_SQUARE_DECAY: float = CONSTANTS["umap"]["mean_square_decay"]
_WINDOW: int = CONSTANTS["umap"]["window"]

# The sampled neighbours repeat after this many epochs. Their table is the largest array of a fit.
_PHASES, _LARGE_GRAPH_PHASES = 16, 8
# With a learning rate of 1, a steadily pulled point at first moves this / (1 - _MOMENTUM) lengths
# in an epoch. That is about the range of the attraction, so a step cannot tear it from its place.
_STEP_SIZE = 0.26
_MOMENTUM = 0.8
# Far below the noise in the gradient of a point that has neighbours.
_MIN_GRADIENT = 0.1
# Up to this many rows, the repulsion is umap-learn's. Beyond the limit on its growth, it would
# scatter data that has little structure.
SMALL_DATA = 1800
_MAX_REPULSION_SCALE = 3.5
# With this, a first step is about as long as the picture's radius. A longer one gains nothing.
_MAX_RATE_SCALE = 6.0
# Keeps the start and the steps far from overflow and underflow.
_MAX_LOG_LENGTH = 20


class LayoutSettings(NamedTuple):
    """The SGD hyperparameters. Two points at distance d have similarity 1 / (1 + a d**(2 b))."""

    epochs: int
    negative_samples: int
    a: float
    b: float
    learning_rate: float
    repulsion: float

    @property
    def length(self) -> float:
        """The distance at which the similarity is a half, within reason. It sets the step size."""
        return math.exp(
            min(max(-math.log(self.a) / max(2 * self.b, 1), -_MAX_LOG_LENGTH), _MAX_LOG_LENGTH)
        )

    def attraction_gradient(self, difference: Array) -> Array:
        squared = jnp.sum(difference**2, axis=-1, keepdims=True)
        curve = self.a * squared**self.b
        are_distinct = squared > _MIN_SQUARED_DISTANCE
        factor = jnp.where(are_distinct, -2 * self.b * curve / (squared * (1 + curve)), 0)
        return jnp.clip(factor * difference, -_MAX_GRADIENT, _MAX_GRADIENT)

    def repulsion_gradient(self, difference: Array) -> Array:
        squared = jnp.sum(difference**2, axis=-1, keepdims=True)
        denominator = (REPULSION_EPSILON + squared) * (1 + self.a * squared**self.b)
        factor = 2 * self.repulsion * self.b / denominator
        return jnp.clip(factor * difference, -_MAX_GRADIENT, _MAX_GRADIENT)


def steps_in_epoch(n_neighbors: int) -> int:
    """About how many times umap-learn attracts a point in an epoch.

    A row's outgoing weights add up to log2(n_neighbors), and its incoming edges add the rest.
    """
    return round(1.75 * math.log2(n_neighbors))


def repulsion_scale(count: Array) -> Array:
    """With more rows, a negative sample is less often a close point, so detail needs more force."""
    return jnp.clip(jnp.sqrt(count.astype(jnp.float32) / SMALL_DATA), 1, _MAX_REPULSION_SCALE)


class Tuning(NamedTuple):
    """What differs between the layouts of the coarse graphs and that of the rows."""

    steps: int
    """The positive samples of a point in an epoch."""
    tether: float
    """The stiffness of the spring between a point and its anchor, in a unit of length of 1."""
    warmup: float
    """The share of the epochs in which repulsion rises from nothing to its full strength."""
    repulsion: float = 1.0
    """A factor on each repulsion. Unlike ``LayoutSettings.repulsion``, it comes after clipping."""
    min_rate_scale: float = 1.0
    """The least factor on the steps of data that is not tiny. More rows may raise it."""
    is_coarse: bool = False
    """A row without edges stays where it is. Such an aggregate is a whole component, and moves."""


def optimize_layout(
    graph: FuzzyGraph,
    initial: Array,
    anchors: Array | None,
    count: Array,
    seed: Array,
    settings: LayoutSettings,
    tuning: Tuning,
    implementation: Implementation,
) -> Array:
    """Runs the epochs from ``initial``. ``count`` is the number of included rows."""
    if settings.epochs == 0:
        return initial
    positives = sample_edges(
        graph, seed, tuning.steps, implementation, after=initial if anchors is None else anchors
    )
    repulsion = tuning.repulsion * repulsion_scale(count).astype(initial.dtype)
    # With more rows, a region takes longer to shift, so steps must be longer.
    size = count.astype(initial.dtype) / SMALL_DATA
    min_rate_scale = jnp.maximum(tuning.min_rate_scale * jnp.minimum(size, 1), 1)
    rate_scale = jnp.clip(jnp.sqrt(jnp.sqrt(size)), min_rate_scale, _MAX_RATE_SCALE)
    step_size = _STEP_SIZE * settings.learning_rate * settings.length
    return (_coarse_layout if tuning.is_coarse else _layout)(
        *(positives, initial, count, repulsion, rate_scale, seed, anchors),
        **settings._replace(learning_rate=step_size)._asdict(),
        # Momentum must die down well within the epochs that there are.
        momentum=min(_MOMENTUM, max(1 - 5 / settings.epochs, 0.0)),
        min_gradient=_MIN_GRADIENT / settings.length,
        tether=tuning.tether / settings.length**2,
        warmup=tuning.warmup,
        implementation=implementation,
    )[0]


def sample_edges(
    graph: FuzzyGraph,
    seed: Array,
    steps: int,
    implementation: Implementation,
    after: Array | None = None,
) -> Array:
    """The positive samples, ``(steps, phases, rows)``: neighbours drawn in proportion to weight.

    ``after`` is not read. XLA must compute it first, so the table does not coexist with the memory
    that this takes.
    """
    phases = _LARGE_GRAPH_PHASES if len(graph.indptr) - 1 > LARGE_GRAPH else _PHASES
    return _sample_edges(
        *graph, seed, after, steps=steps, phases=phases, implementation=implementation
    )[0]


def _sample_edges_results(
    indptr: Any, *_: Any, steps: int, phases: int
) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((steps, phases, indptr.shape[0] - 1), jnp.int32)]


def _sample_edges_reference(
    indptr: Array,
    neighbors: Array,
    weights: Array,
    seed: Array,
    _: Array | None,
    *,
    steps: int,
    phases: int,
) -> list[Array]:
    degrees, draws = jnp.diff(indptr).astype(jnp.int32), steps * phases
    vertices = jnp.zeros_like(degrees) + jnp.arange(len(degrees), dtype=jnp.int32)

    def weight(slot: Array) -> Array:
        return jnp.where(slot < degrees, weights[indptr[:-1] + slot], 0)

    def along_rows(visit_edge: Any, state: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), degrees.max(), visit_edge, state)

    zeros = jnp.zeros_like(weight(jnp.int32(0)))
    interval = along_rows(lambda slot, total: total + weight(slot), zeros) / draws
    offsets = (scramble(vertices.astype(jnp.uint32) ^ seed) >> 16).astype(weights.dtype) / 2**16
    thresholds = (jnp.arange(draws, dtype=weights.dtype)[:, None] + offsets[None]) * interval[None]

    def visit_edge(slot: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        cumulative, drawn = state
        reached = (cumulative[None] <= thresholds) & (weight(slot) > 0)[None]
        advanced = cumulative + weight(slot)
        return advanced, jnp.where(reached, neighbors[indptr[:-1] + slot][None], drawn)

    _, drawn = along_rows(visit_edge, (zeros, jnp.broadcast_to(vertices, thresholds.shape)))
    return [drawn.reshape(steps, phases, -1)]


def _layout_reference(
    positives: Array,
    initial: Array,
    count: Array,
    full_strength: Array,
    rate_scale: Array,
    seed: Array,
    anchors: Array | None,
    *,
    tether: float,
    momentum: float,
    min_gradient: float,
    warmup: float,
    moves_isolated: bool,
    **static: Any,
) -> list[Array]:
    settings, phases = LayoutSettings(**static), positives.shape[1]
    samples = jnp.arange(1, settings.negative_samples + 1, dtype=jnp.int32)[None]
    vertices = jnp.arange(len(initial), dtype=jnp.int32)[:, None]
    group_hashes = scramble((vertices // _GROUP_SIZE).astype(jnp.uint32))
    moves = (positives[0, 0][:, None] != vertices) | moves_isolated
    population = jnp.clip(count, 1, len(initial))
    window = jnp.minimum(population, _WINDOW)

    def epoch(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        earlier, points, mean_square = state
        done = number.astype(initial.dtype)
        time = done / settings.epochs
        strength = full_strength * (jnp.minimum(time / warmup, 1) if warmup else 1)
        bits = scramble(seed + number.astype(jnp.uint32))
        start, streams = below(population - window + 1, bits), scramble(group_hashes + bits)

        def add_samples(step: Array, gradient: Array) -> Array:
            neighbors = positives[step, number % phases * (phases // 2 - 1) % phases]
            draws = (step * settings.negative_samples + samples).astype(jnp.uint32)
            runs = below(window, streams + draws * DRAW_STRIDE)
            others = points[start + (runs + vertices % _GROUP_SIZE) % window]
            repulsion = settings.repulsion_gradient(points[:, None] - others).sum(axis=1)
            attraction = settings.attraction_gradient(points - points[neighbors])
            return gradient + _ATTRACTION_SCALE * attraction + strength * repulsion

        pull = jnp.zeros_like(points) if anchors is None else tether * (anchors - points)
        gradient = lax.fori_loop(0, len(positives), add_samples, pull)
        share = (1 - _MEAN_SQUARE_DECAY) / (1 - _MEAN_SQUARE_DECAY ** (done + 1))
        mean_square += share * (jnp.sum(gradient**2, axis=1, keepdims=True) - mean_square)
        rate = rate_scale * settings.learning_rate * (1 - time) ** 2
        step_size = jnp.where(moves, rate / (jnp.sqrt(mean_square) + min_gradient), 0)
        step = momentum * (1 - time**2) * (points - earlier) + step_size * gradient
        return points, points + step, mean_square

    state = initial, initial, jnp.zeros_like(initial[:, :1])
    return [lax.fori_loop(0, settings.epochs, epoch, state)[1]]


_sample_edges = Op(
    "partners",
    trace_name="umap_partners",
    results=_sample_edges_results,
    reference=_sample_edges_reference,
)
_layout, _coarse_layout = (
    Op(
        name,
        trace_name=f"umap_{name}",
        results=lambda *operands, **_: operands[1:2],
        reference=functools.partial(_layout_reference, moves_isolated=name == "coarse_layout"),
    )
    for name in ("layout", "coarse_layout")
)
