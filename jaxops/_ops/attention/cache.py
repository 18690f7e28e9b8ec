"""The KV cache, and attention that appends to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.batches import call_sharded_many, spec_of
from jaxops._core.floats import compute_dtype, converted
from jaxops._core.integers import INT32_MAX, ceil_div, saturated
from jaxops._core.primitive import Implementation, from_operands
from jaxops._ops.attention.arguments import MAX_TOKENS, AttentionChecks, scaled
from jaxops._ops.attention.cache_reference import append_and_attend, step_results
from jaxops._ops.attention.kernels import AttentionOp


class KVCache(NamedTuple):
    """A KV cache: the keys and values of the tokens so far in each of B sequences.

    To roll sequences back, use ``cache._replace(lengths=...)``. A length of 0 frees a sequence.

    Attributes:
        keys: (B, capacity, K, H), or (pages, page size, K, H) in a paged cache.
        values: like ``keys``, with head size V.
        lengths: (B,) int32. A length above the capacity means that some tokens did not fit.
        page_table: None, or (B, pages per sequence) int32. Token i of sequence b is in page
            ``page_table[b, i // page_size]``. Sequences may share pages that they only read.
    """

    keys: Array
    values: Array
    lengths: Array
    page_table: Array | None = None

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int | None = None,
        page_size: int | None = None,
        num_pages: int | None = None,
    ) -> "KVCache":
        """Creates an empty cache with room for ``capacity`` tokens in each sequence.

        Args:
            value_dim: the head size of the values, ``head_dim`` by default.
            page_size: the number of tokens per page. It makes the cache paged, and the capacity is
                rounded up to whole pages.
            num_pages: the number of pages in the pool. If it is given, the page table is filled
                with -1 and the caller assigns the pages. By default, each sequence gets its own.
        """
        check = AttentionChecks("KVCache.create")
        batch = check.integer("batch", batch, 0)
        capacity = check.integer("capacity", capacity, 0, MAX_TOKENS)
        heads = check.integer("num_kv_heads", num_kv_heads, 0)
        head_dim = check.integer("head_dim", head_dim, 0)
        value_dim = head_dim if value_dim is None else check.integer("value_dim", value_dim, 0)
        dtype = check.float_dtype(dtype)
        slots, table = _slots_and_table(check, batch, capacity, page_size, num_pages)
        keys, values = (jnp.zeros((*slots, heads, dims), dtype) for dims in (head_dim, value_dim))
        return cls(keys, values, jnp.zeros(batch, jnp.int32), table)


def cached_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cache: KVCache,
    *,
    new_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, KVCache]:
    """Appends new tokens to each sequence of a KV cache, and attends to the cache causally.

    If the cache is donated or carried by a loop, it is updated in place and only the new tokens are
    written. A token is not stored if it exceeds the capacity or its page is outside the pool. Its
    output is then NaN, as is that of every query that would see it, and the sequence's length still
    increases.

    Args:
        query: (B, T, N, H).
        key, value: (B, T, K, H) and (B, T, K, V). They are cast to the cache's dtype.
        new_lengths: (B,), how many of each sequence's T tokens are new. By default, all are. The
            rest are padding, and their output is zero.
        scale, local_window_size, softcap: as in ``dot_product_attention``.

    Returns:
        The (B, T, N, V) output in the query's dtype, and the updated cache.
    """
    check = AttentionChecks("cached_attention")
    check.implementation(implementation)
    query = check.heads("query", query)
    key, value = check.heads("key", key), check.heads("value", value)
    check.heads_match(query, key, value)
    check.shaped("key", key, (*query.shape[:2], None, None), f"query of shape {query.shape}")
    checked = _checked(check, cache, key, value)
    rows, tokens = query.shape[:2]
    new_lengths = check.per_row("new_lengths", new_lengths, rows)
    scale, factor = check.scale(scale, query)
    left = check.window(local_window_size).left
    static: dict[str, Any] = {
        "scale": scale,
        "softcap": check.softcap(softcap, query),
        "left": left,
    }

    def run(
        query: Array, new: Sequence[Array], cache: KVCache, counts: Any, factor: Any
    ) -> list[Array]:
        stored = cache.keys.dtype
        # A traced scale could make a float16 query overflow.
        may_overflow = factor is not None and stored == jnp.float16
        common = (
            stored
            if query.dtype == stored and not may_overflow
            else compute_dtype(query.dtype, stored)
        )
        widened = scaled(converted(query, common), counts, factor)
        operands: tuple[Any, ...] = (widened, *(converted(x, stored) for x in new), *cache, counts)
        if all(x.size for x in operands if x is not None):
            out, *pools = _step(*operands, implementation=implementation, **static)
        else:
            out, *pools = append_and_attend(*operands, **static)
        added = tokens if counts is None else jnp.clip(counts, 0, tokens)
        lengths = jnp.minimum(cache.lengths, INT32_MAX - added) + added
        return [converted(out, query.dtype), *pools, lengths]

    specs = [(*spec_of(query)[:3], None), *map(spec_of, checked[:3])]
    out, keys, values, lengths = call_sharded_many(
        specs, run, query, (key, value), checked, new_lengths, factor
    )
    # A loop that carries the cache needs its dtypes to stay the same.
    if getattr(cache.lengths, "dtype", None) == jnp.int64:
        lengths = lengths.astype(jax.dtypes.canonicalize_dtype(jnp.int64))
    table = (
        None if cache.page_table is None else check.indices("cache.page_table", cache.page_table)
    )
    return out, KVCache(keys, values, lengths, table)


def _slots_and_table(
    check: AttentionChecks, batch: int, capacity: int, page_size: Any, num_pages: Any
) -> tuple[tuple[int, int], Array | None]:
    if page_size is None:
        if num_pages is not None:
            raise check.value_error(f"num_pages={num_pages} needs pages; pass page_size too")
        return (batch, capacity), None
    page_size = check.integer("page_size", page_size, 1, MAX_TOKENS)
    per_row = ceil_div(capacity, page_size)
    check.tokens("a cache of whole pages", per_row * page_size)
    if num_pages is not None:
        table = jnp.full((batch, per_row), -1, jnp.int32)
        return (check.integer("num_pages", num_pages, 0), page_size), table
    pages = check.integer("the number of pages", batch * per_row, 0)
    return (pages, page_size), jnp.arange(pages, dtype=jnp.int32).reshape(batch, per_row)


def _checked(check: AttentionChecks, cache: Any, key: Array, value: Array) -> KVCache:
    if not isinstance(cache, KVCache):
        raise check.type_error(
            f"cache must be a KVCache, got {type(cache).__name__}; make one with KVCache.create"
        )
    rows, paged = len(key), cache.page_table is not None
    layout = f"{'pages, page size' if paged else 'batch, capacity'}, heads, dims"
    keys = check.heads("cache.keys", cache.keys, layout)
    values = check.heads("cache.values", cache.values, layout)
    check.same_dtype(("cache.values", "cache.keys"), values, keys)
    new_keys, new_values = f"key of shape {key.shape}", f"value of shape {value.shape}"
    check.shaped("cache.keys", keys, (None if paged else rows, None, *key.shape[2:]), new_keys)
    check.shaped(
        "cache.values", values, keys.shape[:2] + value.shape[2:], f"cache.keys and {new_values}"
    )
    lengths = check.indices("cache.lengths", cache.lengths)
    if not lengths.ndim:
        lengths = jnp.broadcast_to(lengths, (rows,))
    check.shaped("cache.lengths", lengths, (rows,), new_keys)
    if not paged:
        return KVCache(keys, values, saturated(lengths))
    table = check.indices("cache.page_table", cache.page_table)
    check.shaped("cache.page_table", table, (rows, None), new_keys)
    page_size = check.integer("the page size of cache.keys", keys.shape[1], 1)
    check.tokens("cache", table.shape[1] * page_size)
    return KVCache(keys, values, saturated(lengths), saturated(table))


def _axes(*operands: Any, **_: Any) -> str:
    *_others, page_table, _new_lengths = operands
    pools = "bskh,bskv" if page_table is None else "pskh,pskv"
    return f"btnh,btkh,btkv,{pools},b,bp,b->btnv,{pools}"


def _moved_bytes(operands: Sequence[int], results: Sequence[int]) -> list[int]:
    """Counts a read of the whole cache, but a write of only the new keys and values."""
    _, new_keys, new_values, *_ = operands
    return [*operands, results[0], new_keys, new_values]


_step = AttentionOp(
    "cached_attention",
    results=step_results,
    reference=append_and_attend,
    recompute=from_operands(append_and_attend),
    aliases={3: 1, 4: 2},
    may_overlap=(0, 1, 2),
    moved_bytes=_moved_bytes,
    axes=_axes,
    pads_heads=False,
)
