"""Attention for Flax's layers. This module does not import Flax."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.batches import spec_of, unless_used
from jaxops._core.checks import Checks
from jaxops._core.primitive import Implementation
from jaxops._ops.attention.arguments import AttentionChecks
from jaxops._ops.attention.dot_product import dot_product_attention
from jaxops._ops.attention.dropout import SharedMask

__all__ = ["attention_fn", "make_attention_fn"]

_OPTIONS = {*inspect.signature(dot_product_attention).parameters, "dtype"}
_OPTIONS -= {"query", "key", "value", "return_residual"}


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Returns an ``attention_fn`` with fixed options that a Flax layer cannot override.

    Three options are combined with the layer's arguments. Attention is causal if either asks for
    it, a key must pass both masks, and the two biases are added.

    Args:
        options: ``dtype``, and any option of ``dot_product_attention`` except ``return_residual``.
    """
    _check_options(options)
    bound = {name: x for name, x in options.items() if x is not None}
    # linen passes only the arguments that it finds in the signature.
    return functools.wraps(attention_fn, assigned=())(functools.partial(_with_options, bound))


def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    implementation: Implementation = None,
    **options: Any,
) -> Array:
    """``dot_product_attention`` as the ``attention_fn`` of a linen or nnx ``MultiHeadAttention``.

    The attention weights are never stored. Sowing the weights through ``module``, and custom
    einsums or dot functions, therefore raise ``ValueError``.

    Args:
        query, key, value: (batch..., tokens, heads, dims), with any number of batch dimensions.
        bias, mask: these must broadcast to (batch..., heads, queries, keys). A mask may hold
            floats, where nonzero means true.
        broadcast_dropout, dropout_rng, dropout_rate, deterministic: as in Flax, which draws another
            mask from the same key.
        dtype: the dtype to compute in. By default, it is the operands' common dtype.
        precision, force_fp32_for_softmax: ignored. Matmuls keep the full precision of their dtype,
            and the softmax is always computed in at least float32.
        options: passed to ``dot_product_attention``, such as ``softcap`` or ``local_window_size``.
            To set them for a layer, use ``make_attention_fn``.
    """
    check = AttentionChecks("flax.attention_fn")
    rate = 0.0 if deterministic else check.dropout_rate(dropout_rate)
    dropout_rng = options.pop("dropout_key", dropout_rng)
    if rate and dropout_rng is None:
        raise check.value_error(
            f"dropout_rate={rate} needs a dropout_rng; give the layer a dropout_rate, so that it "
            "passes one"
        )
    dropout_rng = check.random_key("dropout_rng", dropout_rng) if rate else None
    if module is not None:
        raise check.value_error(
            f"there are no attention weights to sow into module, got {type(module).__name__}; "
            "pass sow_weights=False"
        )
    custom_matmuls = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, matmul in custom_matmuls.items():
        if matmul is not None:
            raise check.value_error(
                f"{name} cannot replace a matmul inside the kernel, got {matmul!r}; leave it out"
            )

    given = {"query": query, "key": key, "value": value}
    heads = [check.numbers(name, x) for name, x in given.items()]
    query, key, value = (promote_dtype or _promote)(heads, dtype=dtype)
    positional = is_causal or options.get("local_window_size") is not None
    if positional and "query_offset" not in options and _is_decoding(query, key):
        raise check.value_error(
            "is_causal and local_window_size need the query's position, which a decoding layer "
            f"does not pass, got one query for {key.shape[-3]} keys; pass a mask instead"
        )
    attend = functools.partial(
        dot_product_attention,
        is_causal=is_causal,
        dropout_rate=rate,
        implementation=implementation,
        **options,
    )
    if mask is not None:
        mask = check.array("mask", mask, lambda x: x != 0).astype(bool)
    if dropout_rng is not None and broadcast_dropout:
        attend, dropout_rng = functools.partial(attend, dropout_key=SharedMask(dropout_rng)), None
    return _over_batch(check, attend, dropout_rng, query, key, value, bias, mask)


def _check_options(options: dict[str, Any]) -> None:
    """Runs the checks that need no operands."""
    check = AttentionChecks("flax.make_attention_fn")
    if unknown := options.keys() - _OPTIONS:
        raise check.type_error(
            f"{min(unknown)} is not an option; choose among {', '.join(sorted(_OPTIONS))}, "
            "and give the layer's own arguments to the layer"
        )
    float64_query: Any = jax.ShapeDtypeStruct((1,), jnp.float64)
    check.flag("is_causal", options.get("is_causal", False))
    check.implementation(options.get("implementation"))
    check.window(options.get("local_window_size"))
    check.scale(options.get("scale"), float64_query)
    check.softcap(options.get("softcap"), float64_query)
    if options.get("dropout_rate") is not None:
        check.dropout_rate(options["dropout_rate"])
    check.dropout_key(options.get("dropout_key"), 0.0)
    if options.get("dtype") is not None:
        check.float_dtype(options["dtype"])


def _with_options(bound: dict[str, Any], /, *args: Any, **kwargs: Any) -> Array:
    check = Checks("flax.attention_fn")
    given = dict(inspect.signature(attention_fn).bind(*args, **kwargs).arguments)
    given |= given.pop("options", {})
    merged = given | bound
    for name, combine in (("bias", jnp.add), ("mask", jnp.logical_and)):
        if name in bound and given.get(name) is not None:
            both = (check.array(name, each[name]) for each in (given, bound))
            merged[name] = combine(*jnp.broadcast_arrays(*both))
    # A layer without dropout always calls itself deterministic.
    if "dropout_rate" in bound and given.get("dropout_rate") == 0:
        merged["deterministic"] = False
    # A decoding layer does not pass its query's position, but its mask hides every later key.
    masks_the_future = (
        given.get("mask") is not None
        and "query_offset" not in merged
        and _is_decoding(given["query"], given["key"])
    )
    if masks_the_future or not bound.get("is_causal"):
        merged["is_causal"] = given.get("is_causal", False)
    return attention_fn(**merged)


def _is_decoding(query: ArrayLike, key: ArrayLike) -> bool:
    queries, keys = jnp.shape(query), jnp.shape(key)
    return min(len(queries), len(keys)) >= 3 and queries[-3] == 1 < keys[-3]


def _promote(arrays: list[Array], *, dtype: DTypeLike | None) -> list[Array]:
    common = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [x.astype(common) for x in arrays]


def _over_batch(
    check: Checks, attend: Callable[..., Array], rng: Array | None, *operands: Any
) -> Array:
    """Maps all batch dimensions but the last, since merging them would lose their sharding."""
    query, key, value, *pairs = operands
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise check.value_error(
            f"query, key and value have the shapes {query.shape}, {key.shape} and {value.shape}; "
            "give them the same batch dimensions"
        )
    if query.ndim <= 4:
        return attend(*operands) if rng is None else attend(*operands, dropout_key=rng)
    scores = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
    axes: list[int | None] = [None, None]
    for i, name in enumerate(("bias", "mask")):
        if pairs[i] is not None:
            x = check.array(name, pairs[i])
            check.broadcasts(name, x, scores)
            if x.ndim == query.ndim:
                pairs[i], axes[i] = (x[0], None) if len(x) == 1 else (x, 0)
    inner = functools.partial(_over_batch, check, attend)
    rngs: Any = None if rng is None else jax.random.split(rng, len(query))
    axes = [None if rng is None else 0, 0, 0, 0, *axes]
    mapped = (
        x if axis is None else _split_first_like(query, x)
        for x, axis in zip((rngs, query, key, value, *pairs), axes, strict=True)
    )
    return jax.vmap(inner, axes)(*mapped)


def _split_first_like(query: Array, x: Array) -> Array:
    """On an explicit mesh, ``vmap`` needs the same sharding on every axis that it maps."""
    first, (current, *others) = spec_of(query)[0], spec_of(x)
    if current == first:
        return x
    sharding = jax.typeof(x if first is None else query).sharding
    rest = [unless_used(along, first) for along in others]
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(first, *rest)))
