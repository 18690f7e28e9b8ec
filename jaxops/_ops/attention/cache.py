"""The KV cache, and the checks of one that a caller has put together."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.integers import ceil_div, saturated
from jaxops._ops.attention.arguments import MAX_TOKENS, AttentionChecks
from jaxops._ops.transformer.quantize import Quantized

_SCALED_DTYPES = "int8", "float8_e4m3fn"


class KVCache(NamedTuple):
    """A KV cache: the keys and values of the tokens so far in each of B sequences.

    To roll sequences back, use ``cache._replace(lengths=...)``. A length of 0 frees a sequence.

    Attributes:
        keys: (B, capacity, K, H), or (pages, page size, K, H) in a paged cache. In a scaled cache
            it is ``Quantized``, with a scale for each token and head.
        values: like ``keys``, with head size V.
        lengths: (B,) int32. A length above the capacity means that some tokens did not fit,
            unless the cache is rolling.
        page_table: None, or (B, pages per sequence) int32. Token i of sequence b is in page
            ``page_table[b, i // page_size]``. Sequences may share pages that they only read.
    """

    # A union with Quantized would make every use of a plain cache a type error.
    keys: Any
    values: Any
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
        scaled: bool = False,
    ) -> "KVCache":
        """Creates an empty cache with room for ``capacity`` tokens in each sequence.

        Args:
            value_dim: the head size of the values, ``head_dim`` by default.
            page_size: the number of tokens per page. It makes the cache paged, and the capacity is
                rounded up to whole pages.
            num_pages: the number of pages in the pool. If it is given, the page table is filled
                with -1 and the caller assigns the pages. By default, each sequence gets its own.
            scaled: whether to quantize each token's heads as they are appended. It needs the dtype
                int8, which implies it, or float8_e4m3fn.
        """
        check = AttentionChecks("KVCache.create")
        batch = check.integer("batch", batch, 0)
        capacity = check.integer("capacity", capacity, 0, MAX_TOKENS)
        heads = check.integer("num_kv_heads", num_kv_heads, 0)
        head_dim = check.integer("head_dim", head_dim, 0)
        value_dim = head_dim if value_dim is None else check.integer("value_dim", value_dim, 0)
        dtype = check.dtype("dtype", dtype)
        scaled = check.flag("scaled", scaled) or dtype == jnp.int8
        if scaled:
            _check_scaled_dtype(check, "dtype", dtype)
        else:
            check.float_dtype(dtype, "use bfloat16, or int8 for a quantized cache")
        slots, table = _slots_and_table(check, batch, capacity, page_size, num_pages)

        def pool(dims: int) -> Array | Quantized:
            x = jnp.zeros((*slots, heads, dims), dtype)
            return Quantized(x, jnp.zeros((*slots, heads, 1), jnp.float32)) if scaled else x

        return cls(pool(head_dim), pool(value_dim), jnp.zeros(batch, jnp.int32), table)


def checked_arrays(check: AttentionChecks, cache: Any) -> dict[str, Array]:
    """The arrays of a cache that agree with each other, named as in ``Step``."""
    if not isinstance(cache, KVCache):
        raise check.type_error(
            f"cache must be a KVCache, got {type(cache).__name__}; make one with KVCache.create"
        )
    layout = f"{'batch, capacity' if cache.page_table is None else 'pages, page size'}, heads, dims"
    keys, key_scales = _pool(check, "cache.keys", cache.keys, layout)
    values, value_scales = _pool(check, "cache.values", cache.values, layout)
    check.same_dtype(("cache.values", "cache.keys"), values, keys)
    arrays = {"keys": keys, "values": values}
    if key_scales is not None and value_scales is not None:
        arrays |= {"key_scales": key_scales, "value_scales": value_scales}
    elif key_scales is not value_scales:
        raise check.type_error(
            "only one of cache.keys and cache.values is Quantized; quantize both or neither"
        )
    if cache.page_table is not None:
        table = check.indices("cache.page_table", cache.page_table)
        if table.ndim != 2:
            raise check.value_error(
                f"cache.page_table must have two dimensions, got shape {table.shape}; "
                "reshape it to (batch, pages per sequence)"
            )
        page_size = check.integer("the page size of cache.keys", keys.shape[1], 1)
        check.tokens("cache", table.shape[1] * page_size)
        arrays["page_table"] = saturated(table)
    return arrays | {"lengths": saturated(check.indices("cache.lengths", cache.lengths))}


def _pool(check: AttentionChecks, name: str, pool: Any, layout: str) -> tuple[Array, Array | None]:
    """Returns the keys or the values, and their scales."""
    if not isinstance(pool, Quantized):
        if check.array(name, pool).dtype == jnp.int8:
            raise check.type_error(
                f"{name} holds int8 without scales; pass the whole result of quantize, "
                "or make the cache with KVCache.create"
            )
        return check.heads(name, pool, layout), None
    x, scales = check.array(name, pool.values), check.array(f"{name}.scales", pool.scales)
    _check_scaled_dtype(check, name, x.dtype)
    check.shaped(name, x, (None,) * 4, f"the layout ({layout})")
    check.tokens(name, x.shape[1])
    check.has_shape(f"{name}.scales", scales, (*x.shape[:3], 1), "quantize without a group_size")
    if scales.dtype != jnp.float32:
        raise check.type_error(
            f"{name}.scales must be float32, got {scales.dtype}; convert it with astype"
        )
    return x, scales


def _check_scaled_dtype(check: AttentionChecks, name: str, dtype: np.dtype[Any]) -> None:
    if dtype.name not in _SCALED_DTYPES:
        raise check.type_error(
            f"{name} must be {' or '.join(_SCALED_DTYPES)} in a scaled cache, got {dtype}; "
            "use one of those, or a cache of floats without scales"
        )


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
