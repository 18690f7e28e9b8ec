"""Benchmarks the exact knn on narrow rows, on few rows, on batches, and on data with ties."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops as jo
from benchmarks import harness
from benchmarks.data import normal
from benchmarks.harness import Workload
from benchmarks.selection import fastest_lax_top_k

CHECKED_QUERIES = 4
CHECKED_AT_ONCE = 1 << 14


def by_matmul(data: Array, queries: Array | None, k: int, metric: str) -> Array:
    """The usual inexact search, at JAX's default precision."""
    scores = jnp.dot(data if queries is None else queries, data.T, preferred_element_type="float32")
    if metric != "dot":
        scores = 2 * scores - jnp.sum(jnp.square(data.astype(jnp.float32)), axis=1)
    return jnp.argmax(scores, axis=1, keepdims=True) if k == 1 else fastest_lax_top_k(scores, k)[1]


def _by_knn(data: Array, queries: Array | None, k: int, metric: str) -> Array:
    return jo.knn(data, k, queries=queries, metric=metric, include_self=queries is None).indices


def _in_float64(data: Array, queries: Array | None, k: int, metric: str) -> Any:
    """The neighbours of the first queries."""
    rows = np.asarray(data)
    first = np.asarray((data if queries is None else queries)[:CHECKED_QUERIES]).astype(np.float64)

    def distances_to(block: Any) -> Any:
        if metric == "dot":
            return -first @ block.T
        if metric == "cosine":
            norms = np.outer(*(np.linalg.norm(x, axis=1) for x in (first, block)))
            both_zero = np.outer(~first.any(axis=1), ~block.any(axis=1))
            return 1 - (first @ block.T + both_zero) / np.where(norms == 0, 1, norms)
        return np.linalg.norm(first[:, None] - block, 1 if metric == "manhattan" else 2, axis=2)

    blocks = np.split(rows, range(CHECKED_AT_ONCE, len(rows), CHECKED_AT_ONCE))
    distances = np.hstack([distances_to(x.astype(np.float64)) for x in blocks]).astype(np.float32)
    if queries is None:
        np.fill_diagonal(distances, -np.inf)
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def _workload(
    data: Array, queries: Array | None, k: int, metric: str = "euclidean", has_peer: bool = True
) -> Workload:
    is_batch = data.ndim == 3
    expected = _in_float64(data[-1] if is_batch else data, queries, k, metric)

    def judge(indices: Array) -> tuple[bool, str]:
        found = np.asarray((indices[-1] if is_batch else indices)[: len(expected)])
        wrong = np.count_nonzero((found != expected).any(axis=1))
        return wrong == 0, f"{wrong} of {len(expected)} rows differ from float64"

    def contender(name: str, search: Callable[..., Array]) -> harness.Contender:
        one = partial(search, k=k, metric=metric)
        return harness.jitted(name, jax.vmap(one) if is_batch else one, data, queries)

    peers = [contender("JAX matmul", by_matmul)] if has_peer else []
    return Workload([contender("jaxops", _by_knn), *peers], judge)


def _narrow(rows: int, dtype: str, queries: int, k: int) -> Workload:
    x = (30 * normal(rows + queries, 768)).astype(dtype)
    return _workload(x[queries:], x[:queries], k, "dot")


def _nearest(rows: int, dims: int, queries: int) -> Workload:
    x = normal(rows + queries, dims)
    return _workload(x[:rows], x[rows:], 1)


def _batch(shape: tuple[int, int, int], k: int) -> Workload:
    return _workload(normal(*shape), None, k)


def _scattered(x: Array, count: int) -> Array:
    """As many rows as ``x`` has, drawn from its first ``count``."""
    return x[np.random.default_rng(0).integers(count, size=len(x))]


KINDS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "a third zero rows": lambda x: x * (jnp.arange(len(x)) % 3 > 0)[:, None],
    "each row 500 times": lambda x: _scattered(x, max(len(x) // 500, 1)),
    "1% ones": lambda x: (x > 2.326).astype(x.dtype),
    "20 tight clusters": lambda x: _scattered(x, 20) + 1e-3 * x,
}
"""Each makes a kind of data from normal rows."""


def _of_kind(rows: int, kind: str, metric: str) -> Workload:
    return _workload(KINDS[kind](normal(rows, 256)), None, 15, metric, has_peer=False)


def workloads() -> dict[str, Callable[[], Workload]]:
    shrink = 1 if harness.on_gpu() else 8
    million, rows = 1_000_000 // shrink, 200_000 // shrink
    table: dict[str, Callable[[], Workload]] = {}
    for dtype, queries, k in [
        ("bfloat16", 1, 10),
        ("bfloat16", 32, 10),
        ("bfloat16", 1024, 100),
        ("int8", 32, 10),
    ]:
        name = f"{queries:,} queries in {million:,}x768 {dtype}, k={k}"
        table[name] = partial(_narrow, million, dtype, queries, k)
    for centres, dims, queries in [(256, 128, million), (1024, 256, 2**18 // shrink)]:
        name = f"{queries:,} rows to the nearest of {centres:,}x{dims}"
        table[name] = partial(_nearest, centres, dims, queries)
    for count, dims, k in [(1024, 64, 20), (2048, 128, 40)]:
        name = f"batch {32 // shrink}x{count:,}x{dims}, k={k}"
        table[name] = partial(_batch, (32 // shrink, count, dims), k)
    metrics = [("1% ones", "cosine"), ("1% ones", "dot"), ("normal", "manhattan")]
    for kind, metric in [*((kind, "euclidean") for kind in KINDS), *metrics]:
        table[f"{rows:,}x256, {kind}, {metric}"] = partial(_of_kind, rows, kind, metric)
    return {f"exact search: {name}": make for name, make in table.items()}
