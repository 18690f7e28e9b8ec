"""SGD for new points among fixed ones. The reference follows cuda/ops/umap/placement.h."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.integers import scramble
from jaxops._core.primitive import Implementation, Op
from jaxops._ops.distances.metrics import normalize_range
from jaxops._ops.knn.lists import k_nearest, mask_slots
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.connectivity import DEFAULT_CONNECTIVITY, Connectivity
from jaxops._ops.umap.layout import DRAW_STRIDE, LayoutSettings, steps_in_epoch
from jaxops._ops.umap.noise import below
from jaxops._ops.umap.space import Space
from jaxops._ops.umap.weights import membership_strengths


class FixedPoints(NamedTuple):
    """An embedding without its ignored rows, so that they do not affect even the random numbers."""

    points: Any
    """Only the first ``count`` are used."""
    ranks: Any
    """For each fitted row, its index in ``points`` or -1. None means that no row is ignored."""
    count: Any


def place(
    neighbors: Neighbors,
    n_neighbors: int,
    fixed: FixedPoints,
    seed: Array,
    settings: LayoutSettings,
    implementation: Implementation,
    connectivity: Connectivity = DEFAULT_CONNECTIVITY,
    space: Space = Space.EUCLIDEAN,
) -> Array:
    """``neighbors`` are those of the new rows among the fitted ones, in any order."""
    nearest = _fixed_neighbors(
        *(*neighbors, fixed.ranks, fixed.count, connectivity.limit),
        k=min(n_neighbors - 1, neighbors.indices.shape[1]),
        bits=8 * fixed.points.dtype.itemsize,
        implementation=implementation,
    )
    return _placement(
        *(*nearest, fixed.points, fixed.count, seed, connectivity.local),
        total_strength=math.log2(n_neighbors),
        steps=steps_in_epoch(n_neighbors),
        space=space,
        **settings._asdict(),
        implementation=implementation,
    )[0]


def _fixed_neighbors_results(distances: Any, *_: Any, k: int, bits: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((len(distances), k), dtype) for dtype in (f"float{bits}", "i")]


def _fixed_neighbors_reference(
    distances: Array,
    indices: Array,
    ranks: Array | None,
    count: Array,
    limit: Array | None,
    *,
    k: int,
    bits: int,
) -> list[Array]:
    if limit is not None:
        distances = jnp.where(distances < limit.astype(distances.dtype), distances, jnp.inf)
    if distances.dtype == jnp.float64:
        distances = lax.reduce_precision(distances, exponent_bits=11, mantissa_bits=23)
    numbers, end = (indices, count) if ranks is None else (ranks[indices], len(ranks))
    usable = (indices >= 0) & (indices < end) & (numbers >= 0) & jnp.isfinite(distances)
    found = k_nearest(mask_slots(Neighbors(distances, numbers), usable), k)
    ratios, _ = normalize_range(jnp.where(found.indices < 0, 0, found.distances))
    return [ratios.astype(f"float{bits}"), found.indices]


def _results(distances: Any, indices: Any, points: Any, *_: Any, **static: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct((indices.shape[0], points.shape[1]), points.dtype)]


def _reference(
    distances: Array,
    indices: Array,
    coordinates: Array,
    count: Array,
    seed: Array,
    local_connectivity: Array | None,
    *,
    total_strength: float,
    steps: int,
    space: Space,
    **static: Any,
) -> list[Array]:
    points = space.from_coordinates(coordinates)
    settings = LayoutSettings(**static).like(points)

    def place_row(distances: Array, neighbors: Array) -> Array:
        used = neighbors >= 0
        strengths = membership_strengths(
            distances, used, jnp.asarray(total_strength, distances.dtype), local_connectivity
        )
        strengths = strengths.astype(points.dtype)
        cumulative = jnp.cumsum(strengths)
        weighted = strengths[:, None] * points[neighbors]
        initial = space.retract(jnp.sum(weighted, axis=0, where=used[:, None]) / cumulative[-1])

        def mix(stream: Array, neighbor: Array) -> tuple[Array, None]:
            mixed = scramble(stream + neighbor.astype(jnp.uint32))
            return jnp.where(neighbor < 0, stream, mixed), None

        row_seed = lax.scan(mix, seed + jnp.zeros_like(neighbors[0], jnp.uint32), neighbors)[0]

        def epoch(number: Array, point: Array) -> Array:
            rate = settings.learning_rate * (1 - number.astype(points.dtype) / settings.epochs)
            stream = scramble(row_seed + number.astype(jnp.uint32))
            offset = (stream >> 16).astype(points.dtype) / 2**16

            def take_step(step: Array, point: Array) -> Array:
                threshold = (step.astype(points.dtype) + offset) * (cumulative[-1] / steps)
                edge = jnp.minimum(jnp.sum(cumulative <= threshold), used.sum() - 1)
                apart = space.between(point, points[neighbors[edge]])
                point = space.move(point, rate * settings.attraction_gradient(apart))

                def repel(sample: Array, point: Array) -> Array:
                    draw = (step * settings.negative_samples + sample).astype(jnp.uint32)
                    other = points[below(count, scramble(stream + draw * DRAW_STRIDE))]
                    apart = space.between(point, other)
                    return space.move(point, rate * settings.repulsion_gradient(apart))

                return lax.fori_loop(0, settings.negative_samples, repel, point)

            return lax.fori_loop(0, steps, take_step, point)

        moved = space.to_coordinates(lax.fori_loop(0, settings.epochs, epoch, initial))
        position = jnp.where(distances[0] == 0, coordinates[neighbors[0]], moved)
        return jnp.where(used[0], position, jnp.nan)

    return [jax.vmap(place_row)(distances, indices)]


_fixed_neighbors = Op(
    "fixed_neighbors",
    trace_name="umap_fixed_neighbors",
    results=_fixed_neighbors_results,
    reference=_fixed_neighbors_reference,
)
_placement = Op("placement", trace_name="umap_placement", results=_results, reference=_reference)
