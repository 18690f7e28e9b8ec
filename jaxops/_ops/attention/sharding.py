"""Shards attention across devices by rows, by heads, and by the axes that ``vmap`` adds.

If there are too few KV heads, several devices get the same ones. Each device selects those that its
query heads use, and the gradients are summed across the devices.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import partitioner
from jaxops._core.partitioner import (
    Axes,
    Names,
    Plan,
    dividing_prefix,
    mesh_axes_of,
    named_shard_count,
    shard_counts,
    size_of,
    sum_over,
)

_HEADS = -2
_KEY = 1


def lower(
    ctx: Any,
    operands: Sequence[Any],
    call: Callable[..., Sequence[Array]],
    *,
    label: str,
    axes: Sequence[str],
    cache: int | None,
) -> Sequence[Any]:
    """``axes`` has the axis letters of each operand, followed by those of each result."""
    names = list(map(_names, axes, [*ctx.avals_in, *ctx.avals_out]))
    plan = functools.partial(_plan, call, names, axes[len(operands) :], cache)
    return partitioner.lower(ctx, operands, call, label=label, names=names, plan=plan)


def _names(letters: str, x: Any) -> Names:
    return partitioner.dimension_names(
        x, [letter if letter in "bnk" else None for letter in letters]
    )


def _plan(
    call: Callable[..., Sequence[Array]],
    all_names: Sequence[Names],
    result_axes: Sequence[str],
    cache: int | None,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> Plan:
    """Shards like the cache, which must not move, or else like the most finely sharded array."""
    arrays = list(zip([*operands, *results], all_names, strict=True))
    if cache is None:
        leader, names = max(arrays[0], arrays[len(operands)], arrays[_KEY], key=named_shard_count)
    else:
        leader, names = arrays[cache]
    mesh, axes = mesh_axes_of(leader, names)
    key = operands[_KEY]
    axes["n"] = axes["k"] = axes.get("n") or axes.get("k", ())
    if key.shape[_HEADS] % size_of(mesh, axes["n"]):
        as_given = math.gcd(key.shape[_HEADS], shard_counts(key.sharding, key.ndim)[_HEADS])
        axes["k"] = dividing_prefix(mesh, axes["n"], as_given)
    sharing = axes["n"][len(axes["k"]) :]
    if sharing:
        group = operands[0].shape[_HEADS] // key.shape[_HEADS]
        call = functools.partial(_with_local_kv_heads, call, sharing, group, result_axes)

    split_axes = [axis for name, along in axes.items() if name != "k" for axis in along]
    summed = [
        tuple(a for a in split_axes if not any(a in axes.get(name or "", ()) for name in names))
        for _, names in arrays[len(operands) :]
    ]
    return Plan(mesh, axes, lambda *xs: list(map(sum_over, summed, call(*xs))))


def used_kv_heads(sharing: Axes, heads: int, group: int) -> Array:
    """The KV heads for this device's ``heads`` query heads, if all along ``sharing`` have all."""
    # Each run of this many query heads lies within one GQA group.
    run = math.gcd(heads, group)
    return (lax.axis_index(sharing) * heads + jnp.arange(0, heads, run, dtype=jnp.int32)) // group


def _with_local_kv_heads(
    call: Callable[..., Sequence[Array]],
    sharing: Axes,
    group: int,
    result_axes: Sequence[str],
    query: Array,
    key: Array,
    value: Array,
    *others: Array,
) -> Sequence[Array]:
    """Runs on devices along ``sharing``, which have the same KV heads but other query heads."""
    used = used_kv_heads(sharing, query.shape[_HEADS], group)
    results = call(query, key[..., used, :], value[..., used, :], *others)

    def for_all_kv_heads(gradient: Array) -> Array:
        shape = (*gradient.shape[:_HEADS], key.shape[_HEADS], gradient.shape[-1])
        return jnp.zeros(shape, gradient.dtype).at[..., used, :].add(gradient)

    return [
        for_all_kv_heads(x) if "k" in letters else x
        for x, letters in zip(results, result_axes, strict=True)
    ]
