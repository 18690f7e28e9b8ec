"""UMAP's layout. The reference takes the same steps as cuda/ops/umap/epoch.h."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.integers import scramble
from jaxops._core.native import CONSTANTS
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.umap.density import Density
from jaxops._ops.umap.edges import LARGE_GRAPH
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.noise import below
from jaxops._ops.umap.space import Space

# cuda/ops/umap/constants.h explains these.
_GROUP_SIZE: int = CONSTANTS["umap"]["group_size"]
DRAW_STRIDE = np.uint32(CONSTANTS["umap"]["draw_stride"])
_ATTRACTION_SCALE: float = CONSTANTS["umap"]["attraction_scale"]
_MIN_SQUARED_DISTANCE: float = CONSTANTS["umap"]["min_squared_distance"]
REPULSION_EPSILON: float = CONSTANTS["umap"]["repulsion_epsilon"]
_MAX_GRADIENT: int = CONSTANTS["umap"]["max_gradient"]
_MEAN_SQUARE_DECAY: float = CONSTANTS["umap"]["mean_square_decay"]
_WINDOW: int = CONSTANTS["umap"]["window"]
SMALL_DATA: int = CONSTANTS["umap"]["small_data"]
_MAX_REPULSION_SCALE: float = CONSTANTS["umap"]["max_repulsion_scale"]
_MAX_RATE_SCALE: float = CONSTANTS["umap"]["max_rate_scale"]

# The sampled neighbours repeat after this many epochs. Their table is the largest array of a fit.
_PHASES, _LARGE_GRAPH_PHASES = 16, 8
# With a learning rate of 1, a steadily pulled point at first moves this / (1 - _MOMENTUM) lengths
# in an epoch. That is about the range of the attraction, so a step cannot tear it from its place.
_STEP_SIZE = 0.26
_MOMENTUM = 0.8
# Far below the noise in the gradient of a point that has neighbours.
_MIN_GRADIENT = 0.1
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

    def like(self, points: Array) -> "LayoutSettings":
        """For a reference: gives any deferred settings the dtypes that suit ``points``."""
        return LayoutSettings(*(_like(points, x) for x in self))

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


def _like(points: Array, setting: Any) -> Any:
    if not isinstance(setting, Array):
        return setting
    return setting.astype(points.dtype if setting.dtype.kind == "f" else jnp.int32)


def steps_in_epoch(n_neighbors: int) -> int:
    """About how many times umap-learn attracts a point in an epoch.

    A row's outgoing weights add up to log2(n_neighbors), and its incoming edges add the rest.
    """
    return round(1.75 * math.log2(n_neighbors))


def repulsion_scale(count: Array) -> Array:
    """As RepulsionScaleFor in cuda/ops/umap/forces.h."""
    return jnp.clip(jnp.sqrt(count.astype(jnp.float32) / SMALL_DATA), 1, _MAX_REPULSION_SCALE)


class Tuning(NamedTuple):
    """What differs between the layouts of the coarse graphs and that of the rows."""

    tether: float
    """The stiffness of the spring between a point and its anchor, in a unit of length of 1."""
    warmup: float
    """The share of the epochs in which repulsion rises from nothing to its full strength."""
    repulsion: float = 1.0
    """A factor on each repulsion. Unlike ``LayoutSettings.repulsion``, it comes after clipping."""
    min_rate_scale: float = 1.0
    """The least factor on the steps of data that is not tiny. More rows may raise it."""


class Schedule(NamedTuple):
    """The attributes of Layout in cuda/ops/umap/layout.h. The estimators defer them all."""

    settings: LayoutSettings
    rows: int
    unit: float
    tether: float
    momentum: float
    min_gradient: float
    warmup: float
    repulsion_factor: float
    min_rate_scale: float
    density: Density | None = None

    @staticmethod
    def of(settings: LayoutSettings, tuning: Tuning, rows: int, unit: float = 1.0) -> "Schedule":
        length = settings.length
        return Schedule(
            settings._replace(learning_rate=_STEP_SIZE * settings.learning_rate * length),
            rows,
            unit,
            tether=tuning.tether / length**2,
            # Momentum must die down well within the epochs that there are.
            momentum=min(_MOMENTUM, 1 - 5 / max(settings.epochs, 5)),
            min_gradient=_MIN_GRADIENT / length,
            warmup=tuning.warmup,
            repulsion_factor=tuning.repulsion,
            min_rate_scale=tuning.min_rate_scale,
        )

    def attributes(self) -> dict[str, Any]:
        attributes = self._asdict()
        settings, density = attributes.pop("settings"), attributes.pop("density")
        return settings._asdict() | attributes | (density._asdict() if density else {})


def optimize_layout(
    graph: FuzzyGraph,
    initial: Array,
    anchors: Array | None,
    count: Array,
    seed: Array,
    schedule: Schedule,
    steps: int,
    implementation: Implementation,
    *,
    is_coarse: bool = False,
    stops: Array | None = None,
    radii: Array | None = None,
    space: Space = Space.EUCLIDEAN,
    resumes: bool = False,
) -> Array:
    """Runs the epochs from ``initial``.

    Args:
        count: the number of included rows.
        steps: the positive samples of a point in an epoch.
        is_coarse: a row without edges stays where it is, but such an aggregate is a whole
            component, and moves.
        stops: ascending int32 numbers of epochs. The result is then ``(vertices, stops, dims)``,
            the positions after each. As with deferred attributes, CUDA graphs must be off.
        radii: those in the data, if and only if the schedule has a density.
        space: a curved one takes neither anchors nor radii.
        resumes: whether ``initial`` is in the coordinates of a curved space, and not flat.
    """
    after = initial if anchors is None else anchors
    positives = sample_edges(graph, seed, steps, implementation, after)
    return (_coarse_layout if is_coarse else _layout)(
        positives,
        initial,
        count,
        seed,
        anchors,
        stops,
        *((None,) * 4 if radii is None else (*graph, radii)),
        **schedule.attributes(),
        space=space,
        resumes=resumes,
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


def _layout_results(*operands: Any, space: Space, **_: Any) -> list[jax.ShapeDtypeStruct]:
    initial, stops = operands[1], operands[5]
    dims = 2 if space == Space.HAVERSINE else initial.shape[1]
    snapshots = () if stops is None else stops.shape
    return [jax.ShapeDtypeStruct((len(initial), *snapshots, dims), initial.dtype)]


def _layout_reference(
    positives: Array,
    initial: Array,
    count: Array,
    seed: Array,
    anchors: Array | None,
    stops: Array | None,
    *graph_and_radii: Any,
    space: Space,
    resumes: bool,
    moves_isolated: bool,
    **attributes: Any,
) -> list[Array]:
    attributes = {name: _like(initial, x) for name, x in attributes.items()}
    settings = LayoutSettings(*map(attributes.pop, LayoutSettings._fields))
    *graph, radii = graph_and_radii
    density = None if radii is None else Density(*map(attributes.pop, Density._fields))
    _, rows, unit, tether, momentum, min_gradient, warmup, repulsion_factor, min_rate_scale, _ = (
        Schedule(settings, **attributes)
    )
    phases, size = positives.shape[1], count.astype(initial.dtype) / SMALL_DATA
    growth = 1 if space == Space.HAVERSINE else repulsion_scale(count).astype(initial.dtype)
    full_strength = repulsion_factor * growth
    least = jnp.maximum(min_rate_scale * jnp.minimum(size, 1), 1)
    rate_scale = jnp.clip(jnp.sqrt(jnp.sqrt(size)), least, _MAX_RATE_SCALE)
    initial, anchors = jax.tree.map(lambda x: unit * x, (initial, anchors))
    initial = space.from_coordinates(initial) if resumes else space.wrap(initial, count)
    vertices = jnp.arange(len(initial), dtype=jnp.int32)[:, None]
    group_hashes = scramble((vertices // _GROUP_SIZE).astype(jnp.uint32))
    moves = (positives[0, 0][:, None] != vertices) | moves_isolated
    population = jnp.clip(count, 1, rows)
    window = jnp.minimum(population, _WINDOW)
    if density:
        density_force = density.force(FuzzyGraph(*graph), radii, settings.a, settings.b)

    def epoch(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        earlier, points, mean_square = state
        done = number.astype(initial.dtype)
        time = done / settings.epochs
        strength = full_strength * jnp.where(time < warmup, time / warmup, 1)
        bits = scramble(seed + number.astype(jnp.uint32))
        start, streams = below(population - window + 1, bits), scramble(group_hashes + bits)

        def add_samples(step: Array, gradient: Array) -> Array:
            neighbors = positives[step, number % phases * (phases // 2 - 1) % phases]

            def repel(sample: Array, total: Array) -> Array:
                draw = (step * settings.negative_samples + sample + 1).astype(jnp.uint32)
                runs = below(window, streams + draw * DRAW_STRIDE)
                others = points[(start + (runs + vertices % _GROUP_SIZE) % window)[:, 0]]
                return total + settings.repulsion_gradient(space.between(points, others))

            repulsion = lax.fori_loop(0, settings.negative_samples, repel, jnp.zeros_like(points))
            attraction = settings.attraction_gradient(space.between(points, points[neighbors]))
            return gradient + _ATTRACTION_SCALE * attraction + strength * repulsion

        pull = jnp.zeros_like(points) if anchors is None else tether * (anchors - points)
        decay = (1 - time) ** 2
        if density:
            acts = settings.epochs - done <= density.dens_frac * settings.epochs + 0.5
            pull += (
                _ATTRACTION_SCALE
                * len(positives)
                * lax.cond(acts, density_force, jnp.zeros_like, points)
            )
            decay = jnp.where(acts, 1 - time, decay)
        gradient = lax.fori_loop(0, len(positives), add_samples, pull)
        share = (1 - _MEAN_SQUARE_DECAY) / (1 - _MEAN_SQUARE_DECAY ** (done + 1))
        mean_square += share * (jnp.sum(gradient**2, axis=1, keepdims=True) - mean_square)
        rate = rate_scale * settings.learning_rate * decay
        step_size = jnp.where(moves, rate / (jnp.sqrt(mean_square) + min_gradient), 0)
        step = momentum * (1 - time**2) * space.between(points, earlier) + step_size * gradient
        return points, space.move(points, step), mean_square

    def result(state: tuple[Array, Array, Array]) -> Array:
        return jnp.where(vertices < rows, space.to_coordinates(state[1]), 0)

    state = initial, initial, jnp.zeros_like(initial[:, :1])
    if stops is None:
        return [result(lax.fori_loop(0, settings.epochs, epoch, state))]

    def run_between(state: Any, bounds: tuple[Array, Array]) -> tuple[Any, Array]:
        state = lax.fori_loop(*bounds, epoch, state)
        return state, result(state)

    return [lax.scan(run_between, state, (jnp.pad(stops[:-1], (1, 0)), stops))[1].swapaxes(0, 1)]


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
        results=_layout_results,
        reference=functools.partial(_layout_reference, moves_isolated=name == "coarse_layout"),
    )
    for name in ("layout", "coarse_layout")
)
