"""Benchmarks continuous batching: one call for a prefill and many decodes, beside a call for each.

A sample of the prefill's queries and a few of the decodes are checked against float64 in NumPy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops as jo
from benchmarks.attention import (
    HEADS,
    KEY_HEADS,
    Floats,
    checked_tokens,
    in_float64,
    last_group,
    last_head,
    softmax,
    verdict,
)
from benchmarks.data import independent_normal
from benchmarks.decoding import checked_rows, donating, in_pages
from benchmarks.harness import Workload, bytes_per_second, flops_per_second

DIMS = 128


class Case(NamedTuple):
    prompt: int = 2048
    """The new tokens of row 0, which starts empty."""
    decodes: int = 63
    length: int = 4096
    """The length of each other row after its one new token."""
    page_size: int | None = None
    dtype: DTypeLike = jnp.bfloat16


def _together(new: list[Array], caches: list[jo.KVCache]) -> Any:
    query, key, value, counts = new
    out, cache = jo.cached_attention(query, key, value, caches[0], new_lengths=counts)
    return out, [cache]


def _apart(new: list[list[Array]], caches: list[jo.KVCache]) -> Any:
    steps = [jo.cached_attention(q, k, v, c) for (q, k, v), c in zip(new, caches, strict=True)]
    return [out for out, _ in steps], [cache for _, cache in steps]


@partial(jax.jit, static_argnums=0)
def _unpacked(prompt: int, x: Array) -> list[Array]:
    return [x[None, :prompt], x[prompt:, None]]


@partial(jax.jit, static_argnums=0)
def _checked_part(select: Callable[[Array], Array], arrays: list[Array]) -> list[Array]:
    return [select(x)[checked_rows(len(x))] for x in arrays]


def _exact(case: Case, new: list[list[Array]], decoding: jo.KVCache) -> list[Floats]:
    queries = in_float64(_checked_part(last_group, [x[0] for x in new]))
    stored = [*new[0][1:], *new[1][1:], *jax.tree.leaves(decoding[:2])]
    prompt_keys, prompt_values, key, value, keys, values = in_float64(
        _checked_part(last_head, stored)
    )
    keys[:, :, -1:], values[:, :, -1:] = key, value
    causal = np.arange(case.prompt) <= checked_tokens(case.prompt)[:, None]
    return [
        softmax(DIMS**-0.5 * queries[0] @ prompt_keys.swapaxes(2, 3), causal) @ prompt_values,
        softmax(DIMS**-0.5 * queries[1] @ keys.swapaxes(2, 3), np.array(True)) @ values,
    ]


def workload(case: Case) -> Workload:
    new = [
        independent_normal(i, (case.prompt + case.decodes, heads, DIMS), case.dtype)
        for i, heads in enumerate([HEADS, KEY_HEADS, KEY_HEADS])
    ]
    shape = (1 + case.decodes, case.length, KEY_HEADS, DIMS)
    keys, values = (independent_normal(seed, shape, case.dtype) for seed in (3, 4))
    cache = jo.KVCache(keys, values, jnp.array([0] + [case.length - 1] * case.decodes))
    counts = jnp.array([case.prompt] + [1] * case.decodes)
    caches = [cache, jax.tree.map(lambda x: x[:1], cache), jax.tree.map(lambda x: x[1:], cache)]
    parts = [list(x) for x in zip(*(_unpacked(case.prompt, x) for x in new), strict=True)]
    exact = _exact(case, parts, caches[2])
    if case.page_size:
        caches = [in_pages(case.page_size, x) for x in caches]

    def judge(outs: Any) -> tuple[bool, str]:
        outs = outs if isinstance(outs, list) else _unpacked(case.prompt, outs)
        return verdict(_checked_part(last_group, outs), exact)

    contenders = [
        donating("jaxops", _together, [*new, counts], caches[:1]),
        donating("jaxops, two calls", _apart, parts, caches[1:]),
    ]
    flops = 2 * case.prompt**2 * HEADS * DIMS
    read = 2 * keys.nbytes * case.decodes / len(keys)
    floor = max(flops / flops_per_second(), read / bytes_per_second())
    return Workload(contenders, judge, floor, "errors are of the prefill and the decodes")
