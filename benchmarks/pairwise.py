"""Benchmarks pairwise_distances and its gradient against the usual formula with a matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist

import jaxops as jo
from benchmarks import harness
from benchmarks.data import normal
from benchmarks.harness import Workload

CHECKED_ROWS = 8


def by_matmul(x: Array, y: Array) -> Array:
    products = jnp.matmul(x, y.T, precision="highest")
    squares = jnp.sum(x * x, axis=1)[:, None] + jnp.sum(y * y, axis=1) - 2 * products
    return jnp.sqrt(jnp.maximum(squares, 1e-12))


def with_gradients(distances: Callable[..., Array]) -> Callable[..., Any]:
    return lambda x, y, cotangent: jax.vjp(distances, x, y)[1](cotangent)


def _rows(count: int, dims: int, clusters: int) -> list[Array]:
    rows = normal(2 * count, dims)
    if clusters:
        rows = 1e-3 * rows + rows[np.random.default_rng(0).integers(clusters, size=2 * count)]
    return jnp.split(rows, 2)


def _contenders(transform: Callable[..., Any], *operands: Array) -> list[harness.Contender]:
    functions = {"jaxops": jo.pairwise_distances, "JAX matmul": by_matmul}
    return [harness.jitted(name, transform(f), *operands) for name, f in functions.items()]


def _distances(count: int, dims: int, clusters: int) -> Workload:
    x, y = _rows(count, dims, clusters)
    expected = cdist(x[:CHECKED_ROWS], y).astype(np.float32)

    def judge(distances: Array) -> tuple[bool, str]:
        wrong = np.count_nonzero(np.asarray(distances[:CHECKED_ROWS]) != expected)
        return wrong == 0, f"{wrong} of {expected.size} distances differ from float64"

    return Workload(_contenders(lambda f: f, x, y), judge)


def _gradient(count: int, dims: int, clusters: int) -> Workload:
    (x, y), cotangent = _rows(count, dims, clusters), normal(count, count)
    first, others = (np.asarray(rows, np.float64) for rows in (x[:CHECKED_ROWS], y))
    weights = np.asarray(cotangent[:CHECKED_ROWS]) / cdist(first, others)
    expected = jnp.asarray(np.einsum("ij,ijk->ik", weights, first[:, None] - others))

    def judge(gradients: tuple[Array, Array]) -> tuple[bool, str]:
        return harness.relative_errors([gradients[0][:CHECKED_ROWS]], [expected], 1e-6)

    return Workload(_contenders(with_gradients, x, y, cotangent), judge)


def workloads() -> dict[str, Callable[[], Workload]]:
    count = 20_000 if harness.on_gpu() else 4000
    return {
        f"pairwise_distances{part} {count:,}x{count:,}x128{kind}": partial(
            make, count, 128, clusters
        )
        for part, make in [("", _distances), (" gradient", _gradient)]
        for kind, clusters in [("", 0), (" in 20 tight clusters", 20)]
    }
