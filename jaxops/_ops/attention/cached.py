"""Attention that appends to a KV cache, or only reads one."""

from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.batches import call_sharded_many, spec_of
from jaxops._core.floats import compute_dtype, converted
from jaxops._core.integers import INT32_MAX
from jaxops._core.primitive import Implementation
from jaxops._ops.attention.arguments import AttentionChecks, Window, scaled, sinks_for
from jaxops._ops.attention.cache import KVCache, checked_arrays
from jaxops._ops.attention.cache_primitives import byte_type, run_step
from jaxops._ops.attention.cache_reference import Step
from jaxops._ops.attention.reference import NO_LIMIT, positions
from jaxops._ops.transformer.quantize import Quantized, quantize


@overload
def cached_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    *,
    new_lengths: ArrayLike | None = ...,
    scale: ArrayLike | None = ...,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = ...,
    softcap: float | None = ...,
    sinks: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    return_residual: Literal[False] = ...,
    rolling: bool = ...,
    implementation: Implementation = ...,
) -> tuple[Array, KVCache]: ...


@overload
def cached_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    *,
    new_lengths: ArrayLike | None = ...,
    scale: ArrayLike | None = ...,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = ...,
    softcap: float | None = ...,
    sinks: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    return_residual: Literal[True],
    rolling: bool = ...,
    implementation: Implementation = ...,
) -> tuple[tuple[Array, Array], KVCache]: ...


def cached_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    *,
    new_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    return_residual: bool = False,
    rolling: bool = False,
    implementation: Implementation = None,
) -> tuple[Array | tuple[Array, Array], KVCache]:
    """Appends new tokens to each sequence of a KV cache, and attends to the cache causally.

    If the cache is donated or carried by a loop, it is updated in place and only the new tokens are
    written. A token is not stored if it exceeds the capacity or its page is outside the pool. Its
    output is then NaN, as is that of every query that would see it, and the sequence's length still
    increases.

    Args:
        query: (B, T, N, H), or (tokens, N, H) for packed tokens, of which sequence b owns the next
            ``new_lengths[b]``.
        key, value: (B, T, K, H) and (B, T, K, V), or packed like the query. They are cast to the
            cache's dtype, or quantized if it is scaled. If both are None, nothing is appended and
            each query attends to all that its sequence holds.
        new_lengths: (B,), how many of each sequence's T tokens are new. By default, all are. The
            rest are padding, and their output is zero. Packed tokens require it, and it must not
            add up to more than there are.
        scale, local_window_size, softcap, sinks, return_residual: as in ``dot_product_attention``.
        mask: true where a new token may see another, on top of causality. It broadcasts to
            (B, T, T). With packed tokens it is (B, M, M), for the first M of each sequence.
        rolling: whether token i is kept in slot i mod capacity. It needs a window, which the
            capacity must cover.

    Returns:
        The (B, T, N, V) or (tokens, N, V) output in the query's dtype, and the updated cache. With
        ``return_residual``, the first is a pair of the output and the log-sum-exp of the scores.
    """
    check = AttentionChecks("cached_attention")
    check.implementation(implementation)
    query = check.floats("query", query)
    is_packed = query.ndim == 3
    step = _arrays(check, query, key, value, cache)
    rows = len(step.lengths)
    if is_packed and new_lengths is None:
        raise check.value_error(
            f"query of shape {query.shape} holds packed tokens, which need new_lengths; "
            "pass how many each sequence owns, or reshape it to (batch, tokens, heads, dims)"
        )
    scale, factor = check.scale(scale, query)
    window = check.cache_window(local_window_size)
    counts = check.per_row("new_lengths", new_lengths, rows)
    if is_packed:
        _check_packed_lengths(check, new_lengths, rows, len(query))
    step = step._replace(
        new_lengths=counts,
        mask=None if mask is None else _mask(check, mask, step, is_packed),
        window=window.traced,
        sinks=check.sinks(sinks, query),
    )
    static: dict[str, Any] = {
        "scale": scale,
        "softcap": check.softcap(softcap, query),
        "left": window.left,
        "rolls": check.flag("rolling", rolling),
        "with_residual": check.flag("return_residual", return_residual),
    }
    _check_positions(check, step, window, static["rolls"])
    if step.mask is not None and not step.mask.size:
        step = step._replace(mask=None)

    def run(step: Step, factor: Array | None) -> list[Array]:
        return _run(step, factor, is_packed, implementation, static)

    heads, pools = spec_of(step.query)[:3], step.updated()
    specs = [spec_of(step.lengths), (*heads, None), *map(spec_of, pools.values())]
    specs += [heads] if return_residual else []
    lengths, out, *others = call_sharded_many(specs, run, step, factor)
    if pools:
        step = step._replace(lengths=lengths, **dict(zip(pools, others, strict=False)))
        cache = _updated(check, cache, step)
    out, *residual = (x[0] if is_packed else x for x in (out, *others[len(pools) :]))
    return (out, residual[0]) if return_residual else out, cache


def _run(
    step: Step, factor: Array | None, is_packed: bool, implementation: Implementation, static: Any
) -> list[Array]:
    """Returns the cache's new lengths, followed by the results of ``run_step``."""
    dtype, tokens = step.query.dtype, step.query.shape[1]
    used = step.new_lengths
    if is_packed:
        # A sum that wraps around comes after one that has reached the end.
        ends = lax.cummax(jnp.minimum(lax.cumsum(step.counts()), tokens))
        starts, used = jnp.pad(ends, (1, 0))[:-1], ends.max(keepdims=True, initial=0)
        step = step._replace(starts=starts, new_lengths=ends - starts)
    query = converted(step.query, _kernel_dtype(dtype, step.keys.dtype, factor is not None))
    step = step._replace(query=scaled(query, used, factor), **_as_stored(step, implementation))
    if step.sinks is not None:
        step = step._replace(sinks=sinks_for(query, step.sinks))
    out, *others = run_step(step, implementation, **static)
    if is_packed and static["with_residual"]:
        # Where devices share the rows, their residuals are summed, and those of no row are 0.
        others[-1] = jnp.where(
            positions(tokens)[..., None] < ends.max(initial=0), others[-1], -jnp.inf
        )
    added = tokens if step.new_lengths is None else step.counts()
    return [jnp.minimum(step.lengths, INT32_MAX - added) + added, converted(out, dtype), *others]


def _kernel_dtype(query: Any, stored: Any, has_traced_scale: bool) -> Any:
    """The dtype in which the kernels get the query."""
    is_readable = query.itemsize > 1 if byte_type(stored) else query == stored
    # A traced scale could make a float16 query overflow.
    may_overflow = has_traced_scale and query == jnp.float16
    return query if is_readable and not may_overflow else compute_dtype(query, stored)


def _as_stored(step: Step, implementation: Implementation) -> dict[str, Array]:
    """The new tokens, as the cache stores them."""
    stored = {}
    for name, x in step.given("key", "value").items():
        if step.key_scales is None:
            stored[name] = converted(x, step.keys.dtype)
        else:
            quantized = quantize(x, step.keys.dtype, implementation=implementation)
            stored[name], stored[f"{name}_scale"] = quantized
    return stored


def _updated(check: AttentionChecks, cache: KVCache, step: Step) -> KVCache:
    keys, values = (
        x if scales is None else Quantized(x, scales)
        for x, scales in [(step.keys, step.key_scales), (step.values, step.value_scales)]
    )
    lengths, table = step.lengths, cache.page_table
    # A loop that carries the cache needs its dtypes to stay the same.
    if getattr(cache.lengths, "dtype", None) == jnp.int64:
        lengths = lengths.astype(jax.dtypes.canonicalize_dtype(jnp.int64))
    table = None if table is None else check.indices("cache.page_table", table)
    return KVCache(keys, values, lengths, table)


def _arrays(check: AttentionChecks, query: Array, key: Any, value: Any, cache: Any) -> Step:
    """Checks the new tokens against the cache. Packed tokens get a batch axis of size 1."""
    if (key is None) != (value is None):
        raise check.type_error(
            "only one of key and value is None; pass both to append them, or neither to only read"
        )
    is_packed, like = query.ndim == 3, f"query of shape {query.shape}"
    new = {"query": check.heads("query", query[None] if is_packed else query)}
    if key is not None:
        key, value = check.floats("key", key), check.floats("value", value)
        check.shaped("key", key, (*query.shape[:-2], None, None), like)
        check.shaped("key", key, (*key.shape[:-1], query.shape[-1]), like)
        check.shaped("value", value, (*key.shape[:-1], None), f"key of shape {key.shape}")
        new |= (
            {"key": key[None], "value": value[None]} if is_packed else {"key": key, "value": value}
        )
        check.heads_match(*new.values())
    step = Step(**new, **checked_arrays(check, cache))

    keys, values, table, lengths = step.keys, step.values, step.page_table, step.lengths
    rows = len(keys if table is None else table) if is_packed else len(query)
    heads, value_dims, of_values = keys.shape[2], None, "cache.keys"
    if key is not None:
        like, of_values = (
            f"key of shape {key.shape}",
            f"cache.keys and value of shape {value.shape}",
        )
        heads, value_dims = value.shape[-2:]
    check.shaped(
        "cache.keys", keys, (rows if table is None else None, None, heads, query.shape[-1]), like
    )
    check.shaped("cache.values", values, (*keys.shape[:3], value_dims), of_values)
    if query.shape[-2] % heads if heads else query.shape[-2]:
        raise check.value_error(
            f"query has {query.shape[-2]} heads and cache.keys has {heads}; "
            "give query a multiple of the cache's heads"
        )
    if table is not None:
        check.shaped("cache.page_table", table, (rows, None), like)
    lengths = lengths if lengths.ndim else jnp.broadcast_to(lengths, (rows,))
    check.shaped("cache.lengths", lengths, (rows,), "the rest of the cache" if is_packed else like)
    return step._replace(lengths=lengths)


def _check_packed_lengths(check: AttentionChecks, value: Any, rows: int, tokens: int) -> None:
    """Checks the lengths if their values are known here. ``_run`` cuts any others to fit."""
    if not all(map(_is_known, jax.tree.leaves(value))):
        return
    counts = np.broadcast_to(np.asarray(value), rows).tolist()
    if (least := min(counts, default=0)) < 0:
        raise check.value_error(
            f"new_lengths must not be negative with packed tokens, got {least}; "
            "pass 0 for a sequence that has no new tokens"
        )
    if sum(counts) > tokens:
        raise check.value_error(
            f"new_lengths adds up to {sum(counts)}, but query holds only {tokens} packed tokens; "
            "pass how many of those each sequence owns"
        )


def _is_known(x: Any) -> bool:
    if isinstance(x, Array):
        return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return isinstance(x, int | np.integer | np.ndarray)


def _mask(check: AttentionChecks, value: Any, step: Step, is_packed: bool) -> Array:
    """Returns bools of shape (B or 1, 1, M, M)."""
    mask, size = check.mask(value), step.query.shape[1]
    if is_packed:
        if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
            raise check.value_error(
                f"with packed tokens, mask must have the shape (batch, M, M), got {mask.shape}; "
                "give it a row and a column for each of a sequence's first M new tokens"
            )
        size = mask.shape[-1]
    check.broadcasts("mask", mask, (len(step.lengths), size, size), "pass mask[:, None, None]")
    rows = len(mask) if mask.ndim == 3 else 1
    return jnp.broadcast_to(mask.astype(bool), (rows, size, size))[:, None]


def _check_positions(check: AttentionChecks, step: Step, window: Window, rolls: bool) -> None:
    """Checks the options that depend on where the new tokens are."""
    has_window = window.traced is not None or window.left != NO_LIMIT
    options = {"rolling": rolls, "local_window_size": has_window, "mask": step.mask is not None}
    for name, is_given in options.items():
        if is_given and step.key is None:
            raise check.value_error(
                f"{name} needs the queries' positions, and without key and value they have none; "
                "leave it out, or pass the new tokens"
            )
    if not rolls:
        return
    if not has_window:
        raise check.value_error(
            "rolling=True overwrites old tokens, so it needs a window; pass local_window_size"
        )
    if window.left > step.capacity:
        raise check.value_error(
            f"a window of {window.left} earlier tokens does not fit in a rolling cache with a "
            f"capacity of {step.capacity}; create it with a capacity of at least {window.left}"
        )
    check.tokens("a rolling cache with its new tokens", step.capacity + step.query.shape[1])
