"""Benchmarks radius_neighbors in a periodic box, against knn and the libraries for simulations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops as jo
from benchmarks import harness
from benchmarks.harness import Contender, Workload

NEIGHBORS, SIZE = 50, 96
RADIUS = (NEIGHBORS / (4 / 3 * np.pi)) ** (1 / 3)  # At one point for each unit of volume.
CHECKED_QUERIES = 10
CELLS = {"cube": np.eye(3), "dodecahedron": (1 - np.eye(3)) / 2 ** (1 / 3)}


def by_all_pairs(data: Array, radius: float, size: int, box: Array | None = None) -> Any:
    """What one would write in JAX: the distances, the indices and the counts."""
    if box is None:
        squares = jnp.sum(data**2, axis=1)
        squares = squares[:, None] + squares - 2 * jnp.dot(data, data.T, precision="highest")
    else:
        differences = data[:, None] - data
        squares = jnp.sum((differences - box * jnp.round(differences / box)) ** 2, axis=2)
    within = (squares <= radius**2) & ~jnp.eye(len(data), dtype=bool)
    nearest, indices = jax.lax.top_k(jnp.where(within, -squares, -jnp.inf), size)
    return jnp.sqrt(-nearest), jnp.where(nearest > -jnp.inf, indices, -1), within.sum(axis=1)


def _contenders(points: Array, cell: np.ndarray[Any, Any], is_cube: bool) -> Iterator[Contender]:
    box = np.diag(cell) if is_cube else cell
    search = partial(jo.radius_neighbors, radius=RADIUS, size=SIZE, box=box)
    yield harness.jitted("jaxops", search, points)
    yield harness.jitted("knn in open space", partial(jo.knn, k=NEIGHBORS), points)
    if harness.installed("jax_md") and is_cube:
        from jax_md import partition, space

        lists = partition.neighbor_list(space.periodic(box[0])[0], box[0], RADIUS).allocate(points)
        yield harness.jitted("jax-md", lambda x, lists: lists.update(x).idx, points, lists)
    if harness.installed("vesin") and not harness.on_gpu():
        import vesin

        lists = vesin.NeighborList(cutoff=RADIUS, full_list=True)
        operands = np.asarray(points, np.float64), cell, True, "ijd"
        yield Contender("vesin", partial(lists.compute, *operands, copy=False))


def _workload(rows: int, shape: str) -> Workload:
    cell = np.asarray(CELLS[shape] * rows ** (1 / 3), np.float32).astype(np.float64)
    points = (np.random.default_rng(0).random((rows, 3)) @ cell).astype(np.float32)

    def judge(found: Any) -> tuple[bool, str]:
        if not isinstance(found, jo.RadiusNeighbors):
            return True, "not checked"
        wrong, inverse = 0, np.linalg.inv(cell)
        for query in range(CHECKED_QUERIES):
            # The radius is small, so rounding finds the nearest image of each row within it.
            gaps = points.astype(np.float64) - points[query]
            nearest = gaps - np.round(gaps @ inverse) @ cell
            distances = np.linalg.norm(nearest, axis=1).astype(np.float32)
            listed = {*np.asarray(found.indices[query]).tolist(), query} - {-1}
            wrong += listed != set(np.flatnonzero(distances <= np.float32(RADIUS)).tolist())
        return wrong == 0, f"{wrong} of {CHECKED_QUERIES} lists differ from float64"

    return Workload(_contenders(jnp.asarray(points), cell, shape == "cube"), judge)


def workloads() -> dict[str, Callable[[], Workload]]:
    return {
        f"radius_neighbors {rows:,} in a {shape}": partial(_workload, rows, shape)
        for rows, shape in [(10_000, "cube"), (1_000_000, "cube"), (1_000_000, "dodecahedron")]
    }
