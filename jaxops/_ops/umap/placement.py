"""SGD for new points among fixed ones. The reference follows cuda/ops/umap/placement.h."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.primitive import Implementation, Op
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.layout import DRAW_STRIDE, LayoutSettings, steps_in_epoch
from jaxops._ops.umap.noise import below, scramble
from jaxops._ops.umap.weights import membership_strengths


def place(
    neighbors: Neighbors,
    n_neighbors: int,
    points: Array,
    count: Array,
    key: Array,
    settings: LayoutSettings,
    implementation: Implementation,
) -> Array:
    """``neighbors`` must be sorted by distance, and index the first ``count`` of ``points``."""
    return _placement(
        *neighbors,
        points,
        count,
        jax.random.bits(key, (), jnp.uint32),
        total_strength=math.log2(n_neighbors),
        steps=steps_in_epoch(n_neighbors),
        **settings._asdict(),
        implementation=implementation,
    )[0]


def _results(distances: Any, indices: Any, points: Any, *_: Any, **static: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct((indices.shape[0], points.shape[1]), points.dtype)]


def _reference(
    distances: Array,
    indices: Array,
    points: Array,
    count: Array,
    seed: Array,
    *,
    total_strength: float,
    steps: int,
    **static: Any,
) -> list[Array]:
    settings = LayoutSettings(**static)

    def place_row(distances: Array, neighbors: Array) -> Array:
        used = neighbors >= 0
        strengths = membership_strengths(
            distances, used, jnp.asarray(total_strength, distances.dtype)
        )
        strengths = strengths.astype(points.dtype)
        cumulative = jnp.cumsum(strengths)
        weighted = strengths[:, None] * points[neighbors]
        initial = jnp.sum(weighted, axis=0, where=used[:, None]) / cumulative[-1]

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
                point += rate * settings.attraction_gradient(point - points[neighbors[edge]])

                def repel(sample: Array, point: Array) -> Array:
                    draw = (step * settings.negative_samples + sample).astype(jnp.uint32)
                    other = points[below(count, scramble(stream + draw * DRAW_STRIDE))]
                    return point + rate * settings.repulsion_gradient(point - other)

                return lax.fori_loop(0, settings.negative_samples, repel, point)

            return lax.fori_loop(0, steps, take_step, point)

        moved = lax.fori_loop(0, settings.epochs, epoch, initial)
        position = jnp.where(distances[0] == 0, points[neighbors[0]], moved)
        return jnp.where(used[0], position, jnp.nan)

    return [jax.vmap(place_row)(distances, indices)]


_placement = Op("placement", trace_name="umap_placement", results=_results, reference=_reference)
