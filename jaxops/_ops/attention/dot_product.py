"""Attention with the arguments of ``jax.nn.dot_product_attention``."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxops._core.batches import call_sharded_many, spec_of
from jaxops._core.floats import compute_dtype, converted
from jaxops._core.primitive import Implementation
from jaxops._ops.attention import dropout
from jaxops._ops.attention.arguments import AttentionChecks, scaled
from jaxops._ops.attention.primitives import forward
from jaxops._ops.attention.reference import Inputs, attend
from jaxops._ops.attention.split_tokens import attend_split
from jaxops._ops.distances.metrics import normalize_range
from jaxops._ops.distances.row_sharding import AxisName, RowSharding, find_row_sharding


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    softcap: float | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Any:
    """Computes ``softmax(scale * query @ key.T + bias) @ value`` for each head (FlashAttention).

    Memory use is linear in the sequence lengths. A query that sees no key gives zeros. Padding past
    a sequence's length affects no result and no gradient, even if it holds NaN.

    Args:
        query: (B, T, N, H). The batch axis is optional.
        key: (B, S, K, H), in the query's dtype. Grouped-query attention is supported: N must be a
            multiple of K, and each KV head is shared by N / K adjacent query heads.
        value: (B, S, K, V), in the query's dtype.
        bias: added to the scores. It must broadcast to (B, N, T, S). A bias of -inf hides a key.
        mask: true where a query may attend to a key. It must broadcast to (B, N, T, S).
        scale: ``1 / sqrt(H)`` by default. A JAX array is multiplied into the query, and is
            differentiable.
        is_causal: if true, a query sees no key after its own position.
        query_seq_lengths, key_value_seq_lengths: (B,), the length of each sequence. The tokens
            after it are padding.
        local_window_size: the sliding window, which is how far a query sees from its position.
            Pass (left, right), or one int for both. They may be traced.
        return_residual: if true, the log-sum-exp of each query's scores is returned too.
        query_offset: the position of the first query among the keys, as an int or a (B,) array.
        softcap: turns each scaled score s into ``softcap * tanh(s / softcap)``, before the bias
            is added.
        segment_ids: for packed sequences, a (B, T) array, or a tuple of (B, T) for the queries and
            (B, S) for the keys. A query sees only the keys that have the same id.
        sinks: (N,), one more logit in each head's softmax. It has no value, and is neither scaled
            nor capped.
        dropout_rate: the share of the weights to drop, in [0, 1). The others are scaled up.
        dropout_key: a random key, which a rate above 0 needs. Whether a weight is dropped depends
            only on the key, the row, the head, and the positions of the query and the key.
        mesh, axis_name: split the tokens among the devices along these mesh axes (ring attention).
            The default is all axes of ``mesh``, or the mesh that ``jax.set_mesh`` has set. Inside a
            ``shard_map`` over ``axis_name``, each device passes its own tokens.

    Returns:
        The (B, T, N, V) output, in the query's dtype. With ``return_residual``, a pair of the
        output and the (B, T, N) log-sum-exp. That is float64 for float64 operands and float32
        otherwise, and includes the sink. It is -inf for padding, and for a query that has neither
        a key nor a sink.
    """
    check = AttentionChecks("dot_product_attention")
    check.implementation(implementation)
    query = check.floats("query", query)
    sharding = find_row_sharding(check, mesh, axis_name)
    key_shards = sharding.size if sharding and sharding.is_manual else 1
    inputs = _inputs(check, query, key, value, bias, mask, segment_ids, key_shards)
    rows = len(inputs.query)
    window = check.window(local_window_size, check.flag("is_causal", is_causal))
    at_start = isinstance(query_offset, int) and query_offset == 0
    inputs = inputs._replace(
        query_lengths=check.per_row("query_seq_lengths", query_seq_lengths, rows),
        key_lengths=check.per_row("key_value_seq_lengths", key_value_seq_lengths, rows),
        query_offset=None if at_start else check.per_row("query_offset", query_offset, rows),
        window=window.traced,
        sinks=check.sinks(sinks, query),
    )
    scale, factor = check.scale(scale, query)
    static: dict[str, Any] = {
        "scale": scale,
        "softcap": check.softcap(softcap, query),
        "left": window.left,
        "right": window.right,
        "dropout_rate": check.dropout_rate(dropout_rate),
    }
    random_key = check.dropout_key(dropout_key, static["dropout_rate"])
    return_residual = check.flag("return_residual", return_residual)

    def run(inputs: Inputs, factor: Array | None, random_key: Any) -> Sequence[Array]:
        inputs = _with_seeds(_apply_traced_scale(inputs, factor), random_key)
        if is_empty:
            return attend(inputs, **static)
        return forward(*inputs, implementation=implementation, **static)[:2]

    is_empty = not (inputs.query.size and inputs.value.size)
    if is_empty and key_shards > 1:
        raise check.value_error(
            f"inside shard_map, axis_name needs operands that are not empty, got a query of shape "
            f"{query.shape} and values of shape {inputs.value.shape}; pass mesh outside it instead"
        )
    if sharding and sharding.size > 1 and not is_empty:
        results = _in_ring(sharding, implementation, static, inputs, factor, random_key)
    else:
        spec = spec_of(inputs.query)
        results = call_sharded_many([(*spec[:3], None), spec[:3]], run, inputs, factor, random_key)
    out, log_sum_exp = results if query.ndim == 4 else (x[0] for x in results)
    return (out, log_sum_exp) if return_residual else out


def _in_ring(
    sharding: RowSharding, implementation: Implementation, static: dict[str, Any], *operands: Any
) -> Sequence[Array]:
    inputs, factor, random_key = sharding.move_to_mesh(operands)
    if factor is not None:
        specs = list(map(spec_of, inputs[:2]))
        query, key = call_sharded_many(
            specs, lambda *xs: _apply_traced_scale(*xs)[:2], inputs, factor
        )
        inputs = inputs._replace(query=query, key=key)
    inputs = _with_seeds(inputs, random_key)
    return attend_split(sharding, implementation, tuple(static.items()), inputs)


def _with_seeds(inputs: Inputs, random_key: Any) -> Inputs:
    if random_key is None:
        return inputs
    rows, _, heads, _ = inputs.query.shape
    seeds = dropout.seeds_of(random_key, rows, heads)
    if inputs.query_offset is not None:
        seeds = dropout.advanced(seeds, inputs.query_offset)
    return inputs._replace(dropout_seeds=seeds)


def _apply_traced_scale(inputs: Inputs, factor: Array | None) -> Inputs:
    """Scales the query. If float16 would overflow, a power of two moves to the keys instead."""
    query, key = inputs.query, inputs.key
    if factor is None or query.dtype != jnp.float16 or not query.size:
        return inputs._replace(query=scaled(query, inputs.query_lengths, factor))
    product = scaled(query.astype(jnp.float32), inputs.query_lengths, factor)
    groups = lax.stop_gradient(product).reshape(*query.shape[:2], key.shape[2], -1)
    largest = jnp.max(jnp.abs(groups), (1, 3), keepdims=True, where=jnp.isfinite(groups), initial=0)
    _, excess = normalize_range(jnp.maximum(largest * 2.0**-15, 0.5))
    reduced = (product.reshape(groups.shape) / excess).reshape(query.shape)
    return inputs._replace(query=reduced.astype(query.dtype), key=(key * excess).astype(key.dtype))


def _with_batch_axis(check: AttentionChecks, name: str, value: Any) -> Array:
    x = check.floats(name, value)
    return check.heads(name, x[None] if x.ndim == 3 else x)


def _inputs(
    check: AttentionChecks,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    segment_ids: Any,
    key_shards: int,
) -> Inputs:
    """``key_shards`` counts the devices whose keys the bias and the mask cover."""
    query = _with_batch_axis(check, "query", query)
    key, value = _with_batch_axis(check, "key", key), _with_batch_axis(check, "value", value)
    check.same_dtype(("key", "query"), key, query)
    check.same_dtype(("value", "query"), value, query)
    check.heads_match(query, key, value)
    rows, queries, heads, _ = query.shape
    keys = key.shape[1]
    check.tokens("the ring", max(queries, keys) * key_shards)

    def pairwise(name: str, x: Array) -> Array:
        check.broadcasts(name, x, (rows, heads, queries, keys * key_shards))
        return jnp.expand_dims(x, range(4 - x.ndim))

    if bias is not None:
        bias = pairwise("bias", check.numbers("bias", bias))
        if bias.dtype != query.dtype:
            bias = converted(bias, compute_dtype(query.dtype))
    if mask is not None:
        mask = pairwise("mask", check.mask(mask)).astype(bool)
    inputs = Inputs(query, key, value, bias, mask)
    if segment_ids is None:
        return inputs
    query_ids, key_ids = _segments(check, segment_ids, rows, queries, keys)
    return inputs._replace(query_segments=query_ids, key_segments=key_ids)


def _segments(check: AttentionChecks, ids: Any, rows: int, queries: int, keys: int) -> list[Array]:
    names: tuple[str, str] = ("segment_ids[0]", "segment_ids[1]")
    if not isinstance(ids, tuple):
        if queries != keys:
            raise check.value_error(
                f"segment_ids is one array, but there are {queries} queries and {keys} keys; "
                "pass a tuple (query ids, key ids)"
            )
        names, ids = ("segment_ids",) * 2, (ids, ids)
    if len(ids) != 2:
        raise check.value_error(
            f"segment_ids is a tuple of {len(ids)}; pass one array, or (query ids, key ids)"
        )
    query_ids, key_ids = (jnp.atleast_2d(check.integers(names[i], ids[i])) for i in range(2))
    check.shaped(names[0], query_ids, (rows, queries), "query")
    check.shaped(names[1], key_ids, (rows, keys), "key")
    check.same_dtype((names[1], names[0]), key_ids, query_ids)
    if query_ids.dtype.itemsize > 4:
        raise check.type_error(
            f"segment_ids must have at most 32 bits, got {query_ids.dtype}; convert it with astype"
        )
    # Large uint32 ids wrap around, but they stay distinct.
    return [x.astype(jnp.int32) for x in (query_ids, key_ids)]
