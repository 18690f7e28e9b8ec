"""Benchmarks cached_attention in a loop that feeds each output back as the next query.

The first and last outputs of a few sequences are checked against float64 in NumPy. The first tests
the scores, since later queries are close to zero. The last tests that the tokens were appended.
Keys and values are numbers that an 8-bit cache can hold, so its rounding is not counted as error.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

import jaxops as jo
from benchmarks.attention import (
    HEADS,
    KEY_HEADS,
    Backend,
    Floats,
    checked_tokens,
    in_float64,
    last_group,
    last_head,
    softmax,
    verdict,
)
from benchmarks.data import independent_normal
from benchmarks.harness import Contender, Workload, bytes_per_second, flops_per_second, on_gpu

Step = Callable[[Array, Array, Array, jo.KVCache], tuple[Array, jo.KVCache]]


class Case(NamedTuple):
    rows: int = 32
    length: int = 8192
    """The length of a sequence after the last step."""
    capacity: int | None = None
    """The cache's capacity, by default ``length``."""
    ragged: bool = False
    """Whether the lengths are drawn uniformly, up to ``length``."""
    page_size: int | None = None
    """If set, jaxops gets shuffled pages of this size. The baselines' cache stays contiguous."""
    tokens: int = 1
    """How many tokens a step appends to each sequence. Every step appends the same ones."""
    steps: int = 64
    dtype: DTypeLike = jnp.bfloat16
    query_dtype: DTypeLike | None = None
    stored: DTypeLike | None = None
    """If set, jaxops gets a cache of this 8-bit dtype."""
    scaled: bool = False
    rolling: int | None = None
    """If set, a query sees this many keys, and jaxops gets a rolling cache of this capacity."""
    layers: int = 1
    """Each has a cache of its own, and a step runs them in a row."""
    heads: int = HEADS
    key_heads: int = KEY_HEADS
    dims: int = 128
    value_dims: int = 128
    """If it differs from ``dims``, every step gets the first query."""


def _first_lengths(case: Case) -> NDArray[np.int32]:
    longest = case.length - case.steps * case.tokens
    shortest = 0 if case.ragged else longest
    return np.random.default_rng(0).integers(shortest, longest + 1, case.rows, np.int32)


@jax.jit
def _append(key: Array, value: Array, cache: jo.KVCache) -> jo.KVCache:
    write = jax.vmap(partial(lax.dynamic_update_slice_in_dim, axis=0))
    keys, values = jax.tree.leaves(cache[:2])
    keys, values = write(keys, key, cache.lengths), write(values, value, cache.lengths)
    return jo.KVCache(keys, values, cache.lengths + key.shape[1])


@partial(jax.jit, static_argnums=0)
def _prefilled(steps: int, key: Array, value: Array, cache: jo.KVCache) -> jo.KVCache:
    key, value = (jnp.tile(x, (1, steps, 1, 1)) for x in (key, value))
    return _append(key, value, cache)._replace(lengths=cache.lengths)


@partial(jax.jit, static_argnums=0)
def in_pages(page_size: int, cache: jo.KVCache) -> jo.KVCache:
    keys, values = (x.reshape(-1, page_size, *x.shape[2:]) for x in jax.tree.leaves(cache[:2]))
    order = np.random.default_rng(1).permutation(len(keys))
    table = jnp.asarray(np.argsort(order).reshape(len(cache.lengths), -1), jnp.int32)
    return jo.KVCache(keys[order], values[order], cache.lengths, table)


def _narrowed(case: Case, x: Array) -> Any:
    if case.stored is None:
        return x
    return jo.quantize(x, case.stored) if case.scaled else x.astype(case.stored)


@partial(jax.jit, static_argnums=0)
def _representable(case: Case, x: Array) -> Array:
    # Without the barrier, XLA could drop the two casts.
    narrow = lax.optimization_barrier(_narrowed(case, x))
    return narrow.dequantize(x.dtype) if case.scaled else narrow.astype(x.dtype)


@partial(jax.jit, static_argnums=0)
def _as_configured(case: Case, cache: jo.KVCache) -> jo.KVCache:
    """Converts the baselines' cache to the one that jaxops gets."""
    if case.page_size:
        cache = in_pages(case.page_size, cache)
    keys, values = jax.tree.leaves(cache[:2])
    if case.rolling:
        last = cache.lengths[:, None] - 1
        held = jnp.maximum(last - (last - jnp.arange(case.rolling)) % case.rolling, 0)
        keys, values = (x[jnp.arange(case.rows)[:, None], held] for x in (keys, values))
    return cache._replace(keys=_narrowed(case, keys), values=_narrowed(case, values))


def plain_step(
    backend: Backend, query: Array, key: Array, value: Array, cache: jo.KVCache, *, appends: bool
) -> tuple[Array, jo.KVCache]:
    tokens = query.shape[1]
    positions = cache.lengths[:, None, None, None] + jnp.arange(tokens)[:, None]
    cache = (
        _append(key, value, cache) if appends else cache._replace(lengths=cache.lengths + tokens)
    )
    keys, values = jax.tree.leaves(cache[:2])
    capacity = keys.shape[1]
    # cuDNN does not support float32, so its query is cast to the key's dtype.
    dtype = key.dtype if backend == "cudnn" else query.dtype
    is_prefill = tokens == capacity
    out = jax.nn.dot_product_attention(
        query.astype(dtype),
        keys.astype(dtype),
        values.astype(dtype),
        mask=None if is_prefill or tokens == 1 else jnp.arange(capacity) <= positions,
        is_causal=is_prefill,
        key_value_seq_lengths=None if is_prefill else cache.lengths,
        implementation=backend,
    )
    return out.astype(query.dtype), cache


def donating(name: str, step: Callable[..., Any], new: Any, caches: list[jo.KVCache]) -> Contender:
    """Each call reuses the previous call's donated caches, and restarts from the initial lengths.

    ``step`` takes ``new`` and the caches, and returns its outputs and the updated caches.
    """

    @partial(jax.jit, donate_argnums=0)
    def call(stored: Any, rest: Any, new: Any) -> Any:
        outs, grown = step(new, [jo.KVCache(*x, *y) for x, y in zip(stored, rest, strict=True)])
        return outs, [cache[:2] for cache in grown]

    stored = jax.tree.map(jnp.copy, [cache[:2] for cache in caches])
    rest = [cache[2:] for cache in caches]

    def run() -> Any:
        outs, stored[:] = call(stored, rest, new)
        return outs

    return Contender(name, run)


def _loop(case: Case, step: Step, new: list[Array], caches: list[jo.KVCache]) -> Any:
    query, key, value = new

    def run_layers(x: Array, caches: list[jo.KVCache]) -> tuple[list[Array], list[jo.KVCache]]:
        outs, grown = [x], []
        for cache in caches:
            out, cache = step(
                outs[-1] if case.dims == case.value_dims else query, key, value, cache
            )
            outs.append(out)
            grown.append(cache)
        return outs[1:], grown

    def run_step(_: Array, carry: Any) -> Any:
        outs, grown = run_layers(*carry)
        return outs[-1], grown

    outs, caches = run_layers(query, caches)
    if case.steps == 1:
        return outs[:1], caches
    last, caches = lax.fori_loop(1, case.steps, run_step, (outs[-1], caches))
    return [outs[0], last], caches


def _contenders(case: Case, new: list[Array], caches: list[jo.KVCache]) -> Iterator[Contender]:
    def looping(name: str, step: Step, caches: list[jo.KVCache]) -> Contender:
        contender = donating(name, partial(_loop, case, step), new, caches)
        return contender._replace(share=case.steps * case.layers)

    ours = partial(jo.cached_attention, local_window_size=case.rolling and case.rolling - 1)
    if case.page_size or case.stored or case.rolling:
        configured = [_as_configured(case, cache) for cache in caches]
        yield looping("jaxops", partial(ours, rolling=bool(case.rolling)), configured)
        kind = jnp.dtype(case.dtype).name if case.stored else "contiguous"
        yield looping(f"jaxops {kind}", ours, caches)
    else:
        yield looping("jaxops", ours, caches)
    if case.stored or case.rolling:
        return
    if case.dims > 256:
        # cuDNN has no such heads, and jax.nn no values of another size.
        yield looping("XLA", partial(ours, implementation="xla"), caches)
        return
    if on_gpu():
        yield looping("cuDNN", partial(plain_step, "cudnn", appends=True), caches)
        filled = [_prefilled(case.steps, *new[1:], cache) for cache in caches]
        yield looping("cuDNN, no append", partial(plain_step, "cudnn", appends=False), filled)
    yield looping("XLA", partial(plain_step, "xla", appends=True), caches)


def checked_rows(rows: int) -> NDArray[np.intp]:
    return np.unique([0, rows // 2, rows - 1])


@jax.jit
def _checked_part(queries: list[Array], keys: list[Array]) -> list[Array]:
    parts = [*map(last_group, queries), *map(last_head, keys)]
    return [x[checked_rows(len(x))] for x in parts]


def _exact(case: Case, new: list[Array], caches: list[jo.KVCache]) -> list[Floats]:
    query, key, value = in_float64(_checked_part(new[:1], new[1:]))
    layers = [
        [x[:, :, : case.length] for x in in_float64(_checked_part([], list(cache[:2])))]
        for cache in caches
    ]
    lengths, outs = _first_lengths(case)[checked_rows(case.rows)], [query]
    for _ in range(case.steps):
        positions = lengths[:, None, None, None] + checked_tokens(case.tokens)[:, None]
        ages = positions - np.arange(case.length)
        visible = (ages >= 0) & (ages < (case.rolling or case.length))
        for keys, values in layers:
            for row, length in enumerate(lengths):
                keys[row, :, length : length + case.tokens] = key[row]
                values[row, :, length : length + case.tokens] = value[row]
            query = outs[-1] if case.dims == case.value_dims else query
            # One matmul for all heads reads the keys only once.
            scores = (
                case.dims**-0.5 * query.reshape(len(query), 1, -1, case.dims) @ keys.swapaxes(2, 3)
            )
            weights = softmax(scores.reshape(*query.shape[:3], -1), visible).reshape(scores.shape)
            outs.append((weights @ values).reshape(*query.shape[:3], -1))
        lengths += case.tokens
    return [outs[1], outs[-1]][: case.steps]


def _floor(case: Case) -> float:
    """The time to read the cache once or to do the matmuls, whichever is longer."""
    counts = _first_lengths(case)[:, None] + np.arange(1, case.steps * case.tokens + 1)
    seen = np.minimum(counts, case.rolling or case.length).reshape(case.rows, case.steps, -1)
    dims = case.dims + case.value_dims
    head_bytes = dims * jnp.dtype(case.stored or case.dtype).itemsize + 8 * case.scaled
    min_bytes = int(seen[..., -1].sum()) * case.key_heads * head_bytes
    flops = 2 * int(seen.sum()) * case.heads * dims
    return max(min_bytes / bytes_per_second(), flops / flops_per_second()) / case.steps


def workload(case: Case) -> Workload:
    def keys_and_values(seed: int, tokens: int) -> list[Array]:
        arrays = [
            independent_normal(seed + i, (case.rows, tokens, case.key_heads, dims), case.dtype)
            for i, dims in enumerate([case.dims, case.value_dims])
        ]
        return [_representable(case, x) for x in arrays] if case.stored else arrays

    def filled(layer: int) -> jo.KVCache:
        keys, values = keys_and_values(3 + 2 * layer, case.capacity or case.length)
        return jo.KVCache(keys, values, jnp.asarray(_first_lengths(case)))

    shape = (case.rows, case.tokens, case.heads, case.dims)
    query = independent_normal(0, shape, case.query_dtype or case.dtype)
    new = [query, *keys_and_values(1, case.tokens)]
    caches = [filled(layer) for layer in range(case.layers)]
    exact, calls = _exact(case, new, caches), case.steps * case.layers
    return Workload(
        _contenders(case, new, caches),
        lambda outs: verdict(_checked_part(outs, []), exact),
        _floor(case),
        f"one of {calls} calls; errors are of the first and last" if case.steps > 1 else "",
    )
